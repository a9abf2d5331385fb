defaults:
  - runner_base
  - _self_

model: {_target_: segmentation.network, width: 8}
data:
  train: {_target_: segmentation.Volumes, folder: volumes/train, augment: true}
  val: {_target_: segmentation.Volumes, folder: volumes/val}
  collate: {_target_: builtins.list, _partial_: true}  # a batch is the list of its volumes
task: {_target_: segmentation.task}
optimizer: {lr: 0.01}
objective: val/dice
objective_mode: max
train: {batch_size: 4, epochs: 8, workers: 2}
