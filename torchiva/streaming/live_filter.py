"""The path that a stream's samples take: a filter with a short delay, which is renewed after each block."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchiva.beamforming.fir import convolve_newest, kernel_spectrum
from torchiva.core.precision import full_precision
from torchiva.core.spans import rise
from torchiva.streaming.adaptation import Adaptation, AdaptationState


class LiveState(NamedTuple):
    """All that a stream remembers.

    Attributes:
        received: Samples so far.
        history: (batch, mic, time), the newest of them.
        kernels: (batch, 2, mic, freq), the transforms of the filters that are fading out and in.
    """

    received: int
    history: Tensor
    kernels: Tensor
    learned: AdaptationState


class LiveFilter:
    """Filters samples with what the blocks before them taught, `delay` samples late. It holds no state.

    The filters look up to one hop ahead. Any more delay lets them learn from a sample before they filter it.
    """

    def __init__(self, adaptation: Adaptation, delay: int) -> None:
        hop = adaptation.stft.hop
        self.adaptation, self.delay, self.lookahead = adaptation, delay, min(delay, hop)
        self.size = adaptation.span + hop  # a block, and the length of the filters
        self.fade = pad(rise(hop // 2, adaptation.positions), (0, adaptation.block - hop // 2), value=1)

    def start(self, angles: Tensor) -> LiveState:
        learned, positions = self.adaptation.start(angles), self.adaptation.positions
        history = positions.new_zeros(*positions.shape[:2], self.size + self.delay - self.lookahead)
        return LiveState(0, history, self._kernel(learned).repeat(1, 2, 1, 1), learned)

    def run(
        self, chunk: Tensor, angles: Tensor, state: LiveState, log: list[tuple[Tensor, Tensor]] | None = None
    ) -> tuple[Tensor, LiveState]:
        """`chunk` (batch, mic, time) to (batch, time). Each block's estimate and presence are added to any `log`."""
        (received, history, kernels, learned), block = state, self.adaptation.block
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
                learned, estimate = self.adaptation.step(history[..., -self.adaptation.span :], angles, learned)
                kernels = torch.cat([kernels[:, 1:], self._kernel(learned)], 1)
                if log is not None:
                    log.append((estimate, learned.presence))
        return torch.cat(outputs, -1), LiveState(received, history, kernels, learned)

    def _kernel(self, learned: AdaptationState) -> Tensor:
        with full_precision(learned.filters):
            return kernel_spectrum(learned.applied, self.lookahead, self.size)[:, None]
