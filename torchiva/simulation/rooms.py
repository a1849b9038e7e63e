"""Shoebox rooms and their impulse responses."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pyroomacoustics as pra
import torch
from torch import Tensor

from torchiva.core.stft import STFT
from torchiva.geometry.array import MicArray
from torchiva.geometry.steering import SPEED_OF_SOUND, unit_vector
from torchiva.simulation.noise import diffuse_noise

MAX_ORDER = 40
EARLY_ORDER = 10
EARLY_SECONDS = 0.05  # after the direct sound; EARLY_ORDER reflections fill about this long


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
        return self._centre + distance * unit_vector(torch.tensor(float(azimuth)), torch.tensor(elevation)).numpy()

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
        order = min(order, MAX_ORDER if diffuse is None else EARLY_ORDER)
        room = pra.ShoeBox(self.size, fs=sample_rate, materials=pra.Material(absorption), max_order=order)
        room.add_microphone_array(microphones.T)
        for source in sources:
            room.add_source(source)
        room.compute_rir()
        longest = max(len(response) for microphone in room.rir for response in microphone)
        padded = [[np.pad(response, (0, longest - len(response))) for response in row] for row in room.rir]
        responses = torch.from_numpy(np.array(padded, dtype=np.float32)).transpose(0, 1)
        if diffuse is None:
            return responses
        delays = np.linalg.norm(np.array(sources) - self._centre, axis=-1) / SPEED_OF_SOUND
        start = round((delays.max() + EARLY_SECONDS) * sample_rate)
        return self._with_diffuse_tail(responses[..., :start], array, sample_rate, diffuse)

    @property
    def _centre(self) -> np.ndarray:
        return np.array(self.size) / 2 if self.centre is None else np.array(self.centre)

    def _with_diffuse_tail(self, early: Tensor, array: MicArray, sample_rate: int, rng: np.random.Generator) -> Tensor:
        stft, taps = STFT(128, 32), round(self.rt60 * sample_rate)
        noise = stft(torch.stack([diffuse_noise(array, taps, sample_rate, rng) for _ in early]))
        rt60 = self.rt60 * (stft.frequencies(sample_rate, noise).clamp_min(250) / 1000) ** -rng.uniform(0, 0.3)
        matched = round(EARLY_SECONDS / 2 * sample_rate)
        seconds = (torch.arange(noise.shape[-1]) * stft.hop + matched / 2) / sample_rate
        tail = stft.inverse(noise * 10 ** (-3 * seconds / rt60[:, None]), taps)
        return torch.cat([early, tail * early[..., -matched:].std((1, 2), keepdim=True)], -1)


def random_room(rng: np.random.Generator, rt60: tuple[float, float] = (0.12, 0.8)) -> Room:
    """A room 3.5 to 10 m long, with an RT60 in this range and the array at least 1 m from every wall."""
    seconds = float(rng.uniform(*rt60))
    size = rng.uniform([3.5, 3.5, 2.4], [10, 8, 3.6])
    shortest = 0.17 * size.prod() / (2 * size @ np.roll(size, 1))  # Sabine, for walls that absorb nearly all
    centre = rng.uniform([1, 1, 0.7], [size[0] - 1, size[1] - 1, 1.6])
    return Room(tuple(size), max(seconds, shortest), tuple(centre))
