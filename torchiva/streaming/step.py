"""A stream's step: samples pass through a filter with a short delay, which is renewed after each block.

It is a pure function of tensors. `Stream`, `StreamBatch`, `FlatStep`, the exported file and training all run it.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchiva.beamforming.fir import convolve_newest, kernel_spectrum
from torchiva.core.precision import full_precision
from torchiva.core.spans import rise
from torchiva.streaming.adaptation import Adaptation, AdaptationState


class StepState(NamedTuple):
    """All that a stream remembers. Every tensor has the batch first, and keeps its shape.

    Attributes:
        phase: (batch,), the samples of this block so far.
        history: (batch, mic, time), the newest samples.
        kernels: (batch, 2, mic, freq), the transforms of the filters that are fading out and in.
    """

    phase: Tensor
    history: Tensor
    kernels: Tensor
    learned: AdaptationState

    @property
    def presence(self) -> Tensor:
        """(batch,), the probability that the target spoke in the last half second."""
        return self.learned.presence.detach().sigmoid()

    def angles(self, direction: Tensor) -> Tensor:
        """The azimuth, from 0 to 360, and the elevation (batch, 2) aimed at when the caller gives this `direction`."""
        angles = direction[:, :2]
        if steerer := self.learned.steerer:
            angles = steerer.course.angles.where((steerer.course.stated == direction).all(1, keepdim=True), angles)
        return torch.stack([angles[:, 0] % 360, angles[:, 1]], 1)


class Step:
    """Filters samples with what the blocks before them taught, `delay` samples late. It holds no state.

    The filters look up to one hop ahead. Any more delay lets them learn from a sample before they filter it.
    """

    def __init__(self, adaptation: Adaptation, delay: int) -> None:
        hop, self.block, like = adaptation.stft.hop, adaptation.block, adaptation.positions.detach()
        self.adaptation, self.delay, self.lookahead = adaptation, delay, min(delay, hop)
        self.size = adaptation.span + hop  # a block, and the length of the filters
        self.fade = pad(rise(hop // 2, like), (0, self.block - hop // 2), value=1)
        self.offsets = torch.arange(self.block, device=like.device)

    def start(self, batch: int) -> StepState:
        learned, positions = self.adaptation.start(batch), self.adaptation.positions
        history = positions.new_zeros(batch, positions.shape[1], self.size + self.delay - self.lookahead)
        return StepState(self.offsets.new_zeros(batch), history, self._kernel(learned).repeat(1, 2, 1, 1), learned)

    def __call__(self, piece: Tensor, direction: Tensor, state: StepState, learn: bool) -> tuple[Tensor, StepState]:
        """`piece` (batch, mic, time), which lies inside one block, to (batch, time) and the new state.

        Args:
            direction: (batch, 3), as `direction.py` has it.
            learn: Whether the piece completes the block.
        """
        (phase, history, kernels, learned), count = state, piece.shape[-1]
        history = torch.cat([history[..., count:], piece], -1)
        with full_precision(piece):
            old, new = convolve_newest(history[..., : self.size], kernels, count).unbind(1)
        samples = old.lerp(new, self.fade[phase[:, None] + self.offsets[:count]])
        if not learn:
            return samples, StepState(phase + count, history, kernels, learned)
        learned = self.adaptation.step(history[..., -self.adaptation.span :], direction, learned)
        kernels = torch.cat([kernels[:, 1:], self._kernel(learned)], 1)
        return samples, StepState(torch.zeros_like(phase), history, kernels, learned)

    def through(
        self, chunk: Tensor, direction: Tensor, state: StepState, received: int
    ) -> Iterator[tuple[Tensor, StepState]]:
        """The steps over a `chunk` of any length, which follows `received` samples."""
        first = 0
        while first < chunk.shape[-1]:
            room = self.block - (received + first) % self.block
            piece = chunk[..., first : first + room]
            samples, state = self(piece, direction, state, piece.shape[-1] == room)
            first += room
            yield samples, state

    def run(self, chunk: Tensor, direction: Tensor, state: StepState, received: int) -> tuple[Tensor, StepState]:
        """All the samples (batch, time) from `through`, and its last state."""
        parts = [chunk[:, 0, :0]]
        for samples, state in self.through(chunk, direction, state, received):  # noqa: B007, B020
            parts.append(samples)
        return torch.cat(parts, -1), state

    def _kernel(self, learned: AdaptationState) -> Tensor:
        with full_precision(learned.filters):
            return kernel_spectrum(learned.applied, self.lookahead, self.size)[:, None]
