nodes: 1
gpus: 2
device: cpu
threads: auto
precision: fp32
compile: false
cudnn_benchmark: false
activation_checkpointing: false
blocks: auto
sync_batchnorm: false
deterministic: false
seed: 0
out: /tmp/project/run
weights: null
weights_skip: []
objective: val/head/loss
objective_mode: min
hang_timeout_s: 600
drift_check: true
verbose: true
tags: []
imports: []
env: {}
phases:
  judge:
    parameters: judge.*
    every: 2
    task:
      _target_: small.judged
  head:
    parameters:
    - head.*
    - task.*
hooks: {}
callbacks: {}
predict: {}
vars: {}
data:
  train:
    _target_: small.data
    n: 37
  val:
    _target_: small.data
    n: 19
  test: null
  predict: null
  collate: null
  sampler: null
  seed: 0
  shards: null
train:
  batch_size: 9
  micro_batch_size: null
  epochs: 20
  steps: 12
  shuffle: true
  drop_last: false
  clip_norm: null
  workers: 0
  patience: null
  min_delta: 0.0
eval:
  every_steps: null
  batch_size: null
  batches: null
  metrics: {}
  final: null
ema:
  decay: 0.8
log:
  every_steps: 1
  profile_steps: null
checkpoint:
  every_steps: null
  every_minutes: 15
  keep: 2
  keep_every_steps: null
  reload: false
sweep:
  halving: null
  first_step: 1
  runs_per_gpu: 1
network:
  interface: auto
snapshot:
  include: []
  exclude: []
  max_mb: 100
cluster:
  kind: local
  wait: true
  print_script: false
  array_parallelism: 256
  name: runner
  partition: null
  account: null
  qos: null
  constraint: null
  exclude: null
  comment: null
  timeout_min: 60
  signal_delay_s: 120
  max_num_timeout: null
  cpus_per_task: null
  mem_gb: null
  mem_per_cpu: null
  mem_per_gpu: null
  gpu_type: null
  gpu_flag: gres
  mpi: null
  interface: null
  python: []
  setup: []
  srun_args: []
  additional_parameters: {}
strategy:
  _target_: runner.strategies.zero1.ZeRO1
  bucket_mb: 25
backend: auto
scheduler:
  _target_: torch.optim.lr_scheduler.ExponentialLR
  gamma: 0.9
tracker: {}
model:
  _target_: small.model
task:
  _target_: small.Tempered
optimizer:
  _target_: torch.optim.AdamW
  lr: 0.01
  weight_decay: 0.1
