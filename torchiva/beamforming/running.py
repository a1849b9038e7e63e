"""The guided step for a stream: a least-squares fit to the pilot that forgets, with several taps in each bin."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import avg_pool1d

from torchiva.primitives import solve

LOADING = 3e-5
EARLY_LOADING = 0.5  # divided by the square of the frames seen
TAP_PENALTY = 6.0  # each older tap is held back this much more while frames are few
NEIGHBOURS = 9  # bins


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

    def filters(self, prior: Tensor, fields: Tensor, trust: Tensor) -> Tensor:
        """The solution (batch, freq, tap, mic).

        A bin may have heard little of the target, or nothing. So three guesses join its frames: the statistics of the
        bins around it, and a made-up talker at their level in each of two `fields`, who is to pass unchanged.

        Args:
            prior: Real (batch, 1, tap, mic), half the reference microphone. The filters start there.
            fields: Complex coherences (batch, 2, freq, mic, mic), of a plane wave from the target and of reverberation.
            trust: (batch, 3, freq, 1), how many frames each guess is worth.
        """
        taps, mics = prior.shape[2:]
        penalty = TAP_PENALTY ** torch.arange(taps, dtype=self.frames.dtype, device=prior.device)
        relative = LOADING + EARLY_LOADING * penalty / (self.frames[:, None] + 0.1).square()
        power = self.covariance.detach().diagonal(dim1=-2, dim2=-1).real[..., None, :mics]
        loading = power * relative[:, None, :, None] + 1e-12
        loaded = self.covariance.clone()
        loaded.diagonal(dim1=-2, dim2=-1).add_(loading.flatten(2))
        guess, wanted = self._guesses(2 * prior[:, :, :1], fields, trust / (self.frames[:, None, None, None] + 1))
        loaded.unflatten(2, (taps, mics)).unflatten(4, (taps, mics)).diagonal(0, 2, 4).add_(guess[..., None])
        columns = self.correlation + (loading * prior).flatten(2)[..., None]
        columns[:, :, :mics] += wanted
        return solve(loaded, columns).conj().view(loading.shape)

    def _guesses(self, reference: Tensor, fields: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Their `V` (batch, freq, mic, mic) and `a` (batch, freq, mic, 1), for one tap."""
        mics, weights = fields.shape[-1], weights[..., None]
        own = torch.view_as_real(torch.cat([self.covariance[..., :mics, :mics], self.correlation[..., :mics, :]], -1))
        pooled = avg_pool1d(own.flatten(2).mT, NEIGHBOURS, 1, NEIGHBOURS // 2).mT
        around = torch.view_as_complex(pooled.contiguous().view(own.shape))
        level = around.detach().diagonal(dim1=-2, dim2=-1).real.sqrt()
        talker = (fields * weights[:, 1:]).sum(1) * (level[..., None] * level[..., None, :])
        around = around * weights[:, 0]
        return around[..., :mics] + talker, around[..., mics:] + (talker * reference).sum(-1, keepdim=True)
