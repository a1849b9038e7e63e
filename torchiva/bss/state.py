"""What the online loop carries from one call to the next."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor


class OnlineState(NamedTuple):
    """All that a stream remembers. It is never changed in place, so it can be kept and used again.

    Attributes:
        filters: (batch, freq, source, mic), as the rule left them.
        restored: The same with their scale restored. These filter the next frames.
        reference: (batch,), the microphone whose scale that is.
        memory: The rule's running averages.
        peak: (batch,), the power of the loudest block so far.
        heard: (batch,), how many blocks were not silent.
        gram: (batch, mic, mic), the channels' inner products so far, which show dead and copied ones.
        waiting: Planes, and pilot if any, of the frames that do not fill a block yet.
    """

    filters: Tensor
    restored: Tensor
    reference: Tensor
    memory: dict[str, Tensor]
    peak: Tensor
    heard: Tensor
    gram: Tensor
    waiting: tuple[Tensor, ...]

    @classmethod
    def fresh(cls, frames: tuple[Tensor, ...], sources: int, reference: int) -> OnlineState:
        """For a stream of such planes and pilot. Until the first update, output 0 is the reference microphone."""
        batch, bins, mics = frames[0].shape[0], frames[0].shape[1], frames[0].shape[2] // 2
        zeros = frames[0].new_zeros(batch)
        passing = zeros.new_zeros(batch, bins, sources, mics, dtype=torch.promote_types(zeros.dtype, torch.complex64))
        passing[..., 0, reference].fill_(1)
        gram, waiting = passing.new_zeros(batch, mics, mics), tuple(part[..., :0].detach().clone() for part in frames)
        return cls(passing, passing, zeros.long() + reference, {}, zeros, zeros.long(), gram, waiting)

    def detach(self) -> OnlineState:
        """The same state, cut from the autograd graph, for truncated backpropagation."""
        return self._replace(
            filters=self.filters.detach(),
            restored=self.restored.detach(),
            memory={name: average.detach() for name, average in self.memory.items()},
            peak=self.peak.detach(),
            waiting=tuple(part.detach() for part in self.waiting),
        )

    def check(self, frames: tuple[Tensor, ...], sources: int, block: int) -> None:
        """Refuse to go on with planes and pilot, or with a rule, that this state's stream did not have."""
        expected, found = _describe(frames, sources), _describe(self.waiting, self.filters.shape[2])
        if expected != found or self.waiting[0].shape[-1] >= block:
            raise ValueError(f"the state is from another stream: expected {expected}, got {found}")


def _describe(frames: tuple[Tensor, ...], sources: int) -> str:
    (batch, bins, rows, _), pilot = frames[0].shape, tuple(frames[1].shape[1:3]) if len(frames) > 1 else None
    return f"(batch, freq, source, mic) {batch, bins, sources, rows // 2} in {frames[0].dtype} with pilot {pilot}"
