# Every rank holds the whole model and a part of the optimizer's state.
defaults:
  - ddp
  - _self_

_target_: runner.strategies.zero1.ZeRO1
