"""A recording on disk, checked against its array."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from torchiva.core.checks import MAX_MICROPHONES, check_sample_rate, require_finite
from torchiva.core.spans import Audio
from torchiva.geometry.ambisonics import virtual_microphones
from torchiva.geometry.array import MicArray
from torchiva.io.audio import Recording


@dataclass(frozen=True)
class Clip:
    """The `channels` (from 0) of a `recording` that hold its microphones."""

    recording: Recording
    channels: list[int]
    is_ambisonic: bool = False

    @property
    def sample_rate(self) -> int:
        return self.recording.sample_rate

    @property
    def frames(self) -> int:
        return self.recording.frames

    def read(self, start: int, stop: int) -> Tensor:
        """(mic, time)."""
        samples = self.recording.read(start, stop)[self.channels]
        require_finite(samples, self.recording.name)
        return virtual_microphones(samples[None], self.sample_rate)[0] if self.is_ambisonic else samples

    def audio(self, device: torch.device | str = "cpu") -> Audio:
        return Audio(lambda start, stop: self.read(start, stop).to(device), self.frames)


def find_clip(inputs: Sequence[Path], array: MicArray | None, channels: Sequence[int] | None) -> Clip:
    """Read only the headers. `channels` (from 0) overrides the array's own channel map."""
    recording = Recording(inputs)
    name, count = recording.name, recording.channels
    if count == 1:
        wanted = (
            f"the array has {len(array)} microphones" if array else "telling talkers apart needs 2 channels or more"
        )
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
    if not 2 <= len(picked) <= MAX_MICROPHONES:
        raise ValueError(f"expected 2 to {MAX_MICROPHONES} channels of {name}, but got {len(picked)}")
    try:
        check_sample_rate(recording.sample_rate)
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from error
    if not recording.frames:
        raise ValueError(f"{name} holds no audio")
    return Clip(recording, picked, bool(array and array.is_ambisonic))


def check_channels(channels: Sequence[int], mics: int) -> list[int]:
    if len(channels) != mics or len(set(channels)) != len(channels) or min(channels) < 0:
        raise ValueError(f"expected {mics} different channels, one for each microphone, but got {len(set(channels))}")
    return list(channels)
