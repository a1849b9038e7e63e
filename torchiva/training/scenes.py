"""Training batches, made on the fly. A batch depends only on its seed and index, never on the worker."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from scipy.fft import next_fast_len
from torch import Tensor
from torch.nn.functional import pad
from torch.utils.data import Dataset, default_collate

from torchiva.geometry.array import MicArray
from torchiva.geometry.steering import angle_between, unit_vector
from torchiva.simulation.noise import diffuse_noise, white_noise
from torchiva.training.bank import SAMPLE_RATE, Responses, RoomBank
from torchiva.training.sources import Source, random_colour, smooth_random

MIN_GAP = 20.0  # degrees between the direction asked for and any other source


class Example(NamedTuple):
    """`mixture` (mic, time), the `target` at its first microphone (zero if absent), and the direction asked for."""

    mixture: Tensor
    target: Tensor
    positions: Tensor
    azimuth: Tensor
    elevation: Tensor


@dataclass
class Scenes(Dataset[Example]):
    """Batches of up to three talkers with diffuse, directional and sensor noise, on imperfect microphones.

    Attributes:
        seconds: The shortest and the longest clip.
        replicas: Runs of this many indices share a length and a microphone count, so parallel processes keep pace.
        direction_error: About the most, in degrees, by which the azimuth asked for is wrong.
    """

    bank: RoomBank
    voice: Source
    noise: Source
    batch_size: int
    seconds: tuple[float, float]
    seed: int
    replicas: int = 1
    measured: list[Responses] = field(default_factory=list)
    direction_error: float = 12.0

    def __getitem__(self, index: int) -> Example:
        turn = index // self.replicas
        seconds = np.random.default_rng([self.seed, turn, 0]).uniform(*self.seconds)
        samples = max(1, round(2 * seconds)) * SAMPLE_RATE // 2
        rng = np.random.default_rng([self.seed, index, 1])
        return default_collate([self._example(self._room(turn, rng), samples, rng) for _ in range(self.batch_size)])

    def _room(self, turn: int, rng: np.random.Generator) -> Responses:
        if self.measured and rng.random() < 0.5:
            return self.measured[rng.integers(len(self.measured))]
        return self.bank.draw(turn, rng)

    def _example(self, room: Responses, samples: int, rng: np.random.Generator) -> Example:
        order = np.arange(len(room.positions)) if self.bank.array else rng.permutation(len(room.positions))
        positions, taps = room.positions[order], room.taps[:, order]
        place = int(rng.integers(len(taps)))
        azimuth = room.angles[place, 0] + self.direction_error * (
            rng.normal(0, 0.25) if rng.random() < 0.6 else rng.uniform(-1, 1)
        )
        elevation = (room.angles[place, 1] + rng.normal(0, 5)) * (rng.random() < 0.15)
        aims = torch.stack([room.angles[place], torch.stack([azimuth, elevation])])
        others = rng.permutation(np.flatnonzero(_gaps(positions, room.angles, aims).amin(-1) >= MIN_GAP)).tolist()

        # Everything is summed as one long spectrum, so each microphone costs one inverse transform.
        size = next_fast_len(samples + taps.shape[-1], real=True)
        frequencies = torch.fft.rfftfreq(size, 1 / SAMPLE_RATE)

        # Real recordings often open with noise alone.
        lead = min(samples // 3, 1.5 * SAMPLE_RATE) * (rng.random() < 0.4)

        def image(source: Source, at: int, decibels: float) -> Tensor:
            start = int(lead * rng.uniform(0.3, 1)) if source is self.voice else 0
            dry = pad(source(samples - start, rng) * _turn(samples - start, rng), (start, 0))
            spectrum = torch.fft.rfft(dry, size) * _timbre(frequencies, rng)
            return _at_level(spectrum * torch.fft.rfft(taps[at], size), decibels)

        present = not others or rng.random() > 0.1
        target = image(self.voice, place, 0) * present
        rest = torch.zeros_like(target)
        for _ in range(min(len(others), rng.choice(3, p=[0.08, 0.69, 0.23]))):
            rest += image(self.voice, others.pop(), np.clip(rng.normal(-1, 4.5), -12, 12))
        if others and rng.random() < 0.2:
            rest += image(self.noise, others.pop(), rng.uniform(-18, 3))
        if rng.random() < 0.4:
            diffuse = torch.fft.rfft(diffuse_noise(MicArray(positions), samples, SAMPLE_RATE, rng), size)
            rest += _at_level(diffuse * random_colour(rng, frequencies), rng.uniform(-35, -3))
        sensor = torch.fft.rfft(white_noise(rng, len(positions), samples), size)
        rest += _at_level(sensor, rng.uniform(-40, -15) if rng.random() < 0.7 else rng.uniform(-15, -3))

        response = _microphone_responses(len(positions), frequencies, rng)
        signals = torch.fft.irfft(torch.cat([(target + rest) * response, target[:1] * response[:1]]), size)
        signals = signals[:, :samples] / signals[0].std()
        misplaced = positions + white_noise(rng, *positions.shape) * rng.choice([0, 0.0007])
        return Example(signals[:-1], signals[-1], misplaced * rng.normal(1, 0.015), azimuth, elevation)


def _turn(samples: int, rng: np.random.Generator) -> Tensor:
    """A gate (time,) that is mostly open throughout, but at times only for one turn in a conversation."""
    span = samples if rng.random() < 0.75 else int(rng.integers(min(samples // 2, SAMPLE_RATE), samples))
    since = torch.arange(samples) - int(rng.integers(samples - span + 1))
    return (torch.minimum(since, span - since) / 160).clamp(0, 1)


def _timbre(frequencies: Tensor, rng: np.random.Generator) -> Tensor:
    """(freq,): a ripple that makes a few voices into many, and at times a small loudspeaker's lack of bass."""
    ripple = 10 ** (rng.uniform(0, 0.25) * smooth_random(rng, (1, 10), (1, len(frequencies)))[0])
    return ripple * frequencies**2 / (frequencies**2 + rng.uniform(100, 400) ** 2) if rng.random() < 0.15 else ripple


def _at_level(spectrum: Tensor, decibels: float) -> Tensor:
    return spectrum * (10 ** (decibels / 20) / (torch.view_as_real(spectrum[0]).norm() + 1e-20))


def _gaps(positions: Tensor, angles: Tensor, aims: Tensor) -> Tensor:
    """Degrees (place, aim) that the array can tell apart: along the axis for a line, else in azimuth."""
    _, extents, axes = torch.linalg.svd(positions - positions.mean(0))
    if extents[1] > 0.15 * extents[0]:
        return angle_between(angles[:, None, 0], aims[:, 0])
    cosines, aimed = (unit_vector(*pairs.T) @ axes[0] for pairs in (angles, aims))
    return (cosines[:, None] - aimed).abs().rad2deg() * 1.2


def _microphone_responses(count: int, frequencies: Tensor, rng: np.random.Generator) -> Tensor:
    """(mic, freq): each capsule's error in gain and phase, and at times the band limit of a lower sample rate."""
    spread = rng.choice([0, 0.03, 0.08], p=[0.35, 0.4, 0.25])
    gain, phase = spread * smooth_random(rng, (2 * count, 6), (2 * count, len(frequencies))).view(2, count, -1)
    band = frequencies <= rng.choice([8000, 5500, 4000], p=[0.9, 0.03, 0.07])
    return torch.polar(gain.exp(), phase * (0.3 + frequencies / 3000)) * band
