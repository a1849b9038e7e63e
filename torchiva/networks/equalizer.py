"""The equalizer: a small network that takes the early reflections out of an estimate of the direct sound.

A mask cannot, as they fall into the same frame as the sound itself. But they are the same all through a clip, so one
complex gain for each bin undoes them. The network works on impulse responses, cut into cells of 250 Hz by 2 ms.
Hidden tensors are (batch, band, lag, channel).
"""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from torchiva.core.constants import kept
from torchiva.core.precision import full_precision
from torchiva.networks.responses import BEAMS, BINS, LOGS, TRAITS, Responses
from torchiva.primitives.composites import residual_convolution

WINDOW = 256  # bins in a band; neighbouring bands share half
BEFORE, AFTER = 24, 40  # lags on each side of the direct sound
BASES = 2 * BEAMS + LOGS
MIXTURES, PLACE_FEATURES, DILATIONS = 24, 8, (1, 2, 4, 8)
MEMORY = 0.5  # how much of the last pass's hidden layer a pass takes over
LARGEST_GAIN = 3.0  # a natural logarithm
FLOOR, SLOPE, SHIFT, TRAIT_SLOPE = 1e-5, 0.4, 2.5, 0.3  # that bring logarithms into the working range


class LagBlock(nn.Module):
    """A residual convolution, plus what a band holds before and after the direct sound, and a lag in all bands."""

    def __init__(self, channels: int, dilation: int) -> None:
        super().__init__()
        self.local = nn.Conv2d(channels, channels, 3, dilation=(1, dilation))
        self.of_band, self.of_lag = nn.Linear(2 * channels, channels), nn.Linear(channels, channels, bias=False)

    def forward(self, hidden: Tensor) -> Tensor:
        active = hidden.relu()
        sides = torch.cat([side.mean(2, keepdim=True) for side in active.split([BEFORE, AFTER], 2)], -1)
        offset = self.of_band(sides) + self.local.bias
        update = residual_convolution(hidden, self.local.weight, offset, self.local.dilation[1])
        return update.add_(self.of_lag(active.mean(1, keepdim=True)))


class Equalizer(nn.Module):
    """Estimates `log (1 / g)` in each cell as a weighted sum of the `Responses` there and at the opposite lag.

    The weights are real, and come from the powers of learned mixtures of those values, so no common phase matters.
    """

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.mixtures = nn.Linear(BASES, MIXTURES, bias=False)
        self.cells, self.traits = nn.Linear(MIXTURES, channels), nn.Linear(TRAITS, channels, bias=False)
        self.place = nn.Linear(PLACE_FEATURES, channels, bias=False)
        self.blocks = nn.Sequential(*(LagBlock(channels, dilation) for dilation in DILATIONS))
        self.head = nn.Linear(channels, BASES + 1)
        with torch.no_grad():
            self.mixtures.weight.add_(torch.eye(MIXTURES, BASES))
        for parameter in self.head.parameters():
            nn.init.zeros_(parameter)

    def forward(self, responses: Responses, bins: int, memory: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The complex gains (batch, `bins`, 1), which are 1 above 4 kHz, and the memory for the next pass."""
        like, dtype = responses.logs, self.head.weight.dtype
        with full_precision(like):
            beams, logs = to_cells(responses.beams), to_cells(responses.logs)
            bases = torch.cat([around(beams), around(logs), mirrored(beams)], 1)
            bases = torch.view_as_real(bases).movedim(1, -1).contiguous()
            powers = (bases @ self.mixtures.weight.T.to(like.dtype)).square().sum(3)
            traits = _bands(responses.traits).mean(-1).mT[:, :, None]
        hidden = self.cells((SLOPE * (powers + FLOOR).log() + SHIFT).to(dtype))
        hidden = hidden + self.traits(TRAIT_SLOPE * (traits + FLOOR).log().to(dtype)) + self.place(_places(hidden))
        hidden = self.blocks(hidden if memory is None else hidden.add(memory, alpha=MEMORY))
        weights, level = self.head(hidden.relu()).to(like.dtype).split([BASES, 1], -1)
        with full_precision(like):
            cells = torch.view_as_complex((bases * weights[..., None, :]).sum(-1))
            log = from_cells(cells, level[:, :, BEFORE])
            log = pad(torch.complex(LARGEST_GAIN * (log.real / LARGEST_GAIN).tanh(), log.imag), (0, bins - BINS))
            return log.exp()[..., None], hidden


def _bands(values: Tensor) -> Tensor:
    """(..., BINS) to (..., band, WINDOW). The first band is centred on 0 Hz."""
    return pad(values, (WINDOW // 2, 0)).unfold(-1, WINDOW, WINDOW // 2)


def to_cells(values: Tensor) -> Tensor:
    """(..., BINS) to complex (..., band, lag), with the negative lags last."""
    return torch.fft.ifft(_bands(values) * _window(values.real))


def around(cells: Tensor) -> Tensor:
    """The lags from -BEFORE to AFTER."""
    return torch.cat([cells[..., -BEFORE:], cells[..., :AFTER]], -1)


def mirrored(cells: Tensor) -> Tensor:
    """The same of the time-reversed response. A mask errs alike on both sides of lag 0."""
    return torch.cat([cells[..., 1 - AFTER :], cells[..., : BEFORE + 1]], -1).flip(-1).conj()


def from_cells(cells: Tensor, level: Tensor) -> Tensor:
    """The cells (batch, band, lag) from lag -BEFORE on, and a constant (batch, band, 1), back to (batch, BINS)."""
    window = _window(level)
    bands = torch.fft.fft(pad(cells, (0, WINDOW - BEFORE - AFTER)).roll(-BEFORE, -1))
    lower, upper = ((bands + level * window) * window).chunk(2, -1)
    return upper.flatten(1) + pad(lower[:, 1:].flatten(1), (0, WINDOW // 2))


@kept
def _window(like: Tensor) -> Tensor:
    return torch.hann_window(WINDOW, dtype=like.dtype, device=like.device).sqrt()


@kept
def _places(like: Tensor) -> Tensor:
    """(band, lag, PLACE_FEATURES): steps and slopes that tell the cells apart."""
    band, lag = torch.meshgrid(
        torch.arange(2 * BINS // WINDOW, device=like.device),
        torch.arange(-BEFORE, AFTER, device=like.device),
        indexing="ij",
    )
    of_lag = lag.tanh(), (lag / 4).tanh(), (-lag.abs() / 2).exp(), lag.abs() / 20
    return torch.stack([*of_lag, *((-band / scale).exp() for scale in (0.5, 1.5, 4, 10))], -1).to(like.dtype)
