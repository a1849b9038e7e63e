"""The training objective, taken on waveforms through the separator's solve."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from torchiva.refinement import Pass

CEILING = 1e-3  # errors 30 dB below the target stop mattering
EARLIER_PASSES, PILOT, TREBLE, PRESENCE = 0.25, 0.25, 0.25, 2.0  # weights, beside 1 for the last pass's output


def extraction_loss(passes: list[Pass], target: Tensor) -> Tensor:
    """Mean negative SNR in dB of the outputs and pilots, plus the cross-entropy of presence.

    `target` is (batch, time). Where it is silent only presence is scored, so the filters learn to take the nearest
    talker, which makes them tolerant of a wrong direction.
    """
    present = target.any(-1).to(target.dtype)
    loss = torch.zeros_like(present)
    for result in passes:
        signal = _error_db(result.speech, target) + PILOT * _error_db(result.pilot, target)
        signal = signal + TREBLE * _error_db(result.speech.diff(), target.diff())
        presence = binary_cross_entropy_with_logits(result.presence, present, reduction="none")
        loss = loss + (signal * present + PRESENCE * presence) * (1 if result is passes[-1] else EARLIER_PASSES)
    return loss.mean()


def _error_db(estimate: Tensor, target: Tensor) -> Tensor:
    return 10 * ((estimate - target).square().sum(-1) / (target.square().sum(-1) + 1e-6) + CEILING).log10()
