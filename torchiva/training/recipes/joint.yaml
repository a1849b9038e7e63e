# Fine-tune the localizer and the extractor together, by a loss on waveforms: add speech=FOLDER, and noise=FOLDER if any.
task: joint
out: runs/joint
speech: ???
init: shipped
epochs: 2
steps_per_epoch: 100
seconds: [3, 6]
accumulate: 4
learning_rate: 0.0005
