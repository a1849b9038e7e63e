"""Faults that show in a frame's levels: a channel that drops out, wind or a knock on one, and a thump on any."""

from __future__ import annotations

from itertools import pairwise

import torch
from torch import Tensor

from torchiva.channels.judge import SILENT_POWER, dead_channels
from torchiva.core.constants import constant

# Bins of the mask network's STFT. The first band is infrasound, and the others run from 30 Hz to 4 kHz.
EDGES = (0, 2, 6, 12, 24, 64, 128, 256)
WIDTHS = tuple(stop - start for start, stop in pairwise(EDGES))
GAIN_BANDS = slice(5, None)  # from 1 kHz, above the wind
DROPOUT = 1e-3  # of the power of the quietest other channel
SWAMPED, STILL_SWAMPED = 50.0, 4.0  # times the power of the loudest other, to find the fault and to mark its extent
CLOSEST_TALKER = 0.25  # metres; one this near can be that much louder at one microphone of a wide array
SHADOW = (1, 1, 1, 1, 2, 5, 10)  # in each band, how much louder a body or a capsule can make one microphone
THUMP = 10.0  # times the power of all the other bands


def band_powers(x: Tensor) -> Tensor:
    """A spectrogram (batch, mic, freq, frame) to the power (batch, band, frame, mic) in each band."""
    squares = torch.view_as_real(x[:, :, : EDGES[-1]].mT).square().flatten(-2)
    return torch.stack([part.sum(-1).mT for part in squares.split([2 * width for width in WIDTHS], -1)], 1)


def relative_gains(powers: Tensor, counted: Tensor) -> Tensor:
    """The log (batch, frame, mic) of each channel's power over that of a typical one, or NaN where not `counted`."""
    logs = (powers[:, GAIN_BANDS].sum(1) + SILENT_POWER).log().where(counted, torch.nan)
    return logs - logs.nanmedian(-1, keepdim=True).values


def dropouts(powers: Tensor, usual: Tensor, gains: Tensor | float = 1.0) -> Tensor:
    """(batch, frame, mic): dead, or far below all other channels once their power `gains` (batch, mic) are undone.

    A knock or a gust can put one channel far above the rest. So the dead must also be far below the `usual` (batch,)
    power of the loudest channel, in the treble too.
    """
    heard = powers[:, 1:].sum(1)
    dead = dead_channels(heard) & dead_channels(powers[:, GAIN_BANDS].sum(1))
    dead = dead & (heard <= DROPOUT * usual[:, None, None])
    levelled = (heard.transpose(0, 1) / gains).transpose(0, 1)
    quietest = -largest_other(-levelled.where(~dead, torch.inf))
    return dead | (levelled < DROPOUT * quietest.nan_to_num(posinf=0).minimum(usual[:, None, None]))


def swamping(powers: Tensor, gains: Tensor, live: Tensor, gaps: Tensor) -> tuple[Tensor, Tensor]:
    """Where one channel is louder than any sound could make it.

    Args:
        gains: (batch, mic), of power.
        live: (batch, frame, mic), the channels to compare.
        gaps: (batch, mic, mic), in metres.

    Returns:
        The frames (batch, frame, mic) that prove it, and the cells (batch, band, frame, mic) that may suffer from it.
    """
    levelled = powers / gains[:, None, None] * live[:, None]
    ranked = levelled.sort(-1, descending=True).values
    nearest = gaps.where(gaps > 0, torch.inf).amin(-1)[:, None, None]
    reach = (1 + nearest / CLOSEST_TALKER).square()
    # Wind can be on several microphones at once, so the yardstick is the middle one, unless they are far apart.
    middle = ranked.gather(-1, (live.sum(-1, keepdim=True) // 2)[:, None].expand_as(ranked[..., :1]))
    others = middle.where((nearest < CLOSEST_TALKER / 2) & (middle < levelled), largest_other(levelled))
    excess = levelled / (reach * others + SILENT_POWER) * (live.sum(-1) > 1)[:, None, :, None]
    loud = levelled > middle[:, 1:].sum(1, keepdim=True)
    proof = loud & (excess > SWAMPED * constant(powers, SHADOW)[:, None, None])
    return proof[:, 1:].any(1), excess > STILL_SWAMPED


def largest_other(values: Tensor, axis: int = -1, least: float = -torch.inf) -> Tensor:
    """For each of `values`, the largest among the rest along an `axis`, or `least` if there are no others."""
    best, first = values.max(axis, keepdim=True)
    return values.scatter(axis, first, least).amax(axis, keepdim=True).where(values == best, best)
