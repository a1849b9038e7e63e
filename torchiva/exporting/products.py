"""Rules for real matrix products and convolutions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from torchiva.exporting.layout import LONG, Value, computed, leading
from torchiva.exporting.tracing import value


def _product(out: Tensor, left: Tensor, right: Tensor) -> Value | Tensor:
    if left.ndim == 1 or right.ndim == 1:
        return (left.unsqueeze(0) @ right if left.ndim == 1 else left @ right.unsqueeze(1)).view(out.shape)
    lead = leading([value(side).with_rank(out.ndim) for side in (left, right)])
    last = lead.order[-1] if lead.order else out.ndim - 1
    if (
        right.ndim > 2 and last < out.ndim - 2 and out.shape[last] >= LONG > out.shape[-1]
    ):  # small matrices, side by side in memory
        return (left[..., None] * right[..., None, :, :]).sum(-2)
    return computed("MatMul", [value(left).plain(), value(right).plain()], out)


def _linear(out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    product = (x.reshape(-1, x.shape[-1]) @ weight.T).view(out.shape)
    return product if bias is None else product + bias


def _convolution(
    out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, stride: list[int], padding: list[int],
    dilation: list[int], transposed: bool, output_padding: list[int], groups: int,
) -> Value:  # fmt: skip
    if transposed:
        raise NotImplementedError("cannot export a transposed convolution")
    inputs = [value(part).plain() for part in (x, weight, bias) if part is not None]
    stride, padding, dilation = (each * ((x.ndim - 2) // len(each)) for each in (stride, padding, dilation))
    return computed("Conv", inputs, out, strides=stride, pads=padding * 2, dilations=dilation, group=groups)


def _moving_mean(out: Tensor, x: Tensor, size: list[int], stride: Any = (), padding: Sequence[int] = (0,)) -> Value:
    settings = {"kernel_shape": size, "strides": stride or size, "pads": [*padding] * 2, "count_include_pad": 1}
    return computed("AveragePool", [value(x).plain()], out, None, **settings)


RULES: dict[str, Any] = {
    **dict.fromkeys(("matmul", "mm", "bmm"), _product),
    "linear": _linear,
    "convolution": _convolution,
    "avg_pool1d": _moving_mean,
}
