"""All that the mask network and its features know of time. Swapping it makes them causal."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d

from torchiva.networks.bands import BANDS, band_of_bin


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
        """Complete an attention-weighted sum (batch, band or freq, any, any) with what earlier frames gave."""
        return total

    def mean(self, hidden: Tensor) -> Tensor:
        """(batch, band, frame, channel) to (batch, band, 1, channel), at any number of bands."""
        return self.carried(_pooled(self.attention, hidden.shape[1]).to(hidden.dtype) @ hidden)

    def masked(self, hidden: Tensor) -> Tensor:
        return hidden if self.valid is None else hidden * self.valid.mT.to(hidden.dtype)

    def convolve(self, layer: nn.Conv2d, hidden: Tensor) -> Tensor:
        return layer(hidden)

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
        self.unit, self.audible, self.decay = (value[:, None, None, None] for value in (unit, audible, decay))
        self._shares: dict[int, Tensor] = {}

    def attend(self, level: Tensor) -> Tensor:
        power = level * self.unit
        loudness = power.sqrt() * self.audible
        total = loudness.sum(-1, keepdim=True)
        mass = self._accumulate(total, self.decay) + 1e-30
        self.attention, self._past = loudness / mass, 1 - total / mass
        count = self._accumulate(self.audible, self.decay)
        mean = self._accumulate(power.mean(-1, keepdim=True) * self.audible, self.decay)
        return (mean / self.unit + 1e-9) / (count + 1e-9)

    def carried(self, total: Tensor) -> Tensor:
        rows = total.shape[1]
        if rows not in self._shares:
            by_bin = rows > BANDS
            self._shares[rows] = self._past[:, 0, band_of_bin(total), None] if by_bin else _pooled(self._past, rows)
        return self._accumulate(total, self._shares[rows].to(total.dtype))

    def convolve(self, layer: nn.Conv2d, hidden: Tensor) -> Tensor:
        reach = layer.dilation[1]
        future = hidden.new_zeros(*hidden.shape[:2], reach, hidden.shape[3])
        before = next(self.earlier, future)
        joined = torch.cat([before.to(hidden.dtype), hidden, future], 2)
        self.kept.append(joined[:, :, -2 * reach : -reach])
        padding = layer.kernel_size[0] // 2, 0
        return conv2d(joined.permute(0, 3, 1, 2), layer.weight, layer.bias, 1, padding, layer.dilation).permute(
            0, 2, 3, 1
        )

    def _accumulate(self, value: Tensor, share: Tensor) -> Tensor:
        before = next(self.earlier, None)
        self.kept.append(value if before is None else value.addcmul(before, share))
        return self.kept[-1]


def _pooled(weights: Tensor, bands: int) -> Tensor:
    """(batch, 1, BANDS, frame) to (batch, bands, 1, frame)."""
    return weights[:, 0].unflatten(1, (bands, -1)).mean(2, keepdim=True)
