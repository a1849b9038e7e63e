"""Arrays, directions and steering."""

from torchiva.geometry.array import MicArray
from torchiva.geometry.steering import steering_vectors

__all__ = ["MicArray", "steering_vectors"]
