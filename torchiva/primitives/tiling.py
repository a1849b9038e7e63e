"""How the CPU's covariance kernel cuts its sums into tiles that fit in registers.

The real part of a covariance is symmetric and its imaginary part antisymmetric, so the kernel sums only their total.
Within a tile, each product of two microphones serves several weights. Those are other sources' weights or, between
delayed frames, the same weights moved in time: `sum_t w[t] x[t - a] y[t - b] = sum_t w[t + a] x[t] y[t + a - b]`.
"""

from __future__ import annotations

from functools import lru_cache
from itertools import product
from math import ceil
from typing import NamedTuple

import numpy as np

from torchiva.primitives.vectors import WIDTH

SIDE = 4  # the most rows, columns or weights in a tile, which has at most one sum for each lane


class Tiling(NamedTuple):
    """The plan for one bin.

    Attributes:
        tiles: (tile, 3 + weight): the first row, the first column, the columns' shift in frames, and the weights.
        places: (source, lag * mic, lag * mic), where each entry lies among the tiles' sums.
        shape: Tuples as long as a tile has rows, columns and weights.
    """

    tiles: np.ndarray
    places: np.ndarray
    shape: tuple[tuple[int, ...], ...]


@lru_cache(64)
def tiling(mics: int, sources: int, lags: tuple[int, ...]) -> Tiling:
    """For several `sources` at lag 0, or for one source at several `lags`."""
    depth = 1 if sources * len(lags) == 1 else SIDE
    columns = ceil(mics / ceil(mics / SIDE))
    rows = min(columns, WIDTH // (columns * depth))
    blocks: dict[int, list[tuple[int, int, int]]] = {}
    for source, (a, lag), (b, other) in product(range(sources), enumerate(lags), enumerate(lags)):
        blocks.setdefault(lag - other, []).append((source, a, b))

    tiles: list[list[int]] = []
    places = np.empty((sources, len(lags), mics, len(lags), mics), np.uint32)
    lanes = np.arange(rows * columns * depth).reshape(rows, columns, depth)
    for shift, alike in blocks.items():
        for first, i, j in product(_starts(len(alike), depth), _starts(mics, rows), _starts(mics, columns)):
            group = (alike * depth)[first : first + depth]
            for k, (source, a, b) in enumerate(group):
                places[source, a, i : i + rows, b, j : j + columns] = len(tiles) * WIDTH + lanes[..., k]
            tiles.append([i, j, shift, *(source + lags[a] for source, a, _ in group)])
    size = len(lags) * mics
    shape = tuple((0,) * count for count in (rows, columns, depth))
    return Tiling(np.array(tiles, np.int64).reshape(-1, 3 + depth), places.reshape(sources, size, size), shape)


def _starts(count: int, step: int) -> list[int]:
    """Where runs of `step` begin that cover `count`. The last may overlap the one before."""
    return [max(0, min(start, count - step)) for start in range(0, count, step)]
