# Fine-tune through the separator on a folder of speech: add speech=FOLDER.
# Optional: array=SPEC for your own array, noise=FOLDER, and measured=FOLDER of its impulse responses.
out: runs/speech
speech: ???
init: shipped
epochs: 4
steps_per_epoch: 200
seconds: [2, 8]
accumulate: 4
learning_rate: 0.002
