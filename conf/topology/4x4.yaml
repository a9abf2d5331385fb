# @package _global_
nodes: 4
gpus: 4
