# Fine-tune the phase-map CNN through online SIVA, on a folder of speech: add speech=FOLDER.
task: informed
out: runs/informed
speech: ???
array: linear:4:0.08
rooms: 240
longest_rt60: 0.25
highest_elevation: 10
direction_error: 3
init: shipped
widths: [32, 256]
epochs: 3
steps_per_epoch: 50
validation_batches: 8
seconds: [3, 4]
batch_size: 8
learning_rate: 0.002
