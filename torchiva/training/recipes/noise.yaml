# From scratch, on synthesized noise alone. Needs no data.
out: runs/noise
epochs: 6
steps_per_epoch: 200
seconds: [3, 6]
accumulate: 4
learning_rate: 0.01
