# 1,797 handwritten digits of 8x8 pixels; every fifth is for validation.
train: {_target_: runner.zoo.datasets.digits, split: train}
val: {_target_: runner.zoo.datasets.digits, split: val}
