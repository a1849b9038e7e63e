"""The murmur of a crowd, as a door or a loudspeaker lets it into a room. It is made of voices, but is nobody's."""

from __future__ import annotations

import numpy as np
import torch
from scipy.fft import next_fast_len
from torch import Tensor

from torchiva.simulation.noise import white_noise
from torchiva.training.bank import SAMPLE_RATE
from torchiva.training.sources import Source, irfft, rfft

VOICES, PEOPLE = 4, (4, 14)  # that are drawn, and that shifted copies of those stand for
LEVEL_SPREAD = 3.0  # dB
RT60 = (0.3, 1.2)  # seconds, of the crowd's own room
DIRECT, CLATTER = (-15.0, 5.0), (-25.0, 0.0)  # dB: its direct sound over its reverberation, and its other noise


def crowd(voice: Source, noise: Source, samples: int, rng: np.random.Generator) -> Tensor:
    """(time,): many people at once, with their own room's noise and reverberation."""
    voices, people = [_at(voice(samples, rng), 0) for _ in range(VOICES)], int(rng.integers(*PEOPLE))
    parts = [
        _at(voices[k % VOICES].roll(int(rng.integers(samples))), rng.normal(0, LEVEL_SPREAD)) for k in range(people)
    ]
    dry = _at(torch.stack(parts).sum(0), 0) + _at(noise(samples, rng), rng.uniform(*CLATTER))
    size = next_fast_len(samples, real=True)
    tail = white_noise(rng, size) * 10 ** (-3 * torch.arange(size) / SAMPLE_RATE / rng.uniform(*RT60)).clamp_min(-10)
    room = rfft(tail / tail.norm(), size) + 10 ** (rng.uniform(*DIRECT) / 20)
    return irfft(rfft(dry, size) * room, size)[:samples]


def _at(signal: Tensor, decibels: float) -> Tensor:
    return signal * 10 ** (decibels / 20) / (signal.square().mean().sqrt() + 1e-12)
