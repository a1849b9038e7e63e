"""The localizer network: for each frame, where there is speech.

It has two causal parts. One reads the spectrum alone, and marks the cells that hold a talker's direct sound. The other
is shared by all directions of a grid, and reads the steered response of those cells.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchiva.core.precision import full_precision
from torchiva.networks.bands import BINS, scaled_log, spread_over_bins
from torchiva.networks.history import CausalConv, History
from torchiva.networks.speech import SpeechMask, Verifier
from torchiva.networks.steered import BLOCK, RESPONSE_BANDS, SPECTRUM_FEATURES, Cells

LOOKAHEAD = 4 * BLOCK  # frames, of the output for clips
WIDTH = 0.08  # of the Gaussian bump that marks a talker, as a slowness: 4.6 degrees
PEAK_MARGIN = 0.003  # keeps `1 - response` above its rounding error
SHARPEST = 12.0
LEAST_MASS = 1e-3  # of speech in a band
# (slope, shift) that bring each feature to about -2 to 2
MISFIT, CONTRAST, MASS, COUNT, PEAK_HEIGHT = (0.7, 0.7), (4, -1), (0.4, 1), (1, -1.4), (0.5, 1.5)
LOG2_E = math.log2(math.e)  # exp2 is several times quicker than exp
PRIOR = -5.0  # the logit of a talker in one direction, before training


class Prediction(NamedTuple):
    """Logits.

    Attributes:
        live: (batch, frame, direction), of a talker, from the frames up to the end of each one's block.
        late: The same, LOOKAHEAD frames late, and so surer.
        speech: (batch, band, frame), of a cell that a talker's direct sound fills.
    """

    live: Tensor
    late: Tensor
    speech: Tensor


class LocalizerNetwork(nn.Module):
    """One set of weights for any array, grid and sample rate.

    Args:
        widths: Channels for each group of bands, for the whole spectrum, and for each direction.

    Attributes:
        verifier: Only decides who counts, so no loss on a waveform reaches it. It is frozen outside its own recipe.
    """

    def __init__(self, widths: tuple[int, ...] = (32, 96, 32)) -> None:
        super().__init__()
        self.widths = tuple(widths)
        local, full, each = widths
        self.mask = SpeechMask(SPECTRUM_FEATURES, local, full)
        self.scene = nn.Linear(full + 3 * RESPONSE_BANDS + 4, full)
        self.sharpness, self.context = nn.Linear(full, RESPONSE_BANDS), nn.Linear(BLOCK * full, each)
        self.peaks = nn.Linear(BLOCK * RESPONSE_BANDS, each, bias=False)
        self.contrasts = nn.Linear(RESPONSE_BANDS, each, bias=False)
        self.temporal = nn.ModuleList(CausalConv(each, each, dilation) for dilation in (1, 2, 4))
        self.rivals = nn.ModuleList(nn.Linear(each, each) for _ in self.temporal)
        self.head = nn.Linear(each, 2 * BLOCK)
        self.verifier = Verifier(local, full).requires_grad_(False)

    def forward(self, cells: Cells, rank: int, history: History) -> Prediction:
        """`rank` is that of the grid."""
        speech, summary = self.mask(cells.spectrum, history)
        with full_precision(speech):
            speech = speech.to(cells.real.dtype)
            response, mass = cells.response(spread_over_bins(speech.sigmoid(), BINS))
        hidden = self._embed(response, mass, summary, cells.steering.mics, rank)
        for layer, rivals in zip(self.temporal, self.rivals, strict=True):
            active = hidden.relu()
            hidden = layer(active, history).add_(hidden).add_(rivals(active.amax(2, keepdim=True)))
        logits = self.head(hidden.relu_()).to(speech.dtype) + PRIOR
        live, late = (part.mT.flatten(1, 2) for part in logits.chunk(2, -1))
        return Prediction(live, late, speech)

    def _embed(self, response: Tensor, mass: Tensor, summary: Tensor, count: Tensor, rank: int) -> Tensor:
        """(batch, block, direction, channel), from two views of each band's `response` r.

        One is a peak at the best direction, `((1 - max r) / (1 - r))^k` as in NormMUSIC, whose sharpness k is learned.
        The other is `r - mean r`, in which a second source still shows.
        """
        dtype, (_, _, frames, directions) = summary.dtype, response.shape
        best, mean = response.amax(-1), response.mean(-1)
        least_misfit = (1 + PEAK_MARGIN - best).log()
        heights = scaled_log(1 + PEAK_MARGIN - best, *MISFIT), CONTRAST[0] * (best - mean) + CONTRAST[1]
        bands = torch.cat([*heights, scaled_log(mass + LEAST_MASS, *MASS)], 1).mT
        array = torch.stack(
            [scaled_log(count, *COUNT), *(torch.full_like(count, rank == each) for each in (1, 2, 3))], 1
        )
        scene = self.scene(torch.cat([summary, bands.to(dtype), array[:, None].expand(-1, frames, -1).to(dtype)], -1))
        scene = scene.relu()
        sharpness = SHARPEST * (self.sharpness(scene).mT.to(best.dtype) - 1).sigmoid()
        offset = sharpness * least_misfit + scaled_log(mass + LEAST_MASS**2, *PEAK_HEIGHT)
        peaks = (
            (1 + PEAK_MARGIN - response).log_().mul_(-LOG2_E * sharpness[..., None]).add_(LOG2_E * offset[..., None])
        )
        peaks = peaks.exp2_().to(dtype).unflatten(2, (-1, BLOCK)).transpose(2, 3).flatten(3).flatten(1, 2)
        contrasts = sum((response[:, :, frame::BLOCK] for frame in range(1, BLOCK)), response[:, :, ::BLOCK])
        contrasts = contrasts.sub_(mean.unflatten(2, (-1, BLOCK)).sum(3, keepdim=True)).to(dtype).flatten(2)
        hidden = self.peaks(peaks.mT).add_(self.contrasts(contrasts.mT)).unflatten(1, (-1, directions))
        return hidden.add_(self.context(scene.unflatten(1, (-1, BLOCK)).flatten(2))[:, :, None])

    def settings(self) -> dict[str, Any]:
        return {"widths": self.widths}


def bump(points: Tensor, slowness: Tensor) -> Tensor:
    """What the network should give (..., direction) at a grid's `points`, for a talker at `slowness` (..., 3)."""
    return ((points - slowness[..., None, :]).square().sum(-1) / (-2 * WIDTH**2)).exp()
