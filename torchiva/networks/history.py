"""Layers that see only the past, so that a clip and a stream run the same code. Tensors are (batch, time, ...)."""

from __future__ import annotations

import torch
from torch import Tensor, nn

FEW_FRAMES = 3  # as in a stream's block, for which one product is much quicker than a convolution


class History:
    """The frames that came before a call.

    Args:
        earlier: The last call's `kept`, or nothing at the start, before which all is zero.

    Attributes:
        kept: What the next call needs, in the order in which it will ask.
    """

    def __init__(self, earlier: tuple[Tensor, ...] = ()) -> None:
        self.earlier = iter(earlier)
        self.kept: list[Tensor] = []

    def extend(self, frames: Tensor, count: int) -> Tensor:
        """`frames`, with the `count` earlier ones in front."""
        before = next(self.earlier, None)
        if before is None:
            before = frames.new_zeros(len(frames), count, *frames.shape[2:])
        joined = torch.cat([before.to(frames.dtype), frames], 1)
        self.kept.append(joined[:, -count:])
        return joined


class CausalConv(nn.Conv2d):
    """A convolution over three frames of (batch, time, place, channel), and over `height` neighbouring places."""

    def __init__(self, inputs: int, outputs: int, dilation: int = 1, height: int = 1, stride: int = 1) -> None:
        super().__init__(inputs, outputs, (3, height), (1, stride), (0, (height - stride) // 2), (dilation, 1))

    def forward(self, hidden: Tensor, history: History) -> Tensor:  # type: ignore[override]
        frames, reach = hidden.shape[1], self.dilation[0]
        joined = history.extend(hidden, 2 * reach)
        if frames > FEW_FRAMES or self.kernel_size[1] > 1:
            return super().forward(joined.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        taps = torch.cat([joined.narrow(1, tap * reach, frames) for tap in range(3)], -1)
        return nn.functional.linear(taps, self.weight.permute(0, 2, 3, 1).flatten(1), self.bias)
