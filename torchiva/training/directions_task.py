"""Training the localizer network: on where and when people speak, and then through the extractor."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, pad

from torchiva.core.precision import full_precision
from torchiva.core.stft import mask_stft
from torchiva.geometry.grid import DirectionGrid
from torchiva.networks.bands import band_mean, fit_bins
from torchiva.networks.history import History
from torchiva.networks.localizer import LOOKAHEAD, LocalizerNetwork, Prediction, bump
from torchiva.networks.steered import BLOCK, Cells, Steering
from torchiva.primitives import to_planes
from torchiva.training.bank import SAMPLE_RATE
from torchiva.training.module import Training
from torchiva.training.scenes import Example
from torchiva.training.verification import supervise_verifier

LIVE, SPEECH = 0.4, 2.0  # weights, beside 1 for the output for clips
STFT = mask_stft(SAMPLE_RATE)


class DirectionsTraining(Training):
    network: LocalizerNetwork

    def __init__(self, network: LocalizerNetwork, learning_rate: float, total_steps: int) -> None:
        super().__init__(network.requires_grad_(True), learning_rate, total_steps)

    def forward(self, batch: Example) -> tuple[Tensor, dict[str, Tensor]]:
        """Items go one by one, as each array has a grid of its own.

        The verifier's loss gives only a gradient. Its value grows with the sources found, so it cannot rank weights.
        """
        rows = []
        for parts in zip(*batch, strict=True):
            item = Example(*(part[None] for part in parts))
            loss, overlap, prediction, grid = supervise(self.network, item)
            verifying, verdicts = supervise_verifier(self.network.verifier, item, prediction.late.detach(), grid)
            rows.append((loss[None], verifying[None], overlap, verdicts))
        losses, verifying, overlaps, verdicts = map(torch.cat, zip(*rows, strict=True))
        figures = {"cross_entropy": losses.detach(), "overlap": overlaps, "verdicts": verdicts}
        return (losses + verifying - verifying.detach()).mean(), figures


def supervise(network: LocalizerNetwork, item: Example) -> tuple[Tensor, Tensor, Prediction, DirectionGrid]:
    """The loss for a batch of one, how far the output overlaps the truth (if anybody speaks), the output, and its grid.

    The loss is the cross-entropy against a bump at each talker, per bump, plus that of the speech mask against the
    share of each cell that is direct sound.
    """
    grid, history = DirectionGrid.of(item.positions[0]), History()
    with full_precision(item.mixture):
        x = STFT(torch.cat([item.mixture, item.speech.sum(1, keepdim=True)], 1))
        frames = x.shape[-1] // BLOCK * BLOCK
        x, speech = x[:, :-1, :, :frames], x[:, -1, :, :frames]
        points, projection = grid.points.to(item.positions), grid.projection.to(item.positions)
        usable = torch.ones_like(item.positions[..., 0], dtype=torch.bool)
        cells = Cells(to_planes(x), Steering.of(item.positions, usable, points, SAMPLE_RATE / STFT.n_fft), history)
        bumps = bump(points, item.directions[:, :, :frames] @ projection)
        truth = (bumps * item.speaking[:, :, :frames, None]).amax(1)
        direct, rest = (band_mean(fit_bins((part * part.conj()).real)) for part in (speech, x[:, 0] - speech))
    prediction = network(cells, grid.rank, history)
    points_in_bump = bump(points, points[len(points) // 2]).sum()
    delayed = pad(truth, (0, 0, LOOKAHEAD, -LOOKAHEAD))
    late, live = (
        binary_cross_entropy_with_logits(*pair, reduction="sum") / frames / points_in_bump
        for pair in ((prediction.late, delayed), (prediction.live, truth))
    )
    share = direct / (direct + rest + 1e-9)
    loss = late + LIVE * live + SPEECH * binary_cross_entropy_with_logits(prediction.speech, share)
    said = prediction.late.detach().sigmoid()
    overlap = (said.minimum(delayed).sum() / said.maximum(delayed).sum())[None]
    return loss, overlap[delayed.any()[None]], prediction, grid
