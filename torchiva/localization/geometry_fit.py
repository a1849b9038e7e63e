"""How well the delays between a recording's channels agree with its array's geometry."""

from __future__ import annotations

import math
from itertools import combinations

import torch
from torch import Tensor

from torchiva.geometry.steering import SPEED_OF_SOUND, distances, unit_vector
from torchiva.localization.srp import phase_transform
from torchiva.networks.bands import mask_stft
from torchiva.primitives import correlation

FRAMES_IN_WINDOW = 8  # a quarter of a second, in which one talker tends to lead
CLEAREST = 24  # windows that are judged
LAG_STEP = 2e-3  # metres of path
MIN_CLARITY = 0.18  # mean peak coherence, below which a recording holds no clear direction
GOOD_FIT = 0.85


class GeometryFit:
    """Cross-correlations of the clearest moments of `recording` (mic, time), against which positions can be tried.

    Attributes:
        clarity: The mean height of the correlation peaks, from 0 to 1.
    """

    def __init__(self, recording: Tensor, positions: Tensor, sample_rate: int) -> None:
        self.positions, stft = positions.float(), mask_stft(sample_rate)
        self.pairs = torch.triu_indices(len(positions), len(positions), 1)
        phases, frequencies = phase_transform(stft(recording[None]), stft, sample_rate)
        self.reach = math.ceil(2 * float(distances(positions).max()) / LAG_STEP)
        paths = torch.arange(-self.reach, self.reach + 1) * LAG_STEP
        turns = torch.exp(-2j * math.pi * frequencies[:, None] * paths / SPEED_OF_SOUND)
        best: list[tuple[float, Tensor]] = []
        for window in phases.split(FRAMES_IN_WINDOW, -1):
            cross = correlation(window, window)[0][:, self.pairs[0], self.pairs[1]]
            curves = (cross.T @ turns).real / (len(frequencies) * FRAMES_IN_WINDOW)
            best = sorted([*best, (float(curves.amax(1).mean()), curves)], key=lambda item: -item[0])[:CLEAREST]
        best = [item for item in best if item[0] >= 0.7 * best[0][0]]
        self.clarity, self.curves = sum(height for height, _ in best) / len(best), torch.stack([c for _, c in best])
        grid = torch.cartesian_prod(torch.arange(0.0, 360, 2), torch.arange(-30.0, 81, 10))
        self.directions = unit_vector(*grid.T)

    def score(self, order: list[int] | None = None) -> float:
        """The share of those peaks that one plane wave explains, with the positions taken in this `order`."""
        positions = self.positions if order is None else self.positions[order]
        paths = (positions[self.pairs[0]] - positions[self.pairs[1]]) @ self.directions.T
        lags = (paths / LAG_STEP).round().long() + self.reach
        return float(self.curves.take_along_dim(lags[None], 2).mean(1).amax(1).mean()) / self.clarity

    def best_swaps(self) -> list[tuple[int, int]]:
        """The pairs of microphones whose exchange gives a good fit. Several can, if the array is symmetric."""
        count, scores = len(self.positions), {}
        for first, second in combinations(range(count), 2) if count <= 16 else ():
            order = list(range(count))
            order[first], order[second] = second, first
            scores[first, second] = self.score(order)
        floor = max(GOOD_FIT, self.score() + 0.05, max(scores.values(), default=0) - 0.01)
        return [pair for pair, score in scores.items() if score >= floor]
