"""Checks on what callers pass in, and the handling of `lengths`."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from torchiva.constants import constant, is_tracing, on_device
from torchiva.geometry import MAX_MICROPHONES, MicArray

Lengths = Tensor | Sequence[int] | int | None

MIN_SAMPLE_RATE, MAX_SAMPLE_RATE = 8_000, 192_000


def full_precision(like: Tensor) -> torch.autocast:
    """Switch autocast off: transforms and covariances do not survive 16 bits."""
    return torch.autocast("cpu" if like.is_meta else like.device.type, enabled=False)


def is_readable(tensor: Tensor) -> bool:
    """Whether values can be brought to the host, which they cannot be while a graph is traced or captured."""
    return not (is_tracing(tensor) or tensor.is_meta)


def require_finite(tensor: Tensor, name: str) -> None:
    if is_readable(tensor) and not tensor.detach().sum().isfinite() and not tensor.isfinite().all():
        raise ValueError(f"{name} holds NaN or infinite values")


def require_tensor(value: object, name: str) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"expected {name} as a torch.Tensor, but got {type(value).__name__}")


def check_array(array: MicArray) -> MicArray:
    if not isinstance(array, MicArray):
        raise TypeError(f"expected a MicArray, such as MicArray(positions), but got {type(array).__name__}")
    return array


def check_sample_rate(sample_rate: int) -> int:
    if not MIN_SAMPLE_RATE <= sample_rate <= MAX_SAMPLE_RATE:
        raise ValueError(f"expected a sample rate of {MIN_SAMPLE_RATE} to {MAX_SAMPLE_RATE} Hz, but got {sample_rate}")
    return int(sample_rate)


def check_waveform(waveform: Tensor, min_channels: int) -> Tensor:
    """Check (..., channel, time) that has no array, and return it in 32 bits or more."""
    waveform = _floating(waveform)
    if waveform.ndim < 2 or not min_channels <= waveform.shape[-2] <= MAX_MICROPHONES:
        raise ValueError(
            f"expected a waveform of shape (..., channel, time) with {min_channels} to {MAX_MICROPHONES} channels, "
            f"but got {tuple(waveform.shape)}"
        )
    return waveform


def _floating(waveform: Tensor) -> Tensor:
    require_tensor(waveform, "the waveform")
    if not waveform.is_floating_point():
        raise TypeError(f"expected floating-point samples, but got {waveform.dtype}")
    return waveform.to(torch.promote_types(waveform.dtype, torch.float32))


def flatten_waveform(waveform: Tensor, array: MicArray, lengths: Lengths) -> tuple[Tensor, Tensor | None]:
    """Check (..., channel, time), and return it as (batch, mic, time), zeroed beyond `lengths` (batch,)."""
    waveform = _floating(waveform)
    channels = array.channels_in(waveform.shape[-2]) if waveform.ndim >= 2 else None
    if channels is None:
        swapped = waveform.ndim >= 2 and array.channels_in(waveform.shape[-1])
        raise ValueError(
            f"expected a waveform of shape (..., {len(array)}, time), one channel for each microphone, "
            f"but got {tuple(waveform.shape)}" + (": put time last" if swapped else "")
        )
    if channels != list(range(waveform.shape[-2])):
        waveform = waveform.index_select(-2, constant(waveform, tuple(channels), torch.long))
    flat, ends = flatten_batch(waveform, 2, lengths)
    require_finite(flat, "the waveform")
    return flat, ends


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


def flatten_angle(angle: float | Tensor, batch: torch.Size, like: Tensor, name: str) -> Tensor:
    """Degrees, as a float or with the batch shape, to (batch,) with the precision and device of `like`."""
    degrees = on_device(angle, like)
    require_finite(degrees, name)
    if name == "elevation" and is_readable(degrees) and (degrees.abs() > 90).any():
        raise ValueError(f"expected an elevation of -90 to 90 degrees, but got {angle}")
    return for_each_item(degrees, batch, name)


def for_each_item(values: Tensor, batch: torch.Size, name: str, axes: int = 0) -> Tensor:
    """Broadcast all but the last `axes` axes of `values` to the batch shape, and merge them."""
    leading, kept = values.shape[: values.ndim - axes], values.shape[values.ndim - axes :]
    if len(leading) > len(batch) or any(a not in (1, b) for a, b in zip(leading[::-1], batch[::-1], strict=False)):
        raise ValueError(f"expected {name} with the batch shape {tuple(batch)}, but got {tuple(leading)}")
    return values.expand(batch + kept).reshape(batch.numel(), *kept)


def inside(lengths: Tensor, size: int) -> Tensor:
    """(batch, size): true at the positions before each of `lengths` (batch,)."""
    return torch.arange(size, device=lengths.device) < lengths[:, None]
