"""The path that a stream's samples take: a filter with a short delay, which the tracker renews after each block."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.utils._pytree import tree_map_only

from torchiva.beamforming.fir import convolve_newest, kernel_spectrum
from torchiva.core.checks import full_precision
from torchiva.streaming.adaptation import Knowledge, Tracker


class StreamState(NamedTuple):
    """All that a stream remembers. It is never changed in place, so keeping it is copying it.

    Attributes:
        received: Samples so far.
        history: (batch, mic, time), the newest of them.
        kernels: (batch, 2, mic, freq), the transforms of the filters that are fading out and in.
        batch: The caller's batch shape.
    """

    received: int
    history: Tensor
    kernels: Tensor
    known: Knowledge
    batch: tuple[int, ...] = ()

    def detach(self) -> StreamState:
        """The same state, cut from the autograd graph, for truncated backpropagation."""
        return tree_map_only(Tensor, Tensor.detach, self)


class LiveFilter:
    """Filters samples with what the blocks before them taught, `delay` samples late. It holds no state.

    The filters look up to one hop ahead. Any more delay lets them learn from a sample before they filter it.
    """

    def __init__(self, tracker: Tracker, delay: int) -> None:
        self.tracker, self.delay, self.lookahead = tracker, delay, min(delay, tracker.stft.hop)
        self.size = tracker.span + tracker.stft.hop  # a block, and the length of the filters
        rise = torch.linspace(0, torch.pi / 2, tracker.stft.hop // 2).sin().square()
        self.fade = pad(rise, (0, tracker.block - len(rise)), value=1).to(tracker.positions)

    def start(self) -> StreamState:
        known, positions = self.tracker.start(), self.tracker.positions
        history = positions.new_zeros(*positions.shape[:2], self.size + self.delay - self.lookahead)
        return StreamState(0, history, self._kernel(known).expand(-1, 2, -1, -1), known)

    def run(
        self, chunk: Tensor, angles: Tensor, state: StreamState, lessons: list[tuple[Tensor, Tensor]] | None = None
    ) -> tuple[Tensor, StreamState]:
        """`chunk` (batch, mic, time) to (batch, time). Each block's pilot and presence are added to any `lessons`."""
        (received, history, kernels, known, batch), block = state, self.tracker.block
        outputs = [chunk[:, 0, :0]]
        for piece in chunk.tensor_split(list(range(block - received % block, chunk.shape[-1], block)), -1):
            if not (count := piece.shape[-1]):
                continue
            history, phase = torch.cat([history[..., count:], piece], -1), received % block
            with full_precision(chunk):
                old, new = convolve_newest(history[..., : self.size], kernels, count).unbind(1)
            outputs.append(old.lerp(new, self.fade[phase : phase + count]))
            received += count
            if received % block == 0:
                known, pilot = self.tracker.step(history[..., -self.tracker.span :], angles, known)
                kernels = torch.cat([kernels[:, 1:], self._kernel(known)], 1)
                if lessons is not None:
                    lessons.append((pilot, known.presence))
        return torch.cat(outputs, -1), StreamState(received, history, kernels, known, batch)

    def _kernel(self, known: Knowledge) -> Tensor:
        with full_precision(known.filters):
            return kernel_spectrum(known.filters, self.lookahead, self.size)[:, None]
