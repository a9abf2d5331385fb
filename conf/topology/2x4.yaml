# @package _global_
nodes: 2
gpus: 4
