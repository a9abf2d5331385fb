_target_: runner.training.tasks.language_model
