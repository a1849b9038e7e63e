"""The rooms that training scenes are played in: a cached bank of simulated ones."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from tqdm import tqdm

from torchiva.geometry.array import MicArray
from torchiva.io.files import atomic_path
from torchiva.simulation import Room, arrivals, random_array, random_room

SAMPLE_RATE = 16_000
LAYOUT = 2  # of the cached files
PLACES = 8  # in each simulated room. The first is a walk, and the others are seats.
SWAY_POINTS, SWAY = 3, 0.015  # responses around a seat, and the spread of each coordinate in metres
WALK_POINTS, WALK_STEP = 16, 3.0  # responses along the walk, and the degrees between them
DIRECT_TAPS = 192
# Degrees of the sources in a room: level with the array, around a table, anywhere above, and under a ceiling
ELEVATIONS, ELEVATION_ODDS = ((-8.0, 15.0), (0.0, 40.0), (-8.0, 90.0), (-90.0, -12.0)), (0.3, 0.35, 0.2, 0.15)
# Room k has MICROPHONE_COUNTS[k % 24] microphones, so a batch can draw rooms of one count without opening any.
MICROPHONE_COUNTS = (4, 2, 3, 4, 6, 8, 4, 2, 3, 4, 7, 8, 4, 3, 6, 4, 7, 12, 4, 5, 6, 4, 3, 16)


class Place(NamedTuple):
    """Responses (point, mic, tap) from points that lie close together: all `taps`, and the `direct` sound alone.

    `angles` (point, 2) are azimuths and elevations. Cross-fading between the points makes a source move.
    """

    taps: Tensor
    direct: Tensor
    angles: Tensor


class Responses(NamedTuple):
    """One room, heard by microphones at `positions` (mic, 3)."""

    positions: Tensor
    places: list[Place]


@dataclass(frozen=True)
class RoomBank:
    """Simulated rooms, each in its own file under `cache`, so building can be stopped and resumed.

    Attributes:
        size: Number of rooms.
        array: Used in every room if given. Otherwise each room has a random one, at times on a rigid sphere.
        longest_rt60: In seconds.
        highest: How far above or below the array a source may be, in degrees.
    """

    cache: Path
    size: int
    seed: int
    array: MicArray | None = None
    longest_rt60: float = 0.9
    highest: float = 85.0

    def build(self) -> None:
        """Simulate the rooms that are not cached yet."""
        self._path(0).parent.mkdir(parents=True, exist_ok=True)
        missing = [index for index in range(self.size) if not self._path(index).exists()]
        for index in tqdm(missing, "Simulating rooms", disable=not missing):
            positions, places = self._simulate(index)
            parts = {f"{k} {name}": part for k, place in enumerate(places) for name, part in place._asdict().items()}
            with atomic_path(self._path(index)) as path:
                save_file({"positions": positions, **parts}, path)

    def draw(self, turn: int, rng: np.random.Generator) -> Responses:
        """A random room. Draws with the same `turn` have the same number of microphones."""
        index = rng.choice(range(turn % min(self.size, len(MICROPHONE_COUNTS)), self.size, len(MICROPHONE_COUNTS)))
        parts = load_file(self._path(index))
        places = [Place(*(parts[f"{k} {name}"] for name in Place._fields)) for k in range(PLACES)]
        return Responses(parts["positions"], places)

    def _path(self, index: int) -> Path:
        settings = f"{LAYOUT} {self.seed} {self.array} {self.longest_rt60} {self.highest}"
        return self.cache / hashlib.sha256(settings.encode()).hexdigest()[:12] / f"{index}.safetensors"

    def _simulate(self, index: int) -> Responses:
        rng = np.random.default_rng([self.seed, index])
        count = MICROPHONE_COUNTS[index % len(MICROPHONE_COUNTS)]
        rigid = self.array is None and rng.random() < 0.14
        array = self.array or (MicArray.circular(count, rng.uniform(0.03, 0.1)) if rigid else random_array(count, rng))
        microphones = (array.positions - array.positions.mean(0)).numpy()
        room = random_room(rng, (0.12, min(0.6 if rng.random() < 0.6 else 2, self.longest_rt60)))
        size, centre = np.array(room.size), np.array(room.centre)
        low, high = ELEVATIONS[rng.choice(len(ELEVATIONS), p=ELEVATION_ODDS)]
        low, high = max(low, -self.highest), min(max(high, -self.highest / 2), self.highest)
        if high < 0:  # on the ceiling
            centre[2] = size[2] - rng.uniform(0.15, 0.5)
            room = replace(room, centre=tuple(centre))
        mixing = 0.2 if rng.random() < 0.2 else rng.uniform(0.04, 0.09)
        acoustics = arrivals.shoebox(size, centre, room.rt60, mixing, rng)
        free_air = acoustics.direct_only(DIRECT_TAPS / SAMPLE_RATE)
        places: list[Place] = []
        for number in range(PLACES):
            neighbour = float(places[-1].angles[0, 0]) if number > 1 and rng.random() < 0.25 else None
            points, angles = _random_points(room, (low, high), number == 0, neighbour, rng)
            look = centre - points[0] + rng.normal(0, 0.6, 3) * np.linalg.norm(centre - points[0]) * [1, 1, 0.3]
            facing = look / np.linalg.norm(look) * rng.uniform(0.1, 0.4) * (rng.random() < 0.65)
            taps, direct = (
                arrivals.responses(each, microphones, points, SAMPLE_RATE, facing=facing, rigid=rigid, aligned=True)
                for each in (acoustics, free_air)
            )
            halves = (torch.from_numpy(part / abs(taps).max()).half() for part in (taps, direct[..., :DIRECT_TAPS]))
            places.append(Place(next(halves).contiguous(), next(halves).contiguous(), torch.tensor(angles).float()))
        return Responses(array.positions.float(), places)


def _random_points(
    room: Room, elevations: tuple[float, float], walk: bool, neighbour: float | None, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """The points (point, 3) of a walk or of a seat, and their angles (point, 2). `neighbour` is an azimuth."""
    while True:
        azimuth = rng.uniform(0, 360) if neighbour is None else neighbour + rng.choice([-1, 1]) * rng.uniform(10, 28)
        distance, elevation = 0.3 + 2.9 * rng.beta(1.6, 2.4), rng.uniform(*elevations)
        turns = WALK_STEP * np.arange(WALK_POINTS) if walk else np.zeros(SWAY_POINTS)
        points = np.array([room.place(azimuth + turn, distance, elevation) for turn in turns])
        if room.contains(points, margin=0.12):
            sway = rng.normal(0, SWAY, points.shape) * (not walk)
            return points + sway - sway.mean(0), np.stack([azimuth + turns, elevation + 0 * turns], 1)
