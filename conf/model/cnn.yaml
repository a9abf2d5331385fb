_target_: runner.zoo.models.CNN
channels: 1  # of the images
width: 16
outputs: 10
