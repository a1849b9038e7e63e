# The phase-map CNN, from scratch, on white noise alone. For your own array, add array=SPEC.
task: localizer
out: runs/localizer
array: linear:4:0.08
rooms: 960
widths: [32, 256]
epochs: 6
steps_per_epoch: 400
batch_size: 12
learning_rate: 0.01
