_target_: runner.zoo.gpt.GPT
vocabulary: 256  # bytes
context: ${oc.select:data.context,64}
width: 128
depth: 4
heads: 4
dropout: 0.0
