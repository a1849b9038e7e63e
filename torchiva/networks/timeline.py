"""All that the mask network and its features know of time. Swapping it makes them causal."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from torchiva.core.constants import constant, kept
from torchiva.networks.bands import band_of_bin
from torchiva.primitives.composites import residual_convolution


class Conv(nn.Conv2d):
    """A convolution over (batch, band, frame, channel)."""

    def forward(self, hidden: Tensor) -> Tensor:
        return super().forward(hidden.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


class Timeline:
    """A whole clip. Hidden tensors are (batch, band, frame, channel).

    Args:
        valid: (batch, 1, 1, frame), 1 inside each item's length, or None if all are whole.

    Attributes:
        attention: (batch, 1, band, frame) weights for averages over time, which favour loud frames.
    """

    attention: Tensor

    def __init__(self, valid: Tensor | None = None) -> None:
        self.valid = valid

    def attend(self, level: Tensor) -> Tensor:
        """Set `attention` from the power (batch, 1, band, frame), and return each band's mean power."""
        valid = torch.ones_like(level[:, :, :1]) if self.valid is None else self.valid
        loudness = level.sqrt() * valid
        self.attention = loudness / loudness.sum(-1, keepdim=True)
        return (level * valid).sum(-1, keepdim=True) / valid.sum(-1, keepdim=True)

    def carried(self, total: Tensor) -> Tensor:
        """Complete an attention-weighted sum (batch, BINS, any, any) with what earlier frames gave."""
        return total

    def mean(self, hidden: Tensor) -> Tensor:
        """(batch, band, frame, channel) to (batch, band, 1, channel), at any number of bands."""
        return _pooled(self.attention, hidden.shape[1]).to(hidden.dtype) @ hidden

    def masked(self, hidden: Tensor) -> Tensor:
        return hidden if self.valid is None else hidden * self.valid.mT.to(hidden.dtype)

    def convolve(self, layer: nn.Conv2d, hidden: Tensor, offset: Tensor) -> Tensor:
        """`residual_convolution` with the `layer`'s weights."""
        return residual_convolution(hidden, layer.weight, offset, layer.dilation[1])

    def peak(self, logits: Tensor) -> Tensor:
        """A soft maximum of (batch, frame), so that a short turn in a long clip still counts: (batch,)."""
        scores = logits if self.valid is None else logits.where(self.valid.flatten(1) > 0, -torch.inf)
        return (scores.softmax(-1) * logits).sum(-1)


class CausalTimeline(Timeline):
    """The newest block of a stream. Averages run on from earlier blocks, and convolutions see nothing after this one.

    Args:
        earlier: The last block's `kept`, or nothing at the start.
        unit: (batch,), the recording's power that this block's features call 1.
        audible: (batch,), 1, or 0 for a silent block, which changes no average.
        decay: (batch,), the share of the past that still counts.

    Attributes:
        kept: What the next block needs, in the order in which it will ask.
    """

    def __init__(self, earlier: tuple[Tensor, ...], unit: Tensor, audible: Tensor, decay: Tensor) -> None:
        super().__init__()
        self.earlier = iter(earlier)
        self.kept: list[Tensor] = []
        self.unit, self.audible, self.decay = (value.view(-1, 1, 1, 1) for value in (unit, audible, decay))
        self._pools: dict[int, tuple[Tensor, Tensor]] = {}

    def attend(self, level: Tensor) -> Tensor:
        power = level * self.unit
        loudness = power.sqrt() * self.audible
        total = loudness.sum(-1, keepdim=True)
        mass = self._accumulate(total, self.decay) + 1e-30
        self.attention, self._past = loudness / mass, 1 - total / mass
        self._past_by_bin = self._past.transpose(1, 2).index_select(1, band_of_bin(level))
        count = self._accumulate(self.audible, self.decay)
        mean = self._accumulate(power.mean(-1, keepdim=True) * self.audible, self.decay)
        return (mean / self.unit + 1e-9) / (count + 1e-9)

    def carried(self, total: Tensor) -> Tensor:
        return self._accumulate(total, self._past_by_bin)

    def mean(self, hidden: Tensor) -> Tensor:
        bands = hidden.shape[1]
        if bands not in self._pools:
            self._pools[bands] = _pooled(self.attention, bands), _pooled(self._past, bands)
        attention, past = (part.to(hidden.dtype) for part in self._pools[bands])
        return self._accumulate(attention @ hidden, past)

    def convolve(self, layer: nn.Conv2d, hidden: Tensor, offset: Tensor) -> Tensor:
        """One product with the patches, which for so few frames is much quicker than a convolution."""
        (batch, bands, frames, channels), reach = hidden.shape, layer.dilation[1]
        before = next(self.earlier, None)
        before = hidden.new_zeros(batch, bands, reach, channels) if before is None else before.to(hidden.dtype)
        joined = torch.cat([before, hidden.relu(), constant(hidden, 0).expand(batch, bands, 1, channels)], 2)
        self.kept.append(joined[:, :, frames:-1])
        cells = _patch_cells(hidden, bands, frames, layer.kernel_size[0], reach)
        patches = joined.flatten(1, 2).index_select(1, cells).view(batch, bands, frames, -1)
        return linear(patches, layer.weight.permute(0, 2, 3, 1).flatten(1)).add_(hidden).add_(offset)

    def _accumulate(self, value: Tensor, share: Tensor) -> Tensor:
        before = next(self.earlier, None)
        self.kept.append(value if before is None else value.addcmul(before, share))
        return self.kept[-1]


def _pooled(weights: Tensor, bands: int) -> Tensor:
    """(batch, 1, BANDS, frame) to (batch, bands, 1, frame)."""
    grouped = weights.reshape(len(weights), bands, weights.shape[2] // bands, weights.shape[3])
    return grouped if grouped.shape[2] == 1 else grouped.mean(2, keepdim=True)


@kept
def _patch_cells(like: Tensor, bands: int, frames: int, height: int, reach: int) -> Tensor:
    """What a kernel of `height` by 3 reads for each output, as flat indices (band * frame * height * 3,).

    They point into (band, reach + frame + 1). Its last column is zero, and stands for the future and for the margins.
    """
    band, frame, row, tap = torch.meshgrid(
        *(torch.arange(size, device=like.device) for size in (bands, frames, height, 3)), indexing="ij"
    )
    band, time, width = band + row - height // 2, frame + tap * reach, reach + frames + 1
    is_known = (band >= 0) & (band < bands) & (time < width)
    return (band * width + time).where(is_known, width - 1).flatten()
