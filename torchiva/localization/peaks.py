"""Grids of directions, and peaks on them."""

from __future__ import annotations

import torch
from torch import Tensor

from torchiva.geometry.steering import angle_between

PEAK_GAP = 15.0  # degrees
MAX_SOURCES = 12


def check_source_count(count: int) -> int:
    if not 1 <= count <= MAX_SOURCES:
        raise ValueError(f"expected 1 to {MAX_SOURCES} sources, but got {count}")
    return count


def peaks(scores: Tensor, azimuths: Tensor, count: int) -> Tensor:
    """The azimuths (..., count) of the highest positive `scores` (..., direction) over PEAK_GAP apart, best first.

    The flank of a peak is taken only when no summit is left.
    """
    azimuths, found = azimuths.to(scores), []
    neighbours = angle_between(azimuths[:, None], azimuths) < 1.5 * (azimuths[1] - azimuths[0])
    summit = scores >= (scores[..., None, :] * neighbours).amax(-1)
    scores = scores.where(summit, scores - scores.amax(-1, keepdim=True))
    for _ in range(count):
        found.append(azimuths.take(scores.argmax(-1)))
        scores = scores.where(angle_between(azimuths, found[-1][..., None]) > PEAK_GAP, -torch.inf)
    return torch.stack(found, -1)
