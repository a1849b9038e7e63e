"""Where the microphones are."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchiva.core.checks import MAX_MICROPHONES, check_sample_rate, check_waveform, require_finite
from torchiva.core.constants import constant, on_device
from torchiva.core.spans import Audio
from torchiva.geometry.ambisonics import POSITIONS as VIRTUAL_POSITIONS
from torchiva.geometry.grid import DirectionGrid
from torchiva.geometry.steering import angle_between, distances, steering_vectors, unit_vector
from torchiva.io.presets import PRESETS

MIN_SPACING = 1e-3  # metres
MAX_APERTURE = 3.0  # metres
COARSENESS = 1.7  # of the grid on which an elevation is searched for


class MicArray:
    """Where the microphones are, in channel order.

    Args:
        positions: (mic, 2) or (mic, 3) in metres, about any origin. A `Parameter`, or a tensor that requires gradients,
            is read anew in each call and gets gradients. Its first values fix `size`, and whether this is a line, a
            plane or a solid.
        channels: For a device that records more than its microphones: the channel (from 0) that holds each one.
        channel_count: How many channels that device records. Recordings with this many are cut down to `channels`.
        front: (3,), the way that a line or a plane faces. It cannot tell the two sides apart, and reports this one.

    Attributes:
        learned: That tensor, or None for a fixed array.
        size: Metres across.
        is_ambisonic: Whether recordings are first-order AmbiX, from which the microphones are derived.
        is_line: Whether the microphones are collinear. Such an array hears only the angle from its axis.
        axis_azimuth: For a line, the azimuth along which it lies, from 0 up to 180 degrees. It is 180 more if the
            line faces the other way, so that its front is always anticlockwise from there.

    >>> MicArray([[0, 0], [0.05, 0]]).positions.shape
    torch.Size([2, 3])
    """

    def __init__(
        self,
        positions: Sequence[Sequence[float]] | np.ndarray | Tensor,
        channels: Sequence[int] | None = None,
        channel_count: int | None = None,
        front: Sequence[float] | None = None,
    ) -> None:
        self.learned: Tensor | None = None
        if isinstance(positions, Tensor):
            self.learned = positions if positions.requires_grad or isinstance(positions, nn.Parameter) else None
            positions = positions.detach().cpu().double().numpy()
        try:
            points = torch.from_numpy(np.array(positions, dtype=np.float64))
        except (TypeError, ValueError) as error:
            raise ValueError("positions must be rows of 2 or 3 numbers, one row for each microphone") from error
        _check_positions(points)
        self._positions = _in_space(points)
        centred = self.positions - self.positions.mean(0)
        self._centred, extents = tuple(map(tuple, centred.tolist())), torch.linalg.svdvals(centred)
        self.is_line = bool(extents[1] < 0.02 * extents[0])
        x, y, _ = (self.positions[-1] - self.positions[0]).tolist()
        self.axis_azimuth = round(math.degrees(math.atan2(y, x)), 6) % 180
        self.front = None if front is None else tuple(map(float, front))
        if self.front and math.sin(math.atan2(self.front[1], self.front[0]) - math.radians(self.axis_azimuth)) < -0.1:
            self.axis_azimuth += 180
        self.is_ambisonic = False
        self._derive()
        self.channels = list(range(len(points)) if channels is None else channels)
        self.channel_count = len(points) if channel_count is None else channel_count
        if len(self.channels) != len(points) or len(
            set(self.channels) & set(range(min(self.channel_count, 1024)))
        ) != len(points):
            raise ValueError(
                f"expected {len(points)} different channels from 0 to {self.channel_count - 1}, got {self.channels}"
            )

    @property
    def positions(self) -> Tensor:
        """(mic, 3) in float64 on the CPU, as they are now. Do not change them: make another array."""
        return self._positions if self.learned is None else _in_space(self.learned.detach().cpu().double())

    def _derive(self) -> None:
        self.size = float(distances(self._positions).max())
        self.grid, self.coarse_grid = _grids(tuple(map(tuple, self._positions.tolist())), self.front)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if not name.endswith("grid")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "positions" in state:  # as version 0.2.0 stored them
            state["_positions"] = state.pop("positions")
        vars(self).update({"front": None, "is_ambisonic": False, "learned": None} | state)
        self._derive()

    @classmethod
    def linear(cls, count: int, spacing: float) -> MicArray:
        """A line along +x, centred on the origin, with `spacing` metres between neighbours. Broadside is 90."""
        _check_layout(count, spacing, "spacing")
        return cls([[(index - (count - 1) / 2) * spacing, 0] for index in range(count)])

    @classmethod
    def circular(cls, count: int, radius: float) -> MicArray:
        """A horizontal circle of `radius` metres. The first microphone is on +x and the rest follow anticlockwise."""
        _check_layout(count, radius, "radius")
        turns = 2 * np.pi * np.arange(count) / count
        return cls(radius * np.stack([np.cos(turns), np.sin(turns)], 1))

    @classmethod
    def ambix(cls) -> MicArray:
        """First-order ambisonics in the order W, Y, Z, X. The front is azimuth 0, and outputs are as W hears them."""
        array = cls(VIRTUAL_POSITIONS)
        array.is_ambisonic = True
        return array

    @classmethod
    def from_file(cls, path: str | PathLike[str]) -> MicArray:
        """Read a table of `x y` or `x y z` rows, JSON, Acoular XML, or an ODAS configuration."""
        from torchiva.io.array_files import read_description  # the parsers load only when a file is read

        try:
            return cls(*read_description(Path(path)))
        except (ValueError, TypeError) as error:
            raise ValueError(f"{path}: {error}") from error

    @classmethod
    def preset(cls, name: str) -> MicArray:
        """A board by name, such as "respeaker-usb", with its channel map."""
        if name.lower() not in PRESETS:
            raise ValueError(f"there is no preset {name!r}: choose from {', '.join(PRESETS)}")
        return cls(*PRESETS[name.lower()])

    @classmethod
    def estimate(cls, waveform: Tensor, sample_rate: int) -> MicArray:
        """The array that recorded `waveform` (channel, time), up to a turn and a mirror image.

        It needs 2 to 16 microphones on one clock, and a few seconds of speech. If it fails, a ValueError says why.
        """
        from torchiva.geometry.estimation import estimate_positions  # it loads the channel stage

        if (waveform := check_waveform(waveform, 2)).ndim != 2:
            raise ValueError(f"expected one recording of shape (channel, time), but got {tuple(waveform.shape)}")
        require_finite(waveform, "the waveform")
        return cls(estimate_positions(Audio.of(waveform), check_sample_rate(sample_rate)).positions)

    def microphones_only(self) -> MicArray:
        """The same array for microphones that have been picked, or derived, already."""
        return MicArray(self.positions, front=self.front)

    def at(self, learned: Tensor) -> MicArray:
        """This array, reading its positions from another tensor. Nothing is checked or derived again."""
        twin = object.__new__(MicArray)
        vars(twin).update(vars(self), learned=learned)
        return twin

    def detach(self) -> MicArray:
        """This array where it is now, with no gradients."""
        return self if self.learned is None else self.at(self.learned.detach().clone())

    def in_front(self, azimuth: Tensor) -> Tensor:
        """A line hears a direction and its mirror image alike, so both become the one anticlockwise from its axis."""
        return self.axis_azimuth + angle_between(azimuth, self.axis_azimuth) if self.is_line else azimuth

    def centred(self, like: Tensor) -> Tensor:
        """The positions (batch, mic, 3) about their mean, with the batch size, precision and device of `like`."""
        if self.learned is None:
            return constant(like, self._centred).expand(len(like), -1, -1)
        points = _in_space(self.learned.to(like))
        return (points - points.mean(0)).expand(len(like), -1, -1)

    def channels_in(self, count: int) -> list[int] | None:
        """Which channels of a recording that has `count` hold the microphones, or None if it does not fit."""
        if count == self.channel_count:
            return self.channels
        return list(range(count)) if count == len(self) else None

    def steering(self, frequencies: Tensor, azimuth: float | Tensor, elevation: float | Tensor = 0.0) -> Tensor:
        """Steering vectors (..., freq, mic) for angles (...) in degrees, at `frequencies` (freq,) in hertz."""
        like = frequencies.new_empty(1, dtype=torch.result_type(frequencies, 1.0))
        angles = (on_device(angle, like) for angle in (azimuth, elevation))
        return steering_vectors(self.centred(like)[0], unit_vector(*angles)[..., None, :], frequencies)[..., 0, :]

    def __len__(self) -> int:
        return len(self.channels)

    def __repr__(self) -> str:
        return f"MicArray({self.positions.round(decimals=6).tolist()})"


torch.serialization.add_safe_globals([MicArray])  # so that a checkpoint that holds one loads


@lru_cache(maxsize=256)
def _grids(positions: tuple, front: tuple[float, ...] | None) -> tuple[DirectionGrid, DirectionGrid]:
    """Equal arrays share a grid, and so its copies on each device."""
    with torch.inference_mode(False), torch.device("cpu"):
        return DirectionGrid.of(torch.tensor(positions), front), DirectionGrid.of(
            torch.tensor(positions), front, COARSENESS
        )


def _in_space(points: Tensor) -> Tensor:
    """(mic, 2) or (mic, 3) to (mic, 3)."""
    return nn.functional.pad(points, (0, 3 - points.shape[1]))


def _check_count(count: int) -> None:
    if not 2 <= count <= MAX_MICROPHONES:
        raise ValueError(f"an array needs 2 to {MAX_MICROPHONES} microphones, but got {count}")


def _check_layout(count: int, size: float, name: str) -> None:
    _check_count(count)
    if not size > 0:
        raise ValueError(f"{name} must be a positive number of metres, but got {size}")


def _check_positions(points: Tensor) -> None:
    if points.ndim != 2 or points.shape[1] not in (2, 3):
        raise ValueError(f"expected positions of shape (mic, 2) or (mic, 3), but got {tuple(points.shape)}")
    _check_count(len(points))
    if not points.isfinite().all():
        raise ValueError("positions hold NaN or infinite values")
    gaps = distances(points)
    if gaps.max() > MAX_APERTURE:
        raise ValueError(
            f"the array is {gaps.max():g} m across, and the limit is {MAX_APERTURE:g} m: "
            "positions must be in metres, not millimetres or centimetres"
        )
    first, second = divmod(int(gaps.fill_diagonal_(math.inf).argmin()), len(points))
    if gaps[first, second] < MIN_SPACING:
        raise ValueError(
            f"microphones {first + 1} and {second + 1} (counting from 1) are at the same point, or under 1 mm apart"
        )
