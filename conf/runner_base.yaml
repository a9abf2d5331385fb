# Every key and its default is declared in runner/config/schema.py, and listed in docs/config.md.
# The groups topology, experiment and debug are applied last, also after a conf/config.yaml that extends this.
defaults:
  - runner_keys
  - _self_
  - strategy: ddp
  - backend: auto
  - cluster: local
  - model: mlp
  - data: digits
  - task: classification
  - optimizer: adamw
  - scheduler: none
  - tracker: none
  - override hydra/launcher: runner

hydra:
  run: {dir: ""}    # either one, when set, stands for `out`
  sweep: {dir: ""}
