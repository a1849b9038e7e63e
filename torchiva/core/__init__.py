"""The transform, checks on input, and constant tensors."""
