# @package _global_
# nccl on GPUs, gloo on CPUs.
backend: auto
