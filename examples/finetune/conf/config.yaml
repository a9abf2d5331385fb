defaults:
  - runner_base
  - override strategy: fsdp
  - _self_

vars:
  model: distilbert/distilgpt2
model: {_target_: finetune.with_lora, name: "${vars.model}", rank: 8, dropout: 0.1}
data:
  files: ???
  shards: 4
  train: {_target_: finetune.lines, files: "${data.files}", name: "${vars.model}", max_length: 128}
  collate: {_target_: finetune.Collate, name: "${vars.model}"}
task: {_target_: finetune.task}
optimizer: {lr: 1e-3}
scheduler: {_target_: transformers.get_cosine_schedule_with_warmup, num_warmup_steps: 2}
train: {batch_size: 8, steps: 200, clip_norm: 1.0}
log: {every_steps: 1}
