# The localizer network, from scratch, on synthesized noise alone. Needs no data.
task: directions
out: runs/directions
widths: [32, 96, 32]
epochs: 4
steps_per_epoch: 400
seconds: [3, 5]
accumulate: 3
learning_rate: 0.01
