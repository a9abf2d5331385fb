# @package _global_
# Two steps, two validation batches, a save and a load.
train: {steps: 2}
eval: {batches: 2}
log: {every_steps: 1}
checkpoint: {reload: true}
