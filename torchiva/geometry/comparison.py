"""Testing a stated geometry against a recording, and finding the channel order or the scale that would mend it."""

from __future__ import annotations

from itertools import combinations
from typing import NamedTuple

import numpy as np

from torchiva.geometry.estimation import Estimate, distances, misfit

SCALES = (0.65, 1.7)  # that are no fault. A rigid body makes an array seem up to half as large again.
SLOWEST = 1.4  # noise can do so too, so a talker's delays must also be this much longer than the array allows
MUCH_BETTER = 0.45  # of the stated order's misfit, for another order to be believed
FAR_OFF = 0.2  # of the array's size, by which its distances differ on average from those found
RESTARTS = 12


class Comparison(NamedTuple):
    """For the usable microphones.

    Attributes:
        orders: For each, the one whose channel it seems to be on. A symmetric array fits several orders, which turn or
            mirror it. These are the ones with the fewest changes.
        scale: The array's apparent size over its stated one.
        difference: The distances' mean error in metres, after both are put right.
        is_to_scale: Whether its size is near enough.
        is_alike: Whether the shapes then agree.
    """

    orders: list[list[int]]
    scale: float
    difference: float
    is_to_scale: bool
    is_alike: bool


def compare(stated: np.ndarray, estimate: Estimate) -> Comparison:
    """`stated` is (mic, 3), for all channels."""
    evidence = estimate.evidence
    positions, found = stated[evidence.usable], distances(estimate.positions[evidence.usable])
    scale = float(found.sum() / distances(positions).sum())
    _, extents, axes = np.linalg.svd(positions - positions.mean(0))
    scaled = scale * positions @ axes[: int((extents > 0.05 * extents[0]).sum())].T
    gaps, mics, rng = distances(scaled), len(positions), np.random.default_rng(0)
    starts = [np.arange(mics), *(rng.permutation(mics) for _ in range(RESTARTS))]
    orders = [_improved(start, gaps, found) for start in starts]
    costs = [misfit(scaled[np.argsort(order)], evidence) for order in orders]
    alike = [order for order, cost in zip(orders, costs, strict=True) if cost < 1.2 * min(costs) + 1]
    if min(costs) + 2 > MUCH_BETTER * misfit(scaled, evidence):
        alike = starts[:1]
    fewest = min((order != starts[0]).sum() for order in alike)
    simplest = sorted({tuple(order.tolist()) for order in alike if (order != starts[0]).sum() == fewest})
    order = np.array(simplest[0])
    difference = float(abs(found[np.ix_(order, order)] - gaps).sum() / (mics * (mics - 1)))
    is_too_slow = (
        abs(evidence.leads[:, :, None] - evidence.leads[:, None])[:, order][:, :, order].max(0) > SLOWEST * gaps / scale
    )
    is_to_scale = scale > SCALES[0] and (scale < SCALES[1] or not is_too_slow.any())
    return Comparison(
        [*map(list, simplest)], scale, difference, is_to_scale, difference < FAR_OFF * found.mean() + 2 * estimate.error
    )


def _improved(order: np.ndarray, gaps: np.ndarray, found: np.ndarray) -> np.ndarray:
    """Swap two channels at a time, for as long as that brings the distances closer."""
    while True:
        orders = np.tile(order, (1 + len(order) * (len(order) - 1) // 2, 1))
        for row, pair in zip(orders[1:], combinations(range(len(order)), 2), strict=True):
            row[list(pair)] = row[list(pair[::-1])]
        best = ((found[orders[:, :, None], orders[:, None]] - gaps) ** 2).sum((1, 2)).round(12).argmin()
        if not best:
            return order
        order = orders[best]
