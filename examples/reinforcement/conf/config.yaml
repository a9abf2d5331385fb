defaults:
  - runner_base
  - _self_

model: {_target_: reinforcement.policy}
data:
  train: {_target_: reinforcement.seeds, count: 100000}
task: {_target_: reinforcement.task}
optimizer: {lr: 0.03}
objective: train/length
objective_mode: max
train: {batch_size: 64, steps: 60}
eval: {every_steps: 10}
log: {every_steps: 10}
