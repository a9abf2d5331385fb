# Sharded within a node, replicated across nodes.
defaults:
  - fsdp
  - _self_

_target_: runner.strategies.fsdp.HSDP
