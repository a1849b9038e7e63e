"""Training of the pilot network on pytorch-lightning. Needs the `train` extra."""
