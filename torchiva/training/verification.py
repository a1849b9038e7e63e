"""The verifier's loss, on the sources that the localizer finds in a training scene, right or wrong."""

from __future__ import annotations

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, pad

from torchiva.core.precision import full_precision
from torchiva.core.stft import mask_stft
from torchiva.geometry.grid import DirectionGrid
from torchiva.localization.detections import detect
from torchiva.localization.talkers import find_sources
from torchiva.localization.verification import mean_slowness
from torchiva.networks.bands import band_mean, fit_bins
from torchiva.networks.candidates import candidate_features
from torchiva.networks.localizer import LOOKAHEAD
from torchiva.networks.speech import Verifier
from torchiva.networks.steered import BLOCK
from torchiva.primitives import to_planes
from torchiva.training.bank import SAMPLE_RATE
from torchiva.training.scenes import Example

STFT = mask_stft(SAMPLE_RATE)
MATCHED = 0.24  # the slowness within which a source is a talker, if no other is nearer
AT_ONCE, DOUBTFUL = 3, 0.65  # sources of a scene that are learned from: those whose strength is nearest this
PRESENCE, SPEAKING, SPEECH = 0.5, 1.0, 4.0  # weights


def supervise_verifier(verifier: Verifier, item: Example, late: Tensor, grid: DirectionGrid) -> tuple[Tensor, Tensor]:
    """The loss for a batch of one, and which verdicts (source,) were right. `late` is the localizer's output."""
    with torch.no_grad(), full_precision(item.mixture):
        sources = find_sources(detect(pad(late[:, LOOKAHEAD:].sigmoid(), (0, 0, 0, LOOKAHEAD)), grid), grid)
        if not sources:  # every process must give every weight a gradient
            return sum((0 * each.sum() for each in verifier.parameters()), late.new_zeros(())), late.new_zeros(0)
        frames = late.shape[1]
        slowness = torch.stack([mean_slowness(source, slice(None), grid) for source in sources])
        activity = torch.stack([source.activity for source in sources]).repeat_interleave(BLOCK, 1)
        x, speech = (STFT(signal)[..., :frames] for signal in (item.mixture, item.speech))
        levelled = x / x.abs().square().mean((2, 3), keepdim=True).sqrt()
        usable = torch.ones_like(item.positions[..., 0], dtype=torch.bool)
        features = candidate_features(
            to_planes(levelled), item.positions, usable, slowness, activity, SAMPLE_RATE / STFT.n_fft
        )
        chosen = torch.tensor([abs(source.presence - DOUBTFUL) for source in sources]).argsort()[:AT_ONCE]
        owners = _owners(item, slowness, activity, grid)[chosen]
        voices, speaking = owners.to(x.dtype) @ speech[0].flatten(1), owners @ item.speaking[0, :, :frames]
        voices = voices.view(-1, *x.shape[2:])
        direct, rest = (band_mean(fit_bins(part.abs().square())) for part in (voices, x[:, 0] - voices))
    verdict, is_person = verifier(features[chosen], activity[chosen]), owners.sum(1)
    loss = (
        PRESENCE * binary_cross_entropy_with_logits(verdict.presence, is_person)
        + SPEAKING * binary_cross_entropy_with_logits(verdict.speaking, speaking)
        + SPEECH * binary_cross_entropy_with_logits(verdict.speech, direct / (direct + rest + 1e-9))
    )
    return loss * len(chosen), ((verdict.presence > 0) == is_person).to(loss.dtype)


def _owners(item: Example, slowness: Tensor, activity: Tensor, grid: DirectionGrid) -> Tensor:
    """(source, talker): 1 where a source is that talker. Each talker has one source at most."""
    frames = activity.shape[1]
    together = activity[:, None] ** 3 * item.speaking[0, :, :frames]
    truth = (together[..., None] * grid.slowness(item.directions[0, :, :frames])).sum(2)
    overlap = together.sum(2)
    gaps = (truth / (overlap[..., None] + 1e-9) - slowness[:, None]).norm(dim=-1)
    scores = overlap * (1 - gaps / MATCHED).relu()
    owners = torch.zeros_like(scores)
    owners[linear_sum_assignment(scores.cpu(), maximize=True)] = 1
    return owners * (scores > 0)
