"""The frames that a rule advances over, and the checks that turn a caller's tensors into them."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from torchiva.core.checks import MAX_MICROPHONES, Lengths, flatten_batch, for_each_item, require_finite, require_tensor
from torchiva.primitives import covariance, to_planes
from torchiva.primitives.composites import load_items


@dataclass
class Block:
    """A whole clip in the batch loop, or a few frames in the online loop. The signal has about unit power.

    Attributes:
        planes: (batch, freq, 2 * mic, frame).
        share: (batch, 1, 1, frame), each frame's weight in the mean over the block.
        pilot: (batch, source, freq or 1, frame), as power.
        steering: (batch, freq, mic).
        loading: (batch,), added to covariances' diagonals, relative to their traces.
        memory: The running averages, by name.
        rate: (batch, 1, 1, 1), how far this block moves those averages. None in the batch loop, which has no memory.
        remaining: The share of the batch loop's iterations that is still to come. Always 1 online.
    """

    planes: Tensor
    share: Tensor
    pilot: Tensor | None
    steering: Tensor | None
    loading: Tensor
    memory: dict[str, Tensor] = field(default_factory=dict)
    rate: Tensor | None = None
    remaining: float = 1.0
    _mixture: Tensor | None = None

    def average(self, name: str, value: Tensor) -> Tensor:
        """This block's `value`, with the batch fourth from last, blended into its running average."""
        if self.rate is not None:
            earlier = self.memory.get(name)
            value = value * self.rate if earlier is None else earlier.lerp(value, self.rate.to(value.dtype))
            self.memory[name] = value
        return value

    def weighted_covariance(self, weights: Tensor) -> Tensor:
        """`E[weight x x^H]` over this block alone: (source, batch, freq, mic, mic)."""
        return covariance(self.planes, weights * self.share)

    def loaded(self, covariances: Tensor) -> Tensor:
        """Made safe to invert, even with dead channels, a single source or silence."""
        return load_items(covariances, self.loading, torch.finfo(self.planes.dtype).eps ** 1.5)

    def mixture(self) -> Tensor:
        """The running `E[x x^H]`, loaded: (batch, freq, mic, mic)."""
        if self._mixture is None:
            self._mixture = self.loaded(self.average("mixture", covariance(self.planes, self.share)[0]))
        return self._mixture


class Inputs(NamedTuple):
    """Checked inputs with one batch axis, in the forms that `Block` holds."""

    planes: Tensor
    lengths: Tensor | None
    pilot: Tensor | None
    steering: Tensor | None


def check_spectrogram(x: Tensor, min_channels: int = 2) -> None:
    require_tensor(x, "the spectrogram")
    if x.dtype not in (torch.complex64, torch.complex128):
        raise TypeError(f"expected a complex64 or complex128 spectrogram, but got {x.dtype}")
    if x.ndim < 3 or not min_channels <= x.shape[-3] <= MAX_MICROPHONES or x.shape[-2] == 0:
        raise ValueError(
            f"expected a spectrogram of shape (..., channel, freq, frame) with {min_channels} to {MAX_MICROPHONES} "
            f"channels, but got {tuple(x.shape)}"
        )


def read_inputs(x: Tensor, sources: int, pilot: Tensor | None, steering: Tensor | None, lengths: Lengths) -> Inputs:
    """Sources beyond those that `pilot` covers get a pilot of zero."""
    flat, ends = flatten_batch(x, 3, lengths)
    planes = to_planes(flat)
    require_finite(planes, "the spectrogram")
    batch, (mics, bins, frames) = x.shape[:-3], x.shape[-3:]
    if pilot is not None:
        require_tensor(pilot, "the pilot")
        if (
            pilot.ndim < 3
            or not 1 <= pilot.shape[-3] <= sources
            or pilot.shape[-2:] not in ((1, frames), (bins, frames))
        ):
            raise ValueError(
                f"expected a pilot of shape (..., source, {bins} or 1, {frames}) with at most {sources} sources, "
                f"but got {tuple(pilot.shape)}"
            )
        pilot = flatten_batch(for_each_item(pilot, batch, "the pilot", 3), 3, ends)[0]
        require_finite(pilot, "the pilot")
        pilot = (pilot * pilot.conj()).real.to(planes.dtype) if pilot.is_complex() else pilot.to(planes.dtype).square()
        if pilot.shape[1] < sources:
            pilot = torch.nn.functional.pad(pilot, (0, 0, 0, 0, 0, sources - pilot.shape[1]))
    if steering is not None:
        require_tensor(steering, "the steering vectors")
        if steering.shape[-2:] != (bins, mics):
            raise ValueError(
                f"expected steering vectors of shape (..., {bins}, {mics}), but got {tuple(steering.shape)}"
            )
        require_finite(steering, "steering")
        steering = for_each_item(steering, batch, "steering", 2).to(x)
    return Inputs(planes, ends, pilot, steering)
