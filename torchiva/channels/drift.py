"""Recorders whose clocks run apart.

Drift turns the phase between two channels at a steady rate, in proportion to frequency. So does a talker who walks, but
only in their direct sound. The cells in which sound is dying away tell the two apart.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.nn.functional import max_pool1d, pad

from torchiva.core.stft import mask_stft

BINS = slice(16, 256)  # 250 Hz to 4 kHz
WINDOW = 8  # frames in which the phase is taken to stand still
SHORTEST, LONGEST = 90, 480  # frames of a piece that are used: 3 to 15 s
PIECES = 4  # that are looked at
RATES = torch.arange(-150, 151, 2.5)  # parts per million
SLOWEST = 6  # parts per million that are reported
ABOVE_CHANCE = 2.5  # times the score of unrelated windows
CLEARER = 1.06  # how much more coherent a channel must become once its drift is undone
DECAY_FRAMES, DECAYED = 3, 0.1  # a cell is dying away if it has under this share of the loudest of so many before it


class DriftMeter:
    """Each channel's coherence with the first, under each of RATES, summed over a recording's first pieces."""

    def __init__(self, sample_rate: int) -> None:
        self.scores: list[Tensor] = []
        self.stft = mask_stft(sample_rate)

    def add(self, recording: Tensor) -> None:
        """Take in a piece (mic, time)."""
        frames = min(LONGEST, recording.shape[1] // self.stft.hop // WINDOW * WINDOW)
        if frames < SHORTEST or len(self.scores) >= PIECES:
            return
        x = self.stft.analyze(recording[:, : frames * self.stft.hop].cpu().float())[0][:, BINS]
        cross = (x[1:] * x[0].conj()).sgn() * dying_away(x).float()
        windows = cross.unflatten(-1, (-1, WINDOW)).sum(-1).transpose(0, 1)  # (freq, mic, window)
        samples = torch.arange(windows.shape[-1]) * WINDOW * self.stft.hop
        radians = 2 * math.pi / self.stft.n_fft * torch.arange(BINS.start, BINS.stop)
        turns = radians[:, None, None] * samples[:, None] * RATES * 1e-6
        sums = windows @ torch.complex(turns.cos(), turns.sin())
        chance = torch.view_as_real(windows).square().sum((0, 2, 3))[:, None] + 1e-9
        self.scores.append(torch.view_as_real(sums).square().sum((0, -1)) / chance)

    def drifting(self) -> list[tuple[int, float]]:
        """The microphones that drift from the first, and by how many parts per million."""
        if not self.scores:
            return []
        scores = torch.stack(self.scores).mean(0)
        best, index = scores.max(1)
        found = (best > CLEARER * scores[:, len(RATES) // 2]) & (best > ABOVE_CHANCE)
        found &= (RATES[index].abs() >= SLOWEST) & (RATES[index].abs() < RATES[-1])
        return [(mic + 1, float(RATES[index[mic]])) for mic in found.nonzero()[:, 0].tolist()]


def dying_away(x: Tensor) -> Tensor:
    """Which cells (freq, frame) of a spectrogram (mic, freq, frame) hold mostly reverberation."""
    power = torch.view_as_real(x).square().sum((0, -1))
    return power < DECAYED * max_pool1d(pad(power, (DECAY_FRAMES, 0)), DECAY_FRAMES + 1, 1)
