"""The Wiener fit for a stream: it forgets, has several taps in each bin, and leans on priors while it knows little."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import avg_pool1d, pad

from torchiva.beamforming.wiener import NEIGHBOURS, TINY, NormalEquations
from torchiva.primitives import to_planes

LOADING = 3e-5  # of each microphone's power
EARLY_LOADING = 0.5  # more, divided by the square of the frames seen
TAP_PENALTY = 6.0  # each older tap is held back this much more while frames are few
FEWEST_FRAMES = 0.1  # keeps that loading finite at the start


class RunningFit(NamedTuple):
    """`equations` in taps times microphones unknowns, the newest tap first, over `frames` (batch,) frames.

    They are divided by `energy` (batch,), so no input level overflows.
    """

    equations: NormalEquations
    energy: Tensor
    frames: Tensor

    @classmethod
    def empty(cls, filters: Tensor) -> RunningFit:
        """For `filters` (batch, freq, tap, mic)."""
        column, zeros = torch.zeros_like(filters.flatten(2)[..., None]), filters.real.new_zeros(len(filters))
        return cls(NormalEquations(column * column.mT, column), zeros, zeros)

    def updated(self, x: Tensor, estimate: Tensor, confidence: Tensor, weight: Tensor, decay: Tensor) -> RunningFit:
        """Take in a block.

        Args:
            x: Complex (batch, tap * mic, freq, frame).
            estimate: Complex (batch, freq, frame).
            confidence: Positive (batch, freq, frame).
            weight: (batch,), how much this block counts.
            decay: (batch,), the share of the past that still counts.
        """
        planes, past = to_planes(x), self.energy * decay
        energy = past + planes.detach().square().mean((1, 2, 3)) * weight.detach()
        scale = (energy + 1e-30).reciprocal()
        latest = NormalEquations.of(planes, estimate, confidence * (weight * scale)[:, None, None])
        keep = (past * scale).to(x.dtype)[:, None, None, None]
        sums = (new.addcmul(old, keep) for new, old in zip(latest, self.equations, strict=True))
        return RunningFit(NormalEquations(*sums), energy, self.frames * decay + weight * estimate.shape[-1])

    def without(self, dropped: Tensor) -> RunningFit:
        """Forget all about the unknowns that are `dropped` (batch, n), whose filters are then zero."""
        kept = ~dropped[:, None, :, None]
        covariance, correlation = self.equations
        return self._replace(equations=NormalEquations(covariance * (kept & kept.mT), correlation * kept))

    def filters(self, start: Tensor, coherences: Tensor, prior_frames: Tensor) -> Tensor:
        """The solution (batch, freq, tap, mic).

        A bin may have heard little of the target, or nothing. So three priors join its frames: the statistics of the
        bins around it, and a made-up talker at their level with each of two `coherences`, who is to pass unchanged.

        Args:
            start: Real (batch, 1, tap, mic), half the reference microphone. The filters start there.
            coherences: Complex (batch, 2, freq, mic, mic), of a plane wave from the target and of reverberation.
            prior_frames: (batch, 3, freq, 1), how many frames each prior is worth.
        """
        taps, mics = start.shape[2:]
        penalty = TAP_PENALTY ** torch.arange(taps, dtype=self.frames.dtype, device=start.device)
        relative = LOADING + EARLY_LOADING * penalty / (self.frames[:, None] + FEWEST_FRAMES).square()
        loading = self.equations.power().detach()[..., None, :mics] * relative[:, None, :, None] + TINY
        prior = self._prior(2 * start[:, :, :1], coherences, prior_frames / (self.frames[:, None, None, None] + 1))

        # The prior's covariance holds for each tap alone, and only the newest tap is to pass anything.
        covariance = self.equations.covariance.clone()
        blocks = covariance.unflatten(2, (taps, mics)).unflatten(4, (taps, mics))
        blocks.diagonal(dim1=2, dim2=4).add_(prior.covariance[..., None])
        correlation = self.equations.correlation + pad(prior.correlation, (0, 0, 0, (taps - 1) * mics))
        rows = NormalEquations(covariance, correlation).filters(loading.flatten(2), start.flatten(2))
        return rows.reshape(loading.shape)

    def _prior(self, reference: Tensor, coherences: Tensor, weights: Tensor) -> NormalEquations:
        """The three priors' weighted sum, for one tap. `reference` (batch, 1, 1, mic) is 1 at that microphone."""
        mics, weights = coherences.shape[-1], weights[..., None]
        own = torch.cat([self.equations.covariance[..., :mics, :mics], self.equations.correlation[..., :mics, :]], -1)
        around = _mean_of_neighbours(own)
        level = around.detach().diagonal(dim1=-2, dim2=-1).real.sqrt()
        talker = (coherences * weights[:, 1:]).sum(1) * (level[..., None] * level[..., None, :])
        around = around * weights[:, 0]
        passed = (talker * reference).sum(-1, keepdim=True)
        return NormalEquations(around[..., :mics] + talker, around[..., mics:] + passed)


def _mean_of_neighbours(values: Tensor) -> Tensor:
    """Smooth complex (batch, freq, ...) over frequency."""
    reals = torch.view_as_real(values)
    pooled = avg_pool1d(reals.flatten(2).mT, NEIGHBOURS, 1, NEIGHBOURS // 2).mT
    return torch.view_as_complex(pooled.contiguous().view(reals.shape))
