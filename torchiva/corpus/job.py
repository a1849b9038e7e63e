"""One recording to extract, and reading it in pieces of bounded length."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import torch
from torch import Tensor

from torchiva.core.checks import check_sample_rate, require_finite
from torchiva.geometry.array import MicArray
from torchiva.io.audio import Recording

WHOLE_SECONDS = 30  # up to this length, a recording gets one set of filters
PIECE_SECONDS = 12  # a longer one gets new filters about this often
OVERLAP_SECONDS = 1


@dataclass(frozen=True)
class Job:
    """`inputs` hold the channels of one recording. Angles are in degrees, and `start` and `end` in seconds."""

    inputs: tuple[Path, ...]
    output: Path
    azimuth: float
    elevation: float = 0.0
    start: float = 0.0
    end: float | None = None


@dataclass(frozen=True)
class Clip:
    """The part of a recording that is to be read, checked against its array. `channels` count from 0."""

    inputs: tuple[Path, ...]
    channels: list[int]
    sample_rate: int
    first: int
    frames: int

    @property
    def overlap(self) -> int:
        return OVERLAP_SECONDS * self.sample_rate

    @property
    def is_long(self) -> bool:
        return self.frames > WHOLE_SECONDS * self.sample_rate

    @property
    def piece_count(self) -> int:
        return math.ceil(self.frames / (PIECE_SECONDS * self.sample_rate)) if self.is_long else 1

    def pieces(self) -> Iterator[Tensor]:
        """The clip as (mic, time): whole or, if it is long, in equal pieces that share `overlap` samples."""
        count = self.piece_count
        with Recording(self.inputs) as recording:
            recording.skip(self.first)
            piece = torch.empty(len(self.channels), 0)
            for start, stop in pairwise(self.frames * index // count for index in range(count + 1)):
                fresh = recording.read(stop - start)[self.channels]
                require_finite(fresh, recording.name)
                piece = torch.cat([piece[:, -self.overlap :], fresh], 1)
                yield piece

    def disjoint_pieces(self) -> Iterator[Tensor]:
        """As `pieces`, but with each sample only once."""
        return (piece[:, self.overlap * (index > 0) :] for index, piece in enumerate(self.pieces()))


def find_clip(
    inputs: tuple[Path, ...],
    array: MicArray | None,
    channels: Sequence[int] | None,
    start: float = 0,
    end: float | None = None,
) -> Clip:
    """Read only the headers. `channels` (from 0) overrides the array's own channel map."""
    with Recording(inputs) as recording:
        name, count, rate, frames = recording.name, recording.channels, recording.sample_rate, recording.frames
    if count == 1:
        wanted = f"the array has {len(array)} microphones" if array else "separating needs 2 channels or more"
        raise ValueError(f"{name} is mono, but {wanted}")
    if channels is not None:
        picked = check_channels(channels, len(array or channels))
    elif array is None:
        picked = list(range(count))
    elif not (picked := array.channels_in(count) or []):
        hint = ": pick them with --channels" if count > len(array) else ""
        raise ValueError(f"{name} has {count} channels, but the array has {len(array)} microphones{hint}")
    if max(picked) >= count:
        raise ValueError(f"{name} has {count} channels, so there is no channel {max(picked) + 1}")
    try:
        check_sample_rate(rate)
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from error
    first, last = round(start * rate), frames if end is None else min(frames, round(end * rate))
    if first >= last:
        raise ValueError(f"{name} is {frames / rate:g} s long, so it holds no audio from {start:g} s on")
    return Clip(inputs, picked, rate, first, last - first)


def check_channels(channels: Sequence[int], mics: int) -> list[int]:
    if len(channels) != mics or len(set(channels)) != len(channels) or min(channels) < 0:
        raise ValueError(f"expected {mics} different channels, one for each microphone, but got {len(set(channels))}")
    return list(channels)
