"""Random microphone arrays."""

from __future__ import annotations

import numpy as np

from torchiva.geometry.array import MicArray


def random_array(count: int, rng: np.random.Generator) -> MicArray:
    """A line, a circle, a circle with a centre, or a scatter of `count` microphones, mostly 4 to 30 cm across."""
    kind = rng.choice(["line", "circle", "centred", "scatter"], p=[0.2, 0.4, 0.13, 0.27])
    radius = float(np.exp(rng.uniform(np.log(0.025), np.log(0.13 if rng.random() < 0.92 else 0.4))))
    if kind == "line" or count == 2:
        return MicArray.linear(count, rng.uniform(0.02, min(0.12, 0.9 / count)))
    if kind == "circle":
        return MicArray.circular(count, radius)
    if kind == "centred" and count > 3:
        return MicArray([[0, 0, 0], *MicArray.circular(count - 1, radius).positions.tolist()])
    while True:
        points = rng.uniform(-radius, radius, (count, 3)) * [1, 1, rng.choice([0, 0.2, 1, 1])]
        if np.linalg.norm(points[:, None] - points, axis=-1)[np.triu_indices(count, 1)].min() > 0.005:
            return MicArray(points)
