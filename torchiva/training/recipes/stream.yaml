# The causal network of Extractor.stream, on a folder of speech: add speech=FOLDER, or speech=null for synthesized noise.
task: stream
out: runs/stream
speech: ???
init: shipped
epochs: 4
steps_per_epoch: 200
seconds: [2, 6]
batch_size: 4
learning_rate: 0.002
