"""AuxIVE's step for a pilot that has a phase: an estimate of the target's spectrogram."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import avg_pool1d

from torchiva.primitives import apply_filters, correlation, covariance, from_planes, load_diagonal, solve, to_planes

LOADING = 1e-6
NEIGHBOURS = 9  # bins over which the source model's r is taken
FLOOR = 0.1  # of the pilot's mean power in each bin


def guided_step(planes: Tensor, pilot: Tensor, confidence: Tensor, valid: Tensor) -> tuple[Tensor, Tensor]:
    """Solve `V w = a` (Janský et al., 15 and 16), with the pilot `p` in the place of the last output.

    `V = E[c x x^H / r]` and `a = E[c x p* / r]`, where `r` is the pilot's local magnitude, as in the Laplace model,
    and `c` the confidence. The output is then scaled to fit the pilot. This is a weighted least-squares fit of the
    microphones to the pilot, so it is a relative of the multichannel Wiener filter and of mask-based MVDR.

    Args:
        planes: (batch, freq, 2 * mic, frame), of about unit mean power.
        pilot: Complex (batch, freq, frame).
        confidence: Positive (batch, freq, frame).
        valid: (batch, 1, frame), 1 inside each item's length.

    Returns:
        The filters (batch, freq, 1, mic) and their output (batch, freq, frame).
    """
    guide = to_planes(pilot[:, None])
    local = avg_pool1d(guide.square().sum(2).mT, NEIGHBOURS, 1, NEIGHBOURS // 2).mT
    frames = valid.sum(-1, keepdim=True)
    weights = confidence * (local / (local.sum(-1, keepdim=True) / frames + 1e-12) + FLOOR).rsqrt() / frames
    weighted = load_diagonal(covariance(planes, weights[:, None])[0], LOADING, 1e-12)
    filters = solve(weighted, correlation(planes, guide * weights[:, :, None])).mH
    output = from_planes(apply_filters(filters, planes))[:, 0]
    fit = (pilot * output.conj()).sum(-1) / (torch.view_as_real(output).square().sum((-1, -2)) + 1e-12)
    return filters * fit[..., None, None], output * fit[..., None]
