"""Seeded rooms, arrays, noise fields and scenes. Needs the `simulate` extra."""

from torchiva.simulation.arrays import random_array
from torchiva.simulation.noise import diffuse_noise
from torchiva.simulation.rooms import Room, random_room
from torchiva.simulation.scenes import Scene, render

__all__ = ["Room", "Scene", "diffuse_noise", "random_array", "random_room", "render"]
