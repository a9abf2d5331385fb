# @package _global_
# NVIDIA's library; GPUs only.
backend: nccl
