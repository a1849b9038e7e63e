"""The guided step for a stream: a least-squares fit to the pilot that forgets, with several taps in each bin."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from torchiva.primitives import solve

LOADING = 3e-5
EARLY_LOADING = 0.5  # divided by the square of the frames seen
TAP_PENALTY = 6.0  # each older tap is held back this much more while frames are few


class RunningFit(NamedTuple):
    """`V` (batch, freq, n, n) and `a` (batch, freq, n, 1) of `V w = a`, where n is taps times microphones.

    Both are divided by `energy` (batch,), so no input level overflows. `frames` (batch,) counts what they hold.
    """

    covariance: Tensor
    correlation: Tensor
    energy: Tensor
    frames: Tensor

    @classmethod
    def empty(cls, filters: Tensor) -> RunningFit:
        """For `filters` (batch, freq, tap, mic)."""
        column, zeros = torch.zeros_like(filters.flatten(2)[..., None]), filters.real.new_zeros(len(filters))
        return cls(column * column.mT, column, zeros, zeros)

    def updated(self, frames: Tensor, pilot: Tensor, confidence: Tensor, weight: Tensor, decay: Tensor) -> RunningFit:
        """Take in a block.

        Args:
            frames: Complex (batch, freq, tap * mic, frame), the newest tap first.
            pilot: Complex (batch, freq, frame).
            confidence: Positive (batch, freq, frame).
            weight: (batch,), how much this block counts.
            decay: (batch,), the share of the past that still counts.
        """
        past = self.energy * decay
        energy = past + torch.view_as_real(frames.detach()).square().mean((1, 2, 3, 4)) * weight.detach()
        scale = (energy + 1e-30).reciprocal()
        weighted = frames * (confidence * (weight * scale)[:, None, None])[:, :, None]
        keep = (past * scale).to(frames.dtype)[:, None, None, None]
        return RunningFit(
            (weighted @ frames.mH).addcmul_(self.covariance, keep),
            (weighted * pilot.conj()[:, :, None]).sum(-1, keepdim=True).addcmul(self.correlation, keep),
            energy,
            self.frames * decay + weight * pilot.shape[-1],
        )

    def filters(self, prior: Tensor) -> Tensor:
        """The solution (batch, freq, tap, mic), drawn towards the real `prior` while frames are few."""
        taps, mics = prior.shape[2:]
        penalty = TAP_PENALTY ** torch.arange(taps, dtype=self.frames.dtype, device=prior.device)
        relative = LOADING + EARLY_LOADING * penalty / (self.frames[:, None] + 0.1).square()
        power = self.covariance.detach().diagonal(dim1=-2, dim2=-1).real[..., None, :mics]
        loading = power * relative[:, None, :, None] + 1e-12
        loaded = self.covariance.clone()
        loaded.diagonal(dim1=-2, dim2=-1).add_(loading.flatten(2))
        return solve(loaded, self.correlation + (loading * prior).flatten(2)[..., None]).conj().view(loading.shape)
