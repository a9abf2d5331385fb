_target_: runner.zoo.models.MLP
inputs: 64
width: 160
depth: 2     # hidden layers
outputs: 10
dropout: 0.0
