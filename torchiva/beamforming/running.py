"""The Wiener fit for a stream: it forgets, has several taps in each bin, and leans on priors while it knows little.

The equations `V w = a` are those of `wiener.py`. For n unknowns they are one real tensor (..., n, 2 + n, freq): the
real and the imaginary part of `a`, and then `V`, packed as in `primitives/packed.py`.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchiva.beamforming.wiener import NEIGHBOURS, TINY
from torchiva.core.constants import constant
from torchiva.primitives import identity
from torchiva.primitives.packed import solve_packed

LOADING = 3e-5  # of each microphone's power
EARLY_LOADING = 0.5  # more, divided by the square of the frames seen
TAP_PENALTY = 6.0  # each older tap is held back this much more while frames are few
FEWEST_FRAMES = 0.1  # keeps that loading finite at the start


class Priors(NamedTuple):
    """What the fit knows before it hears anything.

    Attributes:
        start: (batch, mic, 1), half the reference microphone. The newest tap starts there, and the others at zero.
        talkers: (batch, 2, mic, 2 + mic, freq), the equations of two made-up talkers of unit power.
        columns: (batch, 2 + mic, 1), the microphone whose level scales each column of those.
    """

    start: Tensor
    talkers: Tensor
    columns: Tensor

    @classmethod
    def of(cls, coherences: Tensor, reference: Tensor) -> Priors:
        """For complex `coherences` (batch, 2, mic, mic, freq), which are to pass as `reference` (batch,) hears them."""
        mics = torch.arange(coherences.shape[2], device=reference.device).expand(len(reference), -1)
        is_reference = (mics == reference[:, None]).to(coherences.real.dtype)[..., None]
        passed = (coherences * is_reference[:, None, None]).sum(3, keepdim=True)
        talkers = torch.cat([passed.real, passed.imag, coherences.real + coherences.imag], 3)
        return cls(is_reference / 2, talkers, torch.cat([reference[:, None].expand(-1, 2), mics], 1)[..., None])


class RunningFit(NamedTuple):
    """`equations` in taps times microphones unknowns, the newest tap first, over `frames` (batch,) frames.

    They are divided by `energy` (batch,), so no input level overflows.
    """

    equations: Tensor
    energy: Tensor
    frames: Tensor

    @classmethod
    def empty(cls, filters: Tensor) -> RunningFit:
        """For `filters` (batch, tap * mic, freq)."""
        (batch, unknowns, bins), zeros = filters.shape, filters.real.new_zeros(len(filters))
        return cls(zeros.new_zeros(batch, unknowns, 2 + unknowns, bins), zeros, zeros)

    def updated(self, x: Tensor, estimate: Tensor, confidence: Tensor, weight: Tensor, decay: Tensor) -> RunningFit:
        """Take in a block.

        Args:
            x: Complex (batch, tap * mic, frame, freq).
            estimate: Complex (batch, frame, freq).
            confidence: Positive (batch, frame, freq).
            weight: (batch,), how much this block counts.
            decay: (batch,), the share of the past that still counts.
        """
        real, imag, past = x.real.contiguous(), x.imag.contiguous(), self.energy * decay
        power = real.detach().square().addcmul_(imag.detach(), imag.detach()).mean((1, 2, 3))
        energy = past.addcmul(power, weight.detach())
        scale = (energy + 1e-30).reciprocal()
        weights = (confidence * (weight * scale)[:, None, None])[:, None]

        # A frame adds the real part of `x z^H`, where `z` is `s`, `i s` and `(1 + i) x`, for the estimate `s`.
        wanted_real, wanted_imag = estimate.real[:, None], estimate.imag[:, None]
        z_real = torch.cat([wanted_real, -wanted_imag, real - imag], 1) * weights
        z_imag = torch.cat([wanted_imag, wanted_real, real + imag], 1) * weights
        equations = self.equations * (past * scale)[:, None, None, None]
        for rows, columns in ((real, z_real), (imag, z_imag)):
            for row, column in zip(rows[:, :, None].unbind(3), columns[:, None].unbind(3), strict=True):
                equations.addcmul_(row, column)
        return RunningFit(equations, energy, (self.frames * decay).add(weight, alpha=estimate.shape[1]))

    def without(self, dropped: Tensor) -> RunningFit:
        """Forget all about the unknowns that are `dropped` (batch, n), whose filters are then zero."""
        kept = (~dropped).to(self.equations.dtype)
        cells = kept[..., None] * pad(kept, (2, 0), value=1)[:, None]
        return self._replace(equations=self.equations * cells[..., None])

    def filters(self, priors: Priors, prior_frames: Tensor) -> Tensor:
        """The solution `w^H`, complex (batch, tap * mic, freq).

        A bin may have heard little of the target, or nothing. So three priors join its frames: the statistics of the
        bins around it, and at their level a plane wave from the target and reverberation, which are to pass unchanged.

        Args:
            prior_frames: (batch, 3, freq), how many frames each prior is worth.
        """
        (batch, unknowns, _, bins), mics = self.equations.shape, priors.start.shape[1]
        taps, own, frames = unknowns // mics, self.equations[:, :mics, : 2 + mics], self.frames[:, None, None]
        penalties = constant(frames, tuple(EARLY_LOADING * TAP_PENALTY**tap for tap in range(taps)))
        relative = penalties[:, None] / (frames + FEWEST_FRAMES).square() + LOADING
        loading = _powers(own.detach())[:, None] * relative[..., None] + TINY  # (batch, tap, mic, freq)
        prior = _prior(own, priors, prior_frames / (frames + 1))

        # The prior's covariance holds for each tap alone, and only the newest tap is to pass anything.
        blocks = prior[:, None, :, 2:].addcmul(identity(priors.start)[..., None], loading[:, :, None])
        same_tap = identity(relative)[:, None, :, None, None]
        covariance = self.equations[:, :, 2:].view(batch, taps, mics, taps, mics, bins)
        covariance = covariance.addcmul(same_tap, blocks[:, :, :, None]).view(batch, unknowns, unknowns, bins)
        passed = prior[:, :, :2] + pad((loading[:, 0] * priors.start)[:, :, None], (0, 0, 0, 1))
        correlation = self.equations[:, :, :2] + pad(passed, (0, 0, 0, 0, 0, unknowns - mics))
        real, imag = solve_packed(covariance, correlation).unbind(2)
        return torch.complex(real, -imag)


def _prior(own: Tensor, priors: Priors, weights: Tensor) -> Tensor:
    """The equations of the three priors under their `weights` (batch, 3, freq), from one tap's `own` equations."""
    around = pad(own, (NEIGHBOURS // 2,) * 2).unfold(-1, own.shape[-1], 1).mean(-2)
    of_neighbours, of_wave, of_room = weights[:, :, None, None].unbind(1)
    wave, room = priors.talkers.unbind(1)
    levels = _powers(around.detach()).sqrt()
    scales = levels[:, :, None] * levels.take_along_dim(priors.columns, 1)[:, None]
    return (around * of_neighbours).addcmul((wave * of_wave).addcmul(room, of_room), scales)


def _powers(equations: Tensor) -> Tensor:
    """The diagonal (batch, n, freq) of V."""
    return equations.diagonal(2, 1, 2).mT
