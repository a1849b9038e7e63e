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
from torchiva.core.spans import rise
from torchiva.streaming.adaptation import Adaptation, AdaptationState

ROUND_SIZE = 32  # transforms are quick at multiples of it


class StepState(NamedTuple):
    """All that a stream remembers. Every tensor has the batch first, and keeps its shape.

    Attributes:
        phase: (batch,), the samples of this block so far.
        history: (batch, mic, time), the newest samples.
        kernels: (batch, mic, freq), the transforms of the filters.
        fading: Those of the last block, which fade out at the start of this one.
    """

    phase: Tensor
    history: Tensor
    kernels: Tensor
    fading: Tensor
    learned: AdaptationState

    @property
    def presence(self) -> Tensor:
        """(batch,), the probability that the target spoke in the last half second."""
        return self.learned.presence.detach().sigmoid()

    def angles(self, direction: Tensor) -> Tensor:
        """The azimuth and elevation (batch, 2) aimed at when the caller gives this `direction`."""
        angles = direction[:, :2]
        if steerer := self.learned.steerer:
            angles = steerer.course.angles.where((steerer.course.stated == direction).all(1, keepdim=True), angles)
        return angles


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
        self.fade_length = hop // 2
        self.fade = pad(rise(self.fade_length, like), (0, self.block - self.fade_length), value=1)
        self.offsets = torch.arange(self.block, device=like.device)

    def start(self, batch: int) -> StepState:
        learned, positions = self.adaptation.start(batch), self.adaptation.positions
        history = positions.new_zeros(batch, positions.shape[1], max(self.read, self.adaptation.span))
        kernels = self._kernels(learned)
        return StepState(self.offsets.new_zeros(batch), history, kernels, kernels, learned)

    def filtered(self, piece: Tensor, state: StepState) -> tuple[Tensor, StepState]:
        """The first half of the step: a `piece` (batch, mic, time) inside one block, to (batch, time)."""
        (phase, history, kernels, fading, learned), count = state, piece.shape[-1]
        history = torch.cat([history[..., count:], piece], -1)
        spectrum = torch.fft.rfft(history.narrow(-1, -self.read, self.size))
        samples = convolve_newest(spectrum, kernels, count)
        samples = when(phase < self.fade_length, self._faded, (samples, spectrum, fading, phase), samples)
        return samples, StepState(phase + count, history, kernels, fading, learned)

    def renewed(self, direction: Tensor, state: StepState, then: Callable[[StepState], Any] = lambda new: new) -> Any:
        """The second half, once a block is complete: learn from it, and start the next.

        A block on which learning fails teaches nothing.

        Args:
            direction: (batch, 3), as `direction.py` has it.
            then: Is applied to the new state, before that failure is looked for. That saves an exported file a copy.
        """
        learned = self.adaptation.step(state.history[..., -self.adaptation.span :], direction, state.learned)
        untaught = state._replace(phase=0 * state.phase, fading=state.kernels)
        taught = untaught._replace(kernels=self._kernels(learned), learned=learned)
        return when(learned.has_failed, then, (untaught,), then(taught))

    def through(
        self, chunk: Tensor, direction: Tensor, state: StepState, received: int
    ) -> Iterator[tuple[Tensor, StepState]]:
        """The steps over a `chunk` of any length, which follows `received` samples."""
        first = 0
        while first < chunk.shape[-1]:
            room = self.block - (received + first) % self.block
            piece = chunk[..., first : first + room]
            samples, state = self.filtered(piece, state)
            state = self.renewed(direction, state) if piece.shape[-1] == room else state
            first += room
            yield samples, state

    def run(self, chunk: Tensor, direction: Tensor, state: StepState, received: int) -> tuple[Tensor, StepState]:
        """All the samples (batch, time) from `through`, and its last state."""
        parts = [chunk[:, 0, :0]]
        for samples, after in self.through(chunk, direction, state, received):
            parts.append(samples)
            state = after
        return torch.cat(parts, -1), state

    def _kernels(self, learned: AdaptationState) -> Tensor:
        return kernel_spectrum(learned.applied, self.lookahead, self.size)

    def _faded(self, samples: Tensor, spectrum: Tensor, fading: Tensor, phase: Tensor) -> Tensor:
        count = samples.shape[1]
        return convolve_newest(spectrum, fading, count).lerp(samples, self.fade[phase[:, None] + self.offsets[:count]])
