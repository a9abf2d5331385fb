# @package _global_
# A short run with a torch.profiler trace of five steps.
train: {steps: 10}
eval: {batches: 2}
log: {profile_steps: 5}
