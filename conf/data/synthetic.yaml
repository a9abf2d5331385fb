# Random inputs, labelled by a random linear map.
samples: 4096
inputs: 64
outputs: 10
regression: false  # targets are the map's values, not their argmax
train:
  _target_: runner.zoo.datasets.synthetic
  split: train
  samples: ${data.samples}
  inputs: ${data.inputs}
  outputs: ${data.outputs}
  regression: ${data.regression}
val:
  _target_: runner.zoo.datasets.synthetic
  split: val
  samples: 512
  inputs: ${data.inputs}
  outputs: ${data.outputs}
  regression: ${data.regression}
