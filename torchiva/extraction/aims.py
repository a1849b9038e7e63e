"""Where the passes over a clip are steered, on one array or on one for each item."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map, tree_map_only

from torchiva.channels.repair import Repaired
from torchiva.core.checks import Tree
from torchiva.core.precision import full_precision
from torchiva.extraction.passes import Analysis, Pass
from torchiva.geometry.array import MicArray
from torchiva.localization.aiming import best_elevation, elevation_votes
from torchiva.localization.detections import detect_roughly
from torchiva.localization.focusing import WIDE, focused_positions
from torchiva.localization.srp import refine_azimuth
from torchiva.weights import frozen_network


def by_array(function: Callable[..., Tree], arrays: Sequence[MicArray], *batch: Any) -> Tree:
    """`function(array, *batch)`: once if the batch has one array, and item by item if each has its own."""
    if len(arrays) == 1:
        return function(arrays[0], *batch)
    items = (tree_map_only(Tensor, itemgetter(slice(item, item + 1)), batch) for item in range(len(arrays)))
    results = [function(array, *item) for array, item in zip(arrays, items, strict=True)]
    return tree_map(lambda *parts: torch.cat(parts), *results)


def aim(
    array: MicArray, sample_rate: int, repaired: Repaired, azimuth: Tensor, elevation: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """The azimuth and elevation (batch,), and the positions (batch, mic, 3), to steer with.

    An elevation that is not given is searched for. A wide array is focused on the talker.
    """
    if elevation is None and (array.grid.rank == 1 or array.size > WIDE):
        elevation = torch.zeros_like(azimuth)
    elif elevation is None:
        with torch.no_grad():
            detections = detect_roughly(frozen_network(azimuth.device), repaired, array, sample_rate)
            elevation = best_elevation(elevation_votes(detections, azimuth, array.grid), array.grid)
    azimuth, positions = array.in_front(azimuth), array.centred(azimuth)
    if array.size > WIDE:
        with full_precision(azimuth):
            angles = azimuth.detach(), elevation.detach()
            positions = focused_positions(repaired.spectrogram.detach(), positions, array.size, sample_rate, *angles)
    return azimuth, elevation, positions


@torch.no_grad()
def found_azimuth(
    arrays: Sequence[MicArray], sample_rate: int, analysis: Analysis, result: Pass, azimuth: Tensor, elevation: Tensor
) -> Tensor:
    """The azimuth (batch,) near the stated one, from which the cells that `result` kept came."""
    with full_precision(azimuth):
        mask = (result.estimate.abs() / (analysis.mixture.abs() + 1e-9)).clamp_max(1)
        return by_array(refine_azimuth, arrays, analysis.spectrogram(), sample_rate, mask**4, azimuth, elevation)
