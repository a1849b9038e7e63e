"""Reading audio and copying it to the device in other threads, before it is needed."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future
from dataclasses import replace
from functools import cache, lru_cache
from typing import TypeVar

import torch
from torch import Tensor

from torchiva.io.audio import Recording
from torchiva.io.clip import Clip

CHUNK = 2**20  # samples times channels
CHUNKS_AHEAD, CHUNKS_KEPT = 2, 16

Item = TypeVar("Item")
Value = TypeVar("Value")


def to_device(samples: Tensor, device: torch.device) -> Tensor:
    """CUDA copies on a stream of its own, so the copy neither waits for the kernels nor holds them up."""
    if device.type != "cuda":
        return samples.to(device)
    with torch.cuda.stream(_copying_stream(device)):
        copy = samples.pin_memory().to(device)  # returns when this stream has done
    copy.record_stream(torch.cuda.default_stream(device))
    return copy


@cache
def _copying_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def one_ahead(start: Callable[[Item], Value], items: Iterable[Item]) -> Iterator[Value]:
    """As `map`, but each value is yielded only once the next has been started.

    >>> next(one_ahead(print, "abc"))
    a
    b
    """
    started: list[Value] = []
    for item in items:
        started.append(start(item))
        if len(started) > 1:
            yield started.pop(0)
    yield from started


def read_ahead(clip: Clip, pool: Executor, device: torch.device, first: int = 0) -> Clip:
    """The same clip, of which `pool` starts to read from sample `first` on."""
    recording = _ReadAhead(clip.recording, pool, device)
    recording.request(first, first + 1)
    return replace(clip, recording=recording)


def part_of(clip: Clip, first: int, last: int) -> Clip:
    """Those samples, as a recording of their own."""
    return replace(clip, recording=_Part(clip.recording, first, last))


class _Part(Recording):
    def __init__(self, whole: Recording, first: int, last: int) -> None:
        self.name, self.sample_rate, self.channels = whole.name, whole.sample_rate, whole.channels
        self.whole, self.first, self.frames = whole, first, last - first

    def read(self, start: int, stop: int) -> Tensor:
        return self.whole.read(self.first + start, self.first + stop)


class _ReadAhead(_Part):
    """Keeps the latest chunks on the device, and has those that follow each read on their way."""

    def __init__(self, whole: Recording, pool: Executor, device: torch.device) -> None:
        super().__init__(whole, 0, whole.frames)
        self.step = step = max(1, CHUNK // whole.channels)

        def load(index: int) -> Tensor:
            return to_device(whole.read(index * step, min(whole.frames, (index + 1) * step)), device)

        self.chunk = lru_cache(CHUNKS_KEPT)(lambda index: pool.submit(load, index))

    def request(self, start: int, stop: int) -> list[Future[Tensor]]:
        """The chunks that hold those samples."""
        first, last, count = start // self.step, -(-stop // self.step), -(-self.frames // self.step)
        return [self.chunk(index) for index in range(first, min(count, last + CHUNKS_AHEAD))][: last - first]

    def read(self, start: int, stop: int) -> Tensor:
        chunks, skipped = [chunk.result() for chunk in self.request(start, stop)], start % self.step
        return torch.cat(chunks, 1)[:, skipped : skipped + stop - start]
