# @package _global_
nodes: 1
gpus: 8
