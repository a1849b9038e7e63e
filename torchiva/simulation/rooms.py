"""Shoebox rooms and their impulse responses."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pyroomacoustics as pra
import torch
from torch import Tensor

from torchiva.geometry.array import MicArray
from torchiva.geometry.steering import unit_vector
from torchiva.simulation import arrivals

MAX_ORDER = 40
EARLY_SECONDS = 0.06  # of mirror images, before a diffuse tail


@dataclass(frozen=True)
class Room:
    """A shoebox with an array in it.

    Attributes:
        size: (x, y, z) in metres.
        rt60: Seconds, by Sabine's formula. The decay that the image method delivers can differ by half.
        centre: Where the array's centre is, in metres. The room's centre by default.
    """

    size: tuple[float, float, float]
    rt60: float
    centre: tuple[float, float, float] | None = None

    def place(self, azimuth: float, distance: float, elevation: float = 0.0) -> np.ndarray:
        """The point (3,) that lies `distance` metres from the array, at these angles in degrees."""
        return self._centre + distance * unit_vector(*torch.tensor([float(azimuth), float(elevation)])).numpy()

    def contains(self, points: np.ndarray, margin: float = 0.0) -> bool:
        """Whether all `points` (..., 3) are more than `margin` metres inside the walls."""
        return bool(((points > margin) & (points < np.array(self.size) - margin)).all())

    def responses(
        self, array: MicArray, sources: list[np.ndarray], sample_rate: int, diffuse: np.random.Generator | None = None
    ) -> Tensor:
        """Impulse responses (source, mic, tap) by the image method, 40 samples late.

        Args:
            sources: Points from `place`.
            diffuse: If given, this draws a diffuse tail that replaces all but the early reflections. That is far
                quicker, and high frequencies die sooner than low ones, as they do in furnished rooms.
        """
        microphones = (array.positions - array.positions.mean(0)).numpy() + self._centre
        if not self.contains(np.concatenate([microphones, sources])):
            raise ValueError(f"a microphone or a source lies outside the room of size {self.size}")
        try:
            absorption, order = pra.inverse_sabine(self.rt60, self.size)
        except ValueError as error:
            raise ValueError(f"a room of size {self.size} is too large for an RT60 of {self.rt60} s") from error
        if diffuse is not None:
            acoustics = arrivals.shoebox(np.array(self.size), self._centre, self.rt60, EARLY_SECONDS, diffuse)
            taps = arrivals.responses(acoustics, microphones - self._centre, np.array(sources), sample_rate)
            return torch.from_numpy(taps)
        order = min(order, MAX_ORDER)
        room = pra.ShoeBox(self.size, fs=sample_rate, materials=pra.Material(absorption), max_order=order)
        room.add_microphone_array(microphones.T)
        for source in sources:
            room.add_source(source)
        room.compute_rir()
        longest = max(len(response) for microphone in room.rir for response in microphone)
        padded = [[np.pad(response, (0, longest - len(response))) for response in row] for row in room.rir]
        return torch.from_numpy(np.array(padded, dtype=np.float32)).transpose(0, 1)

    @property
    def _centre(self) -> np.ndarray:
        return np.array(self.size) / 2 if self.centre is None else np.array(self.centre)


def random_room(rng: np.random.Generator, rt60: tuple[float, float] = (0.12, 0.8)) -> Room:
    """A room 3.5 to 10 m long, with an RT60 in this range and the array at least 1 m from every wall."""
    seconds = float(rng.uniform(*rt60))
    size = rng.uniform([3.5, 3.5, 2.4], [10, 8, 3.6])
    shortest = 0.17 * size.prod() / (2 * size @ np.roll(size, 1))  # Sabine, for walls that absorb nearly all
    centre = rng.uniform([1, 1, 0.7], [size[0] - 1, size[1] - 1, 1.6])
    return Room(tuple(size), max(seconds, shortest), tuple(centre))
