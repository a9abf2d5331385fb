defaults: [runner_base, _self_]

vars: {points: 256, adam_steps: 200}
model: {_target_: pinn.network, width: 20}
data:
  train: {_target_: pinn.points, count: "${vars.points}"}
  val: {_target_: pinn.points, count: 1024}
task: {_target_: pinn.task}
phases:
  adam:
    until_step: ${vars.adam_steps}
    optimizer: {_target_: torch.optim.Adam, lr: 0.01}
  lbfgs:
    from_step: ${vars.adam_steps}
    optimizer: {_target_: torch.optim.LBFGS, max_iter: 20, history_size: 50, line_search_fn: strong_wolfe}
train: {batch_size: "${vars.points}", steps: 210, shuffle: false}
eval: {every_steps: 100}
