# hydra-submitit-launcher's keys, so that hydra.launcher.* works. Each stands for the same key of cluster.
defaults:
  - submitit_slurm
  - _self_

_target_: hydra_plugins.runner_launcher.Launcher
