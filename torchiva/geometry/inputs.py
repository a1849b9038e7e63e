"""Checks on a waveform and its angles, against an array."""

from __future__ import annotations

import torch
from torch import Tensor

from torchiva.core.checks import (
    Lengths,
    as_floating,
    flatten_batch,
    for_each_item,
    is_readable,
    require_finite,
    require_tensor,
)
from torchiva.core.constants import constant, on_device
from torchiva.geometry.ambisonics import virtual_microphones
from torchiva.geometry.array import MicArray


def check_array(array: MicArray) -> MicArray:
    if not isinstance(array, MicArray):
        raise TypeError(f"expected a MicArray, such as MicArray(positions), but got {type(array).__name__}")
    return array


def flatten_waveform(
    waveform: Tensor, array: MicArray, sample_rate: int, lengths: Lengths = None
) -> tuple[Tensor, Tensor | None]:
    """Check (..., channel, time), and return it as (batch, mic, time), zeroed beyond `lengths` (batch,)."""
    waveform = as_floating(waveform)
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
    return flatten_batch(virtual_microphones(flat, sample_rate), 2, ends) if array.is_ambisonic else (flat, ends)


def item_arrays(array: MicArray, positions: Tensor | None, batch: torch.Size) -> list[MicArray]:
    """`array` alone or, for `positions` (..., mic, 2 or 3), the array of each item in the batch."""
    if positions is None:
        return [array]
    require_tensor(positions, "positions")
    if positions.shape[-2:] not in ((len(array), 2), (len(array), 3)):
        raise ValueError(f"expected positions of shape (..., {len(array)}, 2 or 3), but got {tuple(positions.shape)}")
    items = [positions] if positions.ndim == 2 else for_each_item(positions, batch, "positions", axes=2)
    return [MicArray(item, front=array.front) for item in items]


def flatten_angle(angle: float | Tensor, batch: torch.Size, like: Tensor, name: str) -> Tensor:
    """Degrees, as a float or with the batch shape, to (batch,) with the precision and device of `like`."""
    degrees = on_device(angle, like)
    require_finite(degrees, name)
    if name == "elevation" and is_readable(degrees) and (degrees.abs() > 90).any():
        raise ValueError(f"expected an elevation of -90 to 90 degrees, but got {angle}")
    return for_each_item(degrees, batch, name)
