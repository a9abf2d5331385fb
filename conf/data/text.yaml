# Any text file, read as bytes. Its last twentieth is for validation.
path: null   # by default the Python language reference that comes with Python
context: 64  # bytes in a sample
train: {_target_: runner.zoo.datasets.Text, split: train, path: "${data.path}", context: "${data.context}"}
val: {_target_: runner.zoo.datasets.Text, split: val, path: "${data.path}", context: "${data.context}"}
