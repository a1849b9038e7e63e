"""Guided source separation (Boeddeker et al., 2018), with the true time marks: WPE, a cACGMM, and MVDR."""

import torch
from torch.nn.functional import normalize

from recipes.extraction.baselines import covariance, souden
from recipes.meetings.scenes import Meeting
from torchiva import STFT, dereverberate
from torchiva.primitives import load_diagonal

TRANSFORM, ITERATIONS = STFT(1024, 256), 10


def guided_turns(meeting: Meeting) -> list[torch.Tensor]:
    """Each turn's speech. The whole meeting is one cACGMM, since nobody changes seat, with a class for noise."""
    x = TRANSFORM(dereverberate(meeting.mixture))
    allowed = torch.zeros(len(meeting.voices) + 1, 1, x.shape[-1])
    allowed[-1] = 1
    for talker, start, stop in meeting.turns:
        allowed[talker, :, start // TRANSFORM.hop : stop // TRANSFORM.hop + 8] = 1
    masks, turns = _masks(normalize(x, dim=0).cdouble(), allowed), []
    for talker, start, stop in meeting.turns:
        frames = slice(max(0, start // TRANSFORM.hop - 4), stop // TRANSFORM.hop + 12)
        output = souden(x[..., frames].cdouble(), masks[talker, :, frames].clamp(1e-4, 1 - 1e-4))
        turns.append(TRANSFORM.synthesize(output)[0].float())
    return turns


def _masks(cells: torch.Tensor, allowed: torch.Tensor) -> torch.Tensor:
    masks = (allowed / allowed.sum(0)).expand(-1, cells.shape[1], -1).double()
    misfits = torch.ones_like(masks)
    for _ in range(ITERATIONS):
        scores = []
        for index, mask in enumerate(masks):
            shape = load_diagonal(covariance(cells, mask / misfits[index]), 1e-7, 1e-12)
            shape = shape / shape.diagonal(dim1=1, dim2=2).real.mean(1)[:, None, None]
            by_bin = cells.transpose(0, 1)
            misfits[index] = torch.linalg.vecdot(by_bin, shape.inverse() @ by_bin, dim=1).real.clamp_min(1e-10)
            prior = (mask.sum(1, keepdim=True) / allowed[index].sum()).log()
            scores.append(prior - torch.linalg.slogdet(shape).logabsdet[:, None] - len(cells) * misfits[index].log())
        masks = torch.stack(scores).where(allowed > 0, -torch.inf).softmax(0)
    return masks
