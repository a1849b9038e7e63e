"""A stream's step with its state in two vectors, for CUDA graphs and for export."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from torchiva.core.branches import when
from torchiva.core.constants import constant
from torchiva.core.stft import mask_stft
from torchiva.networks.steered import BLOCK
from torchiva.streaming.step import StepState
from torchiva.streaming.stream import Stream

CHUNKS_IN_BLOCK = 6  # by default, which makes 16 ms
RECENT = 2  # the state's phase and history, which come first


class StepOutputs(NamedTuple):
    """Each has the batch first.

    Attributes:
        speech: (batch, chunk), the stream's latency late.
        presence: (batch,), the probability that the target spoke in the last half second.
        angles: (batch, 2), the azimuth and elevation aimed at in the last block. They are zero before the first.
        usable: (batch, mic), false for the channels that are left out now.
    """

    speech: Tensor
    presence: Tensor
    angles: Tensor
    usable: Tensor
    next_recent: Tensor
    next_learned: Tensor


class FlatStep:
    """The step of `stream` as a pure function of tensors with fixed shapes. It holds no state.

    The state is two vectors: a small one that changes in every call, and a large one that changes once a block. Zeros
    in both start a stream, whatever the others in the batch are doing.

    Args:
        chunk: Samples in each call. It must divide the block of 96 ms, and is a sixth of that by default.

    Attributes:
        state_sizes: The lengths of `recent` and `learned`.

    >>> from torchiva import Extractor, MicArray
    >>> step = FlatStep(Extractor(MicArray.linear(4, 0.08)).stream(0))
    >>> state = [torch.zeros(1, size) for size in step.state_sizes]
    >>> step(torch.randn(1, 4, 256), torch.tensor([[60.0, 0.0]]), *state).speech.shape
    torch.Size([1, 256])
    """

    def __init__(self, stream: Stream, chunk: int | None = None) -> None:
        block = BLOCK * mask_stft(stream.sample_rate).hop
        self.chunk, self.array = block // CHUNKS_IN_BLOCK if chunk is None else chunk, stream.array
        if self.chunk < 1 or block % self.chunk:
            fitting = [size for size in range(32, block + 1) if block % size == 0]
            raise ValueError(f"expected a chunk that divides the block, such as {fitting} samples, but got {chunk}")
        self.step = stream.step_for(stream.network.head.weight.detach().float(), self.chunk)
        self.starts, self.layout = tree_flatten(self.step.start(1))
        self.first_parts = [part if part.any() else None for part in _parts(self.starts)]
        sizes = [part.shape[1] for part in _parts(self.starts)]
        self.sizes = sizes[:RECENT], [*sizes[RECENT:], 1]  # the last entry is 1 after the first block
        self.state_sizes = sum(self.sizes[0]), sum(self.sizes[1])

    def __call__(self, samples: Tensor, direction: Tensor, recent: Tensor, learned: Tensor) -> StepOutputs:
        """It checks no values, so on a GPU it never waits for one.

        Args:
            samples: (batch, channel, chunk), all that the array records. With NaN in it, a chunk counts as silence.
            direction: (batch, 2), azimuth and elevation in degrees. An elevation of NaN is searched for.
        """
        shapes = [tuple(tensor.shape[1:]) for tensor in (samples, direction, recent, learned)]
        expected = [(self.array.channel_count, self.chunk), (2,), *((size,) for size in self.state_sizes)]
        if shapes != expected:
            raise ValueError(f"expected a batch of each of the shapes {expected}, but got {shapes}")
        piece = samples.index_select(1, constant(samples, tuple(self.array.channels), torch.long))
        piece = piece.where(piece.sum((1, 2), keepdim=True).abs() < torch.inf, 0)
        speech, state = self.step.filtered(piece, self._unpacked(recent, learned))

        def renewed(direction: Tensor, state: StepState) -> tuple[Tensor, ...]:
            return self.step.renewed(self._stated(direction), state, self._packed)

        is_due, inside = state.phase == self.step.block, (state.phase, *_readings(state), learned)
        phase, presence, angles, usable, learned = when(is_due, renewed, (direction, state), inside)
        return StepOutputs(speech, presence, angles, usable, torch.cat(_parts([phase, state.history]), 1), learned)

    def _stated(self, direction: Tensor) -> Tensor:
        """As the step takes it."""
        azimuth, elevation = direction.unbind(1)
        is_unknown = elevation.isnan()
        searching = (is_unknown & (self.array.grid.rank > 1)).to(azimuth.dtype)
        return torch.stack([self.array.in_front(azimuth), elevation.where(~is_unknown, 0), searching], 1)

    def _packed(self, state: StepState) -> tuple[Tensor, ...]:
        parts = _parts([*tree_leaves(state)[RECENT:], torch.ones_like(state.phase)])
        return state.phase, *_readings(state), torch.cat(parts, 1)

    def _unpacked(self, recent: Tensor, learned: Tensor) -> StepState:
        pieces = recent.split(self.sizes[0], 1) + learned.split(self.sizes[1], 1)
        is_new, pairs = 1 - pieces[-1], zip(pieces[:-1], self.first_parts, strict=True)
        parts = (piece if first is None else piece.addcmul(is_new, first) for piece, first in pairs)
        return tree_unflatten([_joined(parts, start) for start in self.starts], self.layout)


def _readings(state: StepState) -> tuple[Tensor, ...]:
    return state.presence, state.learned.target.angles, state.learned.monitor.choice.usable


def _parts(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Each as floats (batch, entries). A complex one gives its real and its imaginary part, with frequency last."""
    parts = []
    for tensor in tensors:
        moved = tensor.movedim(_longest_axis(tensor), -1) if tensor.is_complex() else tensor
        parts += [moved.real, moved.imag] if tensor.is_complex() else [moved]
    return [part.reshape(len(part), -1).float() for part in parts]


def _joined(parts: Iterator[Tensor], like: Tensor) -> Tensor:
    """Undo `_parts` for the next tensor."""
    if not like.is_complex():
        return next(parts).reshape(-1, *like.shape[1:]).to(like.dtype)
    axis = _longest_axis(like)
    shape = -1, *like.movedim(axis, -1).shape[1:]
    return torch.complex(next(parts).reshape(shape), next(parts).reshape(shape)).movedim(-1, axis)


def _longest_axis(tensor: Tensor) -> int:
    return max(range(1, tensor.ndim), key=tensor.size)
