"""Checks on what callers pass in, and the handling of `lengths`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from torchiva.core.constants import is_tracing

Lengths = Tensor | Sequence[int] | int | None
Tree = TypeVar("Tree")

MAX_MICROPHONES = 64
MAX_SIZE = 32**2 * 64_000  # microphones squared, times the sample rate
MIN_SAMPLE_RATE, MAX_SAMPLE_RATE = 8_000, 192_000


def is_readable(tensor: Tensor) -> bool:
    """Whether values can be brought to the host, which they cannot be while a graph is traced or captured."""
    return not (is_tracing(tensor) or tensor.is_meta)


def may_hold_any(*flags: Tensor) -> bool:
    """False only if no flag is set and looking is free, as on a CPU. Needless work can then be skipped."""
    return not (flags[0].is_cpu and is_readable(flags[0])) or any(bool(flag.any()) for flag in flags)


def require_finite(tensor: Tensor, name: str) -> None:
    if is_readable(tensor) and not tensor.detach().sum().isfinite() and not tensor.isfinite().all():
        raise ValueError(f"{name} holds NaN or infinite values")


def require_tensor(value: object, name: str) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"expected {name} as a torch.Tensor, but got {type(value).__name__}")


def check_sample_rate(sample_rate: int) -> int:
    if not MIN_SAMPLE_RATE <= sample_rate <= MAX_SAMPLE_RATE:
        raise ValueError(f"expected a sample rate of {MIN_SAMPLE_RATE} to {MAX_SAMPLE_RATE} Hz, but got {sample_rate}")
    return int(sample_rate)


def check_size(mics: int, sample_rate: int, limit: float = MAX_SIZE, subject: str = "extraction") -> None:
    """Memory and time grow with the rate and with the square of the microphones."""
    if mics**2 * sample_rate > limit:
        raise ValueError(
            f"{subject} takes up to {int((limit / sample_rate) ** 0.5)} microphones at {sample_rate} Hz, but got "
            f"{mics}: use fewer channels, or a lower rate"
        )


def check_waveform(waveform: Tensor, min_channels: int) -> Tensor:
    """Check (..., channel, time) that has no array, and return it in 32 bits or more."""
    waveform = as_floating(waveform)
    if waveform.ndim < 2 or not min_channels <= waveform.shape[-2] <= MAX_MICROPHONES:
        raise ValueError(
            f"expected a waveform of shape (..., channel, time) with {min_channels} to {MAX_MICROPHONES} channels, "
            f"but got {tuple(waveform.shape)}"
        )
    return waveform


def as_floating(waveform: Tensor) -> Tensor:
    require_tensor(waveform, "the waveform")
    if not waveform.is_floating_point():
        raise TypeError(f"expected floating-point samples, but got {waveform.dtype}")
    return waveform.to(torch.promote_types(waveform.dtype, torch.float32))


def flatten_batch(tensor: Tensor, axes: int, lengths: Lengths) -> tuple[Tensor, Tensor | None]:
    """Merge all but the last `axes` axes into one, and zero the last axis beyond `lengths`, which become (batch,)."""
    batch, size = tensor.shape[:-axes], tensor.shape[-1]
    flat = tensor.reshape(batch.numel(), *tensor.shape[-axes:])
    if lengths is None:
        return flat, None
    ends = lengths.to(tensor.device) if isinstance(lengths, Tensor) else torch.as_tensor(lengths, device=tensor.device)
    if ends.is_floating_point() or ends.dtype == torch.bool:
        raise TypeError(f"expected lengths as whole numbers, but got {ends.dtype}")
    ends = for_each_item(ends, batch, "lengths").long()
    if is_readable(ends) and ((ends < 0) | (ends > size)).any():
        raise ValueError(f"expected lengths from 0 to {size}, but got {int(ends.min())} to {int(ends.max())}")
    return flat.where(inside(ends, size).unflatten(0, (-1, *[1] * (axes - 1))), 0), ends


def for_each_item(values: Tensor, batch: torch.Size, name: str, axes: int = 0) -> Tensor:
    """Broadcast all but the last `axes` axes of `values` to the batch shape, and merge them."""
    leading, kept = values.shape[: values.ndim - axes], values.shape[values.ndim - axes :]
    if len(leading) > len(batch) or any(a not in (1, b) for a, b in zip(leading[::-1], batch[::-1], strict=False)):
        raise ValueError(f"expected {name} with the batch shape {tuple(batch)}, but got {tuple(leading)}")
    return values.expand(batch + kept).reshape(batch.numel(), *kept)


def inside(lengths: Tensor, size: int) -> Tensor:
    """(batch, size): true at the positions before each of `lengths` (batch,)."""
    return torch.arange(size, device=lengths.device) < lengths[:, None]


def either(flags: Tensor, chosen: Tree, other: Tree) -> Tree:
    """Of two like trees of tensors, the `chosen` one where `flags` are set. Those span the tensors' first axes."""

    def choose(first: Tensor, second: Tensor) -> Tensor:
        return first.where(flags.view(*flags.shape, *[1] * (first.ndim - flags.ndim)), second)

    return tree_map(choose, chosen, other)
