"""Recordings of any length, and stretches of them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, pairwise
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

SILENCE_AT_ONCE = 2**20  # samples

N = TypeVar("N", int, float)


class Audio(NamedTuple):
    """A recording in memory or on disk. `read(start, stop)` gives those of its `samples`, as (mic, time)."""

    read: Callable[[int, int], Tensor]
    samples: int

    @classmethod
    def of(cls, waveform: Tensor) -> Audio:
        return cls(lambda start, stop: waveform[:, start:stop], waveform.shape[1])

    def part(self, first: int, last: int) -> Audio:
        return Audio(lambda start, stop: self.read(first + start, first + stop), last - first)


def even_parts(start: int, stop: int, longest: float) -> list[tuple[int, int]]:
    """Cut a stretch into as few equal parts as will do.

    >>> even_parts(0, 10, 4)
    [(0, 3), (3, 6), (6, 10)]
    """
    if stop - start <= longest:
        return [(start, stop)]
    count = math.ceil((stop - start) / longest)
    return list(pairwise(start + (stop - start) * index // count for index in range(count + 1)))


def runs(flags: Tensor) -> list[tuple[int, int]]:
    """The start and stop of each run of true values in `flags` (time,)."""
    return [*map(tuple, torch.nn.functional.pad(flags.int(), (1, 1)).diff().nonzero().view(-1, 2).tolist())]


def joined(spans: Sequence[tuple[N, N]], gap: float) -> list[tuple[N, N]]:
    """The same spans in order, with those that are up to `gap` apart made one.

    >>> joined([(5, 6), (0, 1), (1.5, 2)], gap=1)
    [(0, 2), (5, 6)]
    """
    result: list[tuple[N, N]] = []
    for start, stop in sorted(spans):
        if result and start - result[-1][1] <= gap:
            result[-1] = result[-1][0], max(result[-1][1], stop)
        else:
            result.append((start, stop))
    return result


def rise(samples: int, like: Tensor) -> Tensor:
    """A fade-in (samples,) that sums to 1 with its mirror image."""
    return torch.linspace(0, torch.pi / 2, samples, dtype=like.dtype, device=like.device).sin().square()


def cross_fade(parts: Iterable[tuple[int, Tensor]], samples: int, like: Tensor) -> Iterator[Tensor]:
    """Lay `parts`, each a start and its signal (time,), along a track of this length, and yield the track in order.

    Where two overlap, one fades into the other. Between them the track is silent.
    """
    done, held = 0, like.new_zeros(0)
    for start, signal in chain(parts, [(samples, held)]):
        before = start - done
        yield held[:before]
        for first, last in even_parts(len(held), before, SILENCE_AT_ONCE) if before > len(held) else ():
            yield like.new_zeros(last - first)
        shared = held[before:]
        done, held = (
            start,
            torch.cat([shared.lerp(signal[: len(shared)], rise(len(shared), like)), signal[len(shared) :]]),
        )
