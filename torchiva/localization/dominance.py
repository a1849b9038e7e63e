"""Which of the talkers leads in each frame. A pilot needs that, and not only whether the target speaks at all."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchiva.channels.repair import Repaired
from torchiva.core.precision import full_precision
from torchiva.core.stft import mask_stft
from torchiva.geometry.array import MicArray
from torchiva.geometry.steering import angle_between, angles_of
from torchiva.networks.bands import BINS, fit_bins, spread_over_bins
from torchiva.networks.history import History
from torchiva.networks.localizer import LocalizerNetwork
from torchiva.networks.steered import BLOCK, Cells, Steering
from torchiva.primitives import to_planes

REGION = 15.0  # degrees of azimuth on each side of the target
SHARPNESS = 15.0  # of the posterior, on responses scaled to a range of 1
FRAMES_AT_ONCE = 64 * BLOCK


def dominance(
    network: LocalizerNetwork, repaired: Repaired, array: MicArray, sample_rate: int, azimuth: Tensor
) -> Tensor:
    """The causal probability (batch, frame) that the loudest speech comes from within REGION of `azimuth` (batch,).

    The network's probability of a talker is the prior, and the response of the loud speech cells the likelihood.
    """
    x, grid, history = repaired.spectrogram, array.grid, History()
    points, parts = grid.points_like(azimuth), []
    region = angle_between(angles_of(grid.unit_vector(points))[0], azimuth[:, None, None]) <= REGION
    with full_precision(x):
        bin_hertz = sample_rate / mask_stft(sample_rate).n_fft
        steering = Steering.of(array.centred(azimuth), repaired.channels.usable, points, bin_hertz)
    for planes in pad(to_planes(x), (0, -x.shape[-1] % BLOCK)).split(FRAMES_AT_ONCE, -1):
        with full_precision(x):
            cells = Cells(planes, steering, history := History(tuple(history.kept)))
        prediction = network(cells, grid.rank, history)
        with full_precision(x):
            loudness = (fit_bins(planes).square().sum(2) + 1e-20).sqrt()
            loudness = loudness / loudness.amax(1, keepdim=True)
            response, mass = cells.response(spread_over_bins(prediction.speech.sigmoid(), BINS) * loudness)
            pooled = (response * mass[..., None].sqrt()).sum(1)
            likelihood = SHARPNESS * pooled / (pooled.amax(-1, keepdim=True) - pooled.amin(-1, keepdim=True) + 1e-6)
            posterior = (torch.nn.functional.logsigmoid(prediction.live) * 2 + likelihood).softmax(-1)
            parts.append((posterior * region).sum(-1) * (2 * prediction.live.sigmoid().amax(-1)).clamp_max(1))
    return torch.cat(parts, 1)
