# Fine-tune the phase-map CNN through online SIVA, on a folder of speech: add speech=FOLDER.
task: informed
out: runs/informed
speech: ???
array: linear:4:0.08
rooms: 960
longest_rt60: 0.25
highest_elevation: 10
direction_error: 3
init: shipped
widths: [32, 256]
epochs: 10
steps_per_epoch: 50
validation_batches: 6
seconds: [2, 3]
batch_size: 16
learning_rate: 0.003
