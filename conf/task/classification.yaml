_target_: runner.training.tasks.classification
class_weights: null  # one number for each class
