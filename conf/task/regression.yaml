_target_: runner.training.tasks.regression
