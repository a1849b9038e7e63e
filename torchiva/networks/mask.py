"""The mask network: a small U-Net over frequency bands, dilated in time, that is run once in each pass.

Hidden tensors are (batch, band, frame, channel), the order in which convolutions run fastest.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchiva.networks.bands import BANDS, spread_over_bins
from torchiva.networks.equalizer import Equalizer
from torchiva.networks.features import BAND_FEATURES, CELL_FEATURES, FEEDBACK_FEATURES
from torchiva.networks.timeline import Conv, Timeline

STRIDES = (4, 4, 8)  # 128 bands to 32, to 8, to 1
PLACE_FEATURES = 8  # cosines that tell the bands apart
OVERSAMPLING = 8  # the filters' frames between passes, as a multiple of the network's: 512 ms
MEMORY = 0.5  # how much of the last pass's hidden layers a pass takes over
MAX_CONFIDENCE, MAX_STEP, MAX_PRIOR = 2.0, 2.0, 6.0  # natural logarithms


class Block(nn.Module):
    """A residual convolution over neighbouring bands and frames, plus what each band holds over the whole clip."""

    def __init__(self, channels: int, dilation: int, height: int = 3, pooled: bool = False) -> None:
        super().__init__()
        self.local = nn.Conv2d(channels, channels, (height, 3), dilation=(1, dilation))
        self.pooled = nn.Linear(channels, channels, bias=False) if pooled else None

    def forward(self, hidden: Tensor, timeline: Timeline) -> Tensor:
        hidden, offset = timeline.masked(hidden), self.local.bias
        assert offset is not None
        if self.pooled is not None:
            offset = nn.functional.linear(timeline.mean(hidden.relu()), self.pooled.weight, offset)
        return timeline.convolve(self.local, hidden, offset)


class Prediction(NamedTuple):
    """What one run of the network gives.

    Attributes:
        masks: (batch, 2, band, frame), from 0 to 1, for the last output and for the remainder.
        step: (batch, band, frame), how far the filters' goal goes from the last output towards the masked estimate.
        confidence: (batch, band, frame), a log weight for each cell.
        speaking: (batch, frame), the logit that the target speaks.
        memory: For the next pass.
        priors: In a stream, (batch, 3, band, 1), the log weights of the three priors in `RunningFit.filters`.
    """

    masks: Tensor
    step: Tensor
    confidence: Tensor
    speaking: Tensor
    memory: list[Tensor]
    priors: Tensor | None

    def estimates(self, output: Tensor, mixture: Tensor) -> tuple[Tensor, Tensor]:
        """The masked estimate of the target, and the goal that the filters are fitted to: (batch, freq, frame) each.

        A filter follows only the part of a change that is common to many frames. So where the network is sure of an
        error, as in a pause, the goal overshoots the estimate, and fewer passes are needed.
        """
        gains = torch.cat([self.masks, self.step[:, None]], 1)
        keep, restore, step = spread_over_bins(gains, output.shape[1]).unbind(1)
        change = output * (keep - 1) + (mixture - output) * restore
        return output + change, output + change * step


class MaskNetwork(nn.Module):
    """Marks the cells that belong to the talker in a given direction.

    Args:
        widths: Channels at 128, 32, 8 and 1 bands.
        passes: How many times the network and the separator take turns over a clip. In a stream, once a block.
        live: Whether it is for streams, and so also weighs the priors.
        direct: Whether it was trained towards the direct sound, and not the talker as the microphone hears them.
        equalizer: The channels of the `Equalizer` that follows each pass over a clip, or 0 for none.
        oversampling: The filters' frames in the last pass over a clip, as a multiple of the network's.
    """

    def __init__(
        self,
        widths: tuple[int, ...] = (32, 48, 64, 96),
        passes: int = 3,
        live: bool = False,
        direct: bool = False,
        equalizer: int = 0,
        oversampling: int = OVERSAMPLING,
    ) -> None:
        super().__init__()
        if equalizer and oversampling != OVERSAMPLING:
            raise ValueError(f"an equalizer needs an oversampling of {OVERSAMPLING}, but got {oversampling}")
        self.widths, self.passes, self.direct, self.oversampling = tuple(widths), passes, direct, oversampling
        fine, middle, coarse, full = widths
        self.cells = nn.Linear(CELL_FEATURES, fine, bias=False)
        self.per_band = nn.Sequential(nn.Linear(BAND_FEATURES + PLACE_FEATURES, fine), nn.ReLU(), nn.Linear(fine, fine))
        self.feedback = nn.Linear(FEEDBACK_FEATURES, fine, bias=False)
        steps = list(zip(widths, widths[1:], STRIDES, strict=False))
        self.down = nn.ModuleList(Conv(wide, deep, (stride, 1), (stride, 1)) for wide, deep, stride in steps)
        self.up = nn.ModuleList(nn.Linear(deep, wide * stride) for wide, deep, stride in steps)
        self.encoder = nn.ModuleList([Block(middle, 1, pooled=True), Block(coarse, 2), Block(full, 1, 1, pooled=True)])
        self.bottom = nn.ModuleList([Block(full, 3, 1, pooled=True), Block(full, 9, 1)])
        self.decoder = nn.ModuleList([Block(fine, 1), Block(middle, 2, pooled=True), Block(coarse, 4, pooled=True)])
        self.head = nn.Linear(fine, 3)
        self.presence = nn.Sequential(nn.Linear(full, 32), nn.ReLU(), nn.Linear(32, 1))
        self.step = nn.Linear(fine, 1)
        self.priors = nn.Linear(fine, 3) if live else None
        self.equalizer = Equalizer(equalizer) if equalizer else None
        for parameter in self.step.parameters():
            nn.init.zeros_(parameter)
        self.register_load_state_dict_pre_hook(_upgrade_format_1)

    def embed(self, cells: Tensor, per_band: Tensor) -> Tensor:
        """The part of the input that all passes share, from `Features.towards`."""
        height = torch.linspace(0, torch.pi, BANDS, device=cells.device)[:, None]
        orders = torch.arange(1, PLACE_FEATURES + 1, device=cells.device)[:, None, None]
        place = (orders * height).cos().expand(len(cells), -1, -1, -1)
        return self._read(self.cells, cells).add_(self._read(self.per_band, torch.cat([per_band, place], 1)))

    def forward(
        self, embedding: Tensor, timeline: Timeline, feedback: Tensor | None = None, memory: list[Tensor] | None = None
    ) -> Prediction:
        hidden = embedding if feedback is None else self._read(self.feedback, feedback).add_(embedding)
        levels, dtype = [hidden], timeline.attention.dtype
        for depth, (down, block) in enumerate(zip(self.down, self.encoder, strict=True)):
            hidden = down(hidden.relu())
            hidden = block(hidden if memory is None else hidden.add(memory[depth], alpha=MEMORY), timeline)
            levels.append(hidden)
        for block in self.bottom:
            hidden = block(hidden, timeline)
        speaking, memory = self.presence(hidden.relu()).flatten(1).to(dtype), []
        for depth in reversed(range(len(STRIDES))):
            memory.insert(0, hidden)
            rising = self.up[depth](hidden.relu()).unflatten(-1, (STRIDES[depth], -1)).transpose(2, 3)
            merged = levels[depth].unflatten(1, (-1, STRIDES[depth])) + rising
            hidden = self.decoder[depth](merged.flatten(1, 2), timeline)
        hidden = hidden.relu_()
        weight, bias = torch.cat([self.head.weight, self.step.weight]), torch.cat([self.head.bias, self.step.bias])
        outputs = torch.baddbmm(bias[:, None], weight.expand(len(hidden), -1, -1), hidden.flatten(1, 2).mT)
        outputs = outputs.to(dtype).unflatten(2, hidden.shape[1:3])
        confidence, step = timeline.masked(outputs[:, 2:].movedim(1, -1)).tanh().unbind(-1)
        priors = None
        if self.priors is not None:
            logs = self.priors(hidden.mean(2, keepdim=True)).to(dtype).movedim(-1, 1)
            priors = MAX_PRIOR * (logs / MAX_PRIOR).tanh()
        masks = outputs[:, :2].sigmoid()
        return Prediction(masks, (MAX_STEP * step).exp(), MAX_CONFIDENCE * confidence, speaking, memory, priors)

    def settings(self) -> dict[str, Any]:
        live, equalizer = self.priors is not None, self.equalizer.head.in_features if self.equalizer else 0
        return {
            "widths": self.widths,
            "passes": self.passes,
            "live": live,
            "direct": self.direct,
            "equalizer": equalizer,
            "oversampling": self.oversampling,
        }

    def _read(self, layer: nn.Module, features: Tensor) -> Tensor:
        """`features` (batch, feature, band, frame) through a `layer`, whose product also brings the channels last."""
        return layer(features.to(self.head.weight.dtype).flatten(2).mT).unflatten(1, features.shape[2:])


def _upgrade_format_1(network: MaskNetwork, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """Those weights have no `step`, which changes nothing while it is zero, and another name for `priors`."""
    for name, parameter in network.step.named_parameters():
        if f"{prefix}head.{name}" in state:
            state.setdefault(f"{prefix}step.{name}", torch.zeros(parameter.shape))
        if f"{prefix}trust.{name}" in state:
            state[f"{prefix}priors.{name}"] = state.pop(f"{prefix}trust.{name}")
