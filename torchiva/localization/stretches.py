"""Detections that follow on closely, linked into stretches. Distances are slownesses, and times are blocks."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

FAINT = 0.12  # the strength from which a detection is used
LINK, LONGEST_GAP = 0.13, 5  # between two detections of one stretch
SMOOTHING = 0.4  # how far a sure detection draws a stretch's end towards it
END_BLOCKS = 10
WANDER = 0.25  # from its centre, beyond which a stretch has travelled even if it comes back


@dataclass(eq=False)
class Stretch:
    """Detections in a row: their `blocks`, which of each block's `peaks` they are, their `places` and `strengths`."""

    blocks: np.ndarray
    peaks: np.ndarray
    places: np.ndarray
    strengths: np.ndarray

    @cached_property
    def weights(self) -> np.ndarray:
        return self.strengths**3

    @cached_property
    def centre(self) -> np.ndarray:
        return self.weights @ self.places / self.weights.sum()

    @cached_property
    def ends(self) -> np.ndarray:
        """(2, 3), where it starts and stops, each from up to a second."""
        parts = slice(END_BLOCKS), slice(-END_BLOCKS, None)
        return np.array([self.weights[part] @ self.places[part] / self.weights[part].sum() for part in parts])

    @cached_property
    def travel(self) -> float:
        """How far it moves steadily: the length of a fitted line, less twice its standard error."""
        times = self.blocks - self.weights @ self.blocks / self.weights.sum()
        spread = self.weights @ times**2
        if self.weights.sum() < 1.5 or not spread:
            return 0.0
        velocity = (self.weights * times) @ self.places / spread
        scatter = (
            self.weights @ ((self.places - self.centre - times[:, None] * velocity) ** 2).sum(1) / self.weights.sum()
        )
        reach = np.linalg.norm(self.places[self.strengths > self.strengths.max() / 2] - self.centre, axis=1).max()
        steady = (np.linalg.norm(velocity) - 2 * np.sqrt(3 * scatter / spread)) * np.sqrt(
            12 * spread / self.weights.sum()
        )
        return float(max(steady, reach - WANDER / 2 if reach > WANDER else 0))


def link(slowness: np.ndarray, strength: np.ndarray) -> list[Stretch]:
    """The stretches among detections (block, peak, 3) and (block, peak)."""
    chains: list[list[tuple[int, int]]] = []
    heads: dict[int, list[float]] = {}  # the smoothed end of each chain that can still go on
    found = strength > FAINT
    for (block, peak), place, weight in zip(
        *(part.tolist() for part in (np.argwhere(found), slowness[found], strength[found])), strict=True
    ):
        heads = {chain: head for chain, head in heads.items() if block - chains[chain][-1][0] <= LONGEST_GAP}
        gaps = [(math.dist(head, place), chain) for chain, head in heads.items() if chains[chain][-1][0] < block]
        gap, nearest = min(gaps, default=(math.inf, 0))
        if gap > LINK:
            heads[len(chains)] = place
            chains.append([(block, peak)])
        else:
            heads[nearest] = [
                old + (new - old) * SMOOTHING * weight for old, new in zip(heads[nearest], place, strict=True)
            ]
            chains[nearest].append((block, peak))
    indices = (tuple(np.array(chain).T) for chain in chains)
    return [Stretch(*index, slowness[index], strength[index]) for index in indices]  # type: ignore[call-arg]
