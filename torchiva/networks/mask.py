"""The pilot network: a small U-Net over frequency bands, dilated in time, that is run once in each pass.

Hidden tensors are (batch, band, frame, channel), the order in which convolutions run fastest.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchiva.networks.bands import BANDS, spread_over_bins
from torchiva.networks.features import BAND_FEATURES, CELL_FEATURES, FEEDBACK_FEATURES
from torchiva.networks.timeline import Timeline

STRIDES = (4, 4, 8)  # 128 bands to 32, to 8, to 1


class Conv(nn.Conv2d):
    """A convolution over (batch, band, frame, channel)."""

    def forward(self, hidden: Tensor) -> Tensor:
        return super().forward(hidden.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


class Block(nn.Module):
    """A residual convolution over neighbouring bands and frames, plus what each band holds over the whole clip."""

    def __init__(self, channels: int, dilation: int, height: int = 3, pooled: bool = False) -> None:
        super().__init__()
        self.local = Conv(channels, channels, (height, 3), padding=(height // 2, dilation), dilation=(1, dilation))
        self.pooled = nn.Linear(channels, channels, bias=False) if pooled else None

    def forward(self, hidden: Tensor, timeline: Timeline) -> Tensor:
        active = timeline.masked(hidden.relu())
        update = hidden + timeline.convolve(self.local, active)
        return update if self.pooled is None else update.add_(self.pooled(timeline.mean(active)))


class Prediction(NamedTuple):
    """What one run of the network gives.

    Attributes:
        gains: (batch, 2, band, frame), for the last output and the remainder, whose sum is the pilot.
        confidence: (batch, band, frame), a log weight for each cell.
        presence: (batch,), a logit.
        memory: For the next pass.
        trust: In a stream, (batch, 3, band, 1), the log weights of the three guesses in `RunningFit.filters`.
    """

    gains: Tensor
    confidence: Tensor
    presence: Tensor
    memory: list[Tensor]
    trust: Tensor | None


def blend(gains: Tensor, output: Tensor, mixture: Tensor) -> Tensor:
    """The pilot (batch, freq, frame) that a prediction's `gains` make of the last output and the remainder."""
    keep, restore = spread_over_bins(gains, output.shape[1]).unbind(1)
    return output * keep + (mixture - output) * restore


class MaskNetwork(nn.Module):
    """Marks the cells that belong to the talker in a given direction.

    Args:
        widths: Channels at 128, 32, 8 and 1 bands.
        passes: How many times the network and the separator take turns over a clip. In a stream, once a block.
        live: Whether it is for streams, and so also predicts `trust`.
    """

    def __init__(self, widths: tuple[int, ...] = (32, 48, 64, 96), passes: int = 3, live: bool = False) -> None:
        super().__init__()
        self.widths, self.passes = tuple(widths), passes
        fine, middle, coarse, full = widths
        self.cells = nn.Linear(CELL_FEATURES, fine, bias=False)
        self.per_band = nn.Sequential(nn.Linear(BAND_FEATURES + 8, fine), nn.ReLU(), nn.Linear(fine, fine))
        self.feedback = nn.Linear(FEEDBACK_FEATURES, fine, bias=False)
        steps = list(zip(widths, widths[1:], STRIDES, strict=False))
        self.down = nn.ModuleList(Conv(wide, deep, (stride, 1), (stride, 1)) for wide, deep, stride in steps)
        self.up = nn.ModuleList(nn.Linear(deep, wide * stride) for wide, deep, stride in steps)
        self.encoder = nn.ModuleList([Block(middle, 1, pooled=True), Block(coarse, 2), Block(full, 1, 1, pooled=True)])
        self.bottom = nn.ModuleList([Block(full, 3, 1, pooled=True), Block(full, 9, 1)])
        self.decoder = nn.ModuleList([Block(fine, 1), Block(middle, 2, pooled=True), Block(coarse, 4, pooled=True)])
        self.head = nn.Linear(fine, 3)
        self.presence = nn.Sequential(nn.Linear(full, 32), nn.ReLU(), nn.Linear(32, 1))
        self.trust = nn.Linear(fine, 3) if live else None

    def embed(self, cells: Tensor, per_band: Tensor) -> Tensor:
        """The part of the input that all passes share, from `Features.towards`."""
        height = torch.linspace(0, torch.pi, BANDS, device=cells.device)[:, None]
        place = (torch.arange(1, 9, device=cells.device)[:, None, None] * height).cos().expand(len(cells), -1, -1, -1)
        return self.cells(self._input(cells)) + self.per_band(self._input(torch.cat([per_band, place], 1)))

    def forward(
        self, embedding: Tensor, timeline: Timeline, feedback: Tensor | None = None, memory: list[Tensor] | None = None
    ) -> Prediction:
        hidden = embedding if feedback is None else embedding + self.feedback(self._input(feedback))
        levels = [hidden]
        for depth, (down, block) in enumerate(zip(self.down, self.encoder, strict=True)):
            hidden = down(hidden.relu())
            hidden = block(hidden if memory is None else hidden.add(memory[depth], alpha=0.5), timeline)
            levels.append(hidden)
        for block in self.bottom:
            hidden = block(hidden, timeline)
        presence = timeline.peak(self.presence(hidden.relu()))
        memory = []
        for depth in reversed(range(len(STRIDES))):
            memory.insert(0, hidden)
            rising = self.up[depth](hidden.relu()).unflatten(-1, (STRIDES[depth], -1)).transpose(2, 3)
            merged = levels[depth].unflatten(1, (-1, STRIDES[depth])) + rising
            hidden = self.decoder[depth](merged.flatten(1, 2), timeline)
        outputs = self.head(hidden := hidden.relu()).to(timeline.attention.dtype)
        trust = None
        if self.trust is not None:
            trust = 6 * (self.trust(hidden.mean(2, keepdim=True)).to(outputs.dtype) / 6).tanh().movedim(-1, 1)
        confidence = 2 * timeline.masked(outputs[..., 2:])[..., 0].tanh()
        return Prediction(outputs[..., :2].movedim(-1, 1).sigmoid(), confidence, presence, memory, trust)

    def settings(self) -> dict[str, Any]:
        return {"widths": self.widths, "passes": self.passes, "live": self.trust is not None}

    def _input(self, features: Tensor) -> Tensor:
        return features.to(self.head.weight.dtype).movedim(1, -1)
