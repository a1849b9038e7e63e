"""Talkers who are near a wide array, whose sound is no plane wave."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import max_pool1d, pad

from torchiva.core.stft import mask_stft
from torchiva.geometry.steering import SPEED_OF_SOUND, unit_vector

WIDE = 0.6  # metres across, from which an array is focused
TURNS, RISES = (10.0, 81), (-10.0, 50.0, 13)  # degrees from the stated angles, and how many are tried
NEAREST, RANGES = 0.6, 24  # times the array's size, and how many from there to infinity
BINS = slice(16, 256)  # 250 Hz to 4 kHz
UPSAMPLING = 4
SLACK = 0.02  # metres by which a pair's peak may lie off the point tried


def focused_positions(
    x: Tensor, positions: Tensor, size: float, sample_rate: int, azimuth: Tensor, elevation: Tensor
) -> Tensor:
    """Move `positions` (batch, mic, 3) so that a plane wave from these angles (batch,) has the talker's true delays.

    The talker is the point, near those angles and at any range, with the highest steered response power in `x`
    (batch, mic, freq, frame). `size` is the array's, in metres.
    """
    n_fft, mics = mask_stft(sample_rate).n_fft, x.shape[1]
    first, second = torch.triu_indices(mics, mics, 1, device=x.device)
    phases = x[:, :, BINS].sgn().transpose(1, 2)
    cross = (phases @ phases.mH)[:, :, second, first].mT
    curves = torch.fft.irfft(pad(cross, (BINS.start, 0)), UPSAMPLING * n_fft).roll(UPSAMPLING * n_fft // 2, -1)
    step = SPEED_OF_SOUND / sample_rate / UPSAMPLING  # metres of path
    reach = round(SLACK / step)
    heights, places = max_pool1d(curves, 2 * reach + 1, 1, reach, return_indices=True)

    def spread(low: float, high: float, count: int) -> Tensor:
        return torch.linspace(low, high, count, dtype=azimuth.dtype, device=azimuth.device)

    turns, rises = spread(-TURNS[0], *TURNS), spread(*RISES)
    directions = unit_vector(azimuth[:, None, None] + turns[:, None], elevation[:, None, None] + rises).flatten(1, 2)
    ranges = NEAREST * size / spread(0.02, 1, RANGES)
    points = (directions[:, :, None] * ranges[:, None]).flatten(1, 2)
    leads = -(points[:, None] - positions[:, :, None]).norm(dim=-1)  # (batch, mic, point)
    lags = ((leads[:, first] - leads[:, second]) / step).round().long() + curves.shape[-1] // 2
    best = heights.gather(2, lags).sum(1).argmax(1)[:, None, None]

    # Each pair then takes its own peak, and the leads are those that fit all pairs.
    paths = (places.gather(2, lags.take_along_dim(best, 2))[..., 0] - curves.shape[-1] // 2) * step
    found = (
        torch.zeros_like(positions[..., 0])
        .index_add(1, first, paths.to(positions))
        .index_add(1, second, -paths.to(positions))
        / mics
    )
    towards = unit_vector(azimuth, elevation)[:, None]
    return positions + towards * (found - (positions * towards).sum(-1))[..., None]
