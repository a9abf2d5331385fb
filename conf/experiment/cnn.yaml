# @package _global_
defaults:
  - override /model: cnn
  - override /data: digits
  - override /task: classification
