# Lowers the rate when the objective stops improving.
_target_: torch.optim.lr_scheduler.ReduceLROnPlateau
factor: 0.5
patience: 2  # evaluations
