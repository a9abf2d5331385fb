# @package _global_
defaults:
  - override /model: gpt
  - override /data: text
  - override /task: language_model
  - override /scheduler: cosine

optimizer:
  no_decay: true
train:
  batch_size: 32
  steps: 300
  clip_norm: 1.0
eval:
  every_steps: 100
  batches: 50
log:
  every_steps: 10
