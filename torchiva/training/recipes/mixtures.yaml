# Fine-tune on your own mixtures and their references: add mixtures=MANIFEST, and array=SPEC unless it names them.
# Optional: validation=MANIFEST, and speech=FOLDER to make half the batches simulated scenes.
out: runs/mixtures
mixtures: ???
init: shipped
epochs: 4
steps_per_epoch: 100
seconds: [3, 8]
accumulate: 4
learning_rate: 0.001
