# Weights & Biases: pip install wandb. Other keys are arguments of wandb.init, such as entity or mode.
_target_: runner.training.trackers.WandB
project: runner
