"""A stream's step: samples pass through a filter with a short delay, which is renewed after each block.

It is a pure function of tensors. `Stream`, `StreamBatch`, `FlatStep`, the exported file and training all run it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchiva.beamforming.fir import convolve_newest, kernel_spectrum
from torchiva.core.branches import when
from torchiva.core.precision import full_precision
from torchiva.core.spans import rise
from torchiva.streaming.adaptation import Adaptation, AdaptationState

ROUND_SIZE = 32  # transforms are quick at multiples of it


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

    Args:
        longest: The most samples in a piece, if that is less than a block. The transforms are then shorter.
    """

    def __init__(self, adaptation: Adaptation, delay: int, longest: int | None = None) -> None:
        hop, self.block, like = adaptation.stft.hop, adaptation.block, adaptation.positions.detach()
        self.adaptation, self.delay, self.lookahead = adaptation, delay, min(delay, hop)
        filter_length = (adaptation.taps + 1) * hop
        self.size = filter_length + ROUND_SIZE * math.ceil((longest or self.block) / ROUND_SIZE)
        self.read = self.size + delay - self.lookahead  # how far back the filter's input starts
        self.fade = pad(rise(hop // 2, like), (0, self.block - hop // 2), value=1)
        self.offsets = torch.arange(self.block, device=like.device)

    def start(self, batch: int) -> StepState:
        learned, positions = self.adaptation.start(batch), self.adaptation.positions
        history = positions.new_zeros(batch, positions.shape[1], max(self.read, self.adaptation.span))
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
            old, new = convolve_newest(history.narrow(-1, -self.read, self.size), kernels, count).unbind(1)
        samples = old.lerp(new, self.fade[phase[:, None] + self.offsets[:count]])
        state = StepState(phase + count, history, kernels, learned)
        return samples, self.renewed(direction, state) if learn else state

    def renewed(self, direction: Tensor, state: StepState, then: Callable = lambda new, _: new) -> Any:
        """Learn from the block that is now complete, and start the next. A block on which that fails teaches nothing.

        Args:
            then: Takes the new state and the direction, and gives the result. In an exported file, it saves a
                copy of the state to do that before the choice between success and failure.
        """
        learned = self.adaptation.step(state.history[..., -self.adaptation.span :], direction, state.learned)
        kernels = torch.cat([state.kernels[:, 1:], self._kernel(learned)], 1)
        new = StepState(torch.zeros_like(state.phase), state.history, kernels, learned)

        def untaught(old: StepState, direction: Tensor) -> Any:
            return then(old._replace(phase=0 * old.phase, kernels=old.kernels[:, 1:].repeat(1, 2, 1, 1)), direction)

        return when(learned.has_failed, untaught, (state, direction), then(new, direction))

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
