defaults: [runner_base, _self_]

model: {_target_: wgan.networks, width: 64}
data:
  train: {_target_: wgan.Ring, count: 64000}
  val: {_target_: wgan.Ring, count: 512}
optimizer: {_target_: torch.optim.Adam, lr: 1e-3, betas: [0.0, 0.9]}
phases:
  # The generator is listed first and skips step 0, so that exactly five critic steps precede each of its own.
  generator: {parameters: "generator.*", task: {_target_: wgan.generator_loss}, every: 5, from_step: 5}
  # The paper's weight for toy data; it uses 10 for images.
  critic: {parameters: "critic.*", task: {_target_: wgan.critic_loss, penalty_weight: 0.1}}
objective: val/generator/miss
objective_mode: min
train: {batch_size: 64, steps: 3000}
eval: {every_steps: 500}
log: {every_steps: 500}
