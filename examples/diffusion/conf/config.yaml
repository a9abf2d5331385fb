defaults: [runner_base, _self_]

model: {_target_: diffusion.Denoiser, width: 64}
data:
  train: {_target_: diffusion.NoisyCircle, count: 64000}
  val: {_target_: diffusion.NoisyCircle, count: 512}
task: {_target_: diffusion.task}
optimizer: {_target_: torch.optim.Adam, lr: 5e-3}
ema: {decay: 0.99}
callbacks:
  sample: {_target_: diffusion.sample, count: 256}
train: {batch_size: 64, steps: 3000}
eval: {every_steps: 500}
log: {every_steps: 500}
