# @package _global_
# TCP; works everywhere.
backend: gloo
