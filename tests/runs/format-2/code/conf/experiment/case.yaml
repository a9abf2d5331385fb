# @package _global_
defaults:
- override /model: null
- override /data: null
- override /task: null
- override /optimizer: null
device: cpu
model:
  _target_: small.model
data:
  train:
    _target_: small.data
    n: 37
  val:
    _target_: small.data
    n: 19
task:
  _target_: small.Tempered
optimizer:
  _target_: torch.optim.AdamW
  lr: 0.01
  weight_decay: 0.1
scheduler:
  _target_: torch.optim.lr_scheduler.ExponentialLR
  gamma: 0.9
phases:
  judge:
    parameters: judge.*
    every: 2
    task:
      _target_: small.judged
  head:
    parameters: [head.*, task.*]
ema:
  decay: 0.8
train:
  batch_size: 9
  steps: 12
log:
  every_steps: 1
