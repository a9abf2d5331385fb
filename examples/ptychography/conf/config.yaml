defaults:
  - runner_base
  - override scheduler: plateau
  - _self_

model: {_target_: ptychography.Reconstruction}
data:
  train: {_target_: ptychography.measurements}
task: {_target_: ptychography.amplitude_loss}
optimizer:
  lr: 0.03
  weight_decay: 0.0
  groups:
    probe: {match: probe, lr: 0.003}
callbacks:
  draw: {_target_: ptychography.draw}
train: {batch_size: 32, epochs: 30}
