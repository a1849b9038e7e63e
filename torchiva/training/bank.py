"""The rooms that training scenes are played in: a cached bank of simulated ones, and any measured ones."""

from __future__ import annotations

import hashlib
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from tqdm import tqdm

from torchiva.geometry.array import MicArray
from torchiva.io.audio import read_audio
from torchiva.io.files import atomic_path
from torchiva.simulation import Room, random_array, random_room

SAMPLE_RATE = 16_000
PLACES = 6  # source positions in each simulated room
# Room k has MICROPHONE_COUNTS[k % 24] microphones, so a batch can draw rooms of one count without opening any.
MICROPHONE_COUNTS = (4, 2, 3, 4, 6, 8, 4, 2, 5, 4, 7, 8, 4, 3, 6, 4, 2, 12, 4, 5, 6, 4, 8, 16)


class Responses(NamedTuple):
    """One room: `taps` (place, mic, tap), `positions` (mic, 3), and `angles` (place, 2) as azimuth and elevation."""

    taps: Tensor
    positions: Tensor
    angles: Tensor


class RoomBank:
    """Simulated rooms, each in its own file under `cache`, so building can be stopped and resumed.

    Args:
        size: Number of rooms.
        array: Used in every room if given. Otherwise each room has a random one.
        longest_rt60: In seconds.
        highest: The greatest elevation of a source, in degrees.
    """

    def __init__(
        self,
        cache: Path,
        size: int,
        seed: int,
        array: MicArray | None = None,
        longest_rt60: float = 0.9,
        highest: float = 55.0,
    ) -> None:
        self.size, self.seed, self.array, self.longest_rt60 = size, seed, array, longest_rt60
        self.highest = highest
        self.folder = cache / hashlib.sha256(f"{seed} {array} {longest_rt60} {highest}".encode()).hexdigest()[:12]

    def build(self) -> None:
        """Simulate the rooms that are not cached yet."""
        self.folder.mkdir(parents=True, exist_ok=True)
        missing = [index for index in range(self.size) if not self._path(index).exists()]
        for index in tqdm(missing, "Simulating rooms", disable=not missing):
            with atomic_path(self._path(index)) as path:
                save_file(self._simulate(index)._asdict(), path)

    def draw(self, turn: int, rng: np.random.Generator) -> Responses:
        """A random room. Draws with the same `turn` have the same number of microphones."""
        index = rng.choice(range(turn % min(self.size, len(MICROPHONE_COUNTS)), self.size, len(MICROPHONE_COUNTS)))
        return Responses(**{name: tensor.float() for name, tensor in load_file(self._path(index)).items()})

    def _path(self, index: int) -> Path:
        return self.folder / f"{index}.safetensors"

    def _simulate(self, index: int) -> Responses:
        rng = np.random.default_rng([self.seed, index])
        array = self.array or random_array(MICROPHONE_COUNTS[index % len(MICROPHONE_COUNTS)], rng)
        specular = rng.random() < 0.3  # pure image method; the rest have a diffuse tail
        room = random_room(rng, (0.12, min(0.55 if specular or rng.random() < 0.4 else 2, self.longest_rt60)))
        highest = min(self.highest, rng.choice([15, 90], p=[0.65, 0.35]))
        places = [_random_place(room, highest, rng) for _ in range(PLACES)]
        taps = room.responses(array, [room.place(*place) for place in places], SAMPLE_RATE, None if specular else rng)
        angles = torch.tensor([(azimuth, elevation) for azimuth, _, elevation in places])
        return Responses((taps / taps.abs().max()).half().contiguous(), array.positions.float(), angles)


def _random_place(room: Room, highest: float, rng: np.random.Generator) -> tuple[float, float, float]:
    while True:
        place = rng.uniform(0, 360), rng.uniform(0.5, 2.8), rng.uniform(-8, highest)
        if room.contains(room.place(*place), margin=0.2):
            return place


def read_measured_rooms(folder: Path, array: MicArray) -> list[Responses]:
    """Each subfolder is a room, holding one multichannel response for each place, named by azimuth: `135.wav`."""
    rooms = []
    for room in sorted(path for path in folder.iterdir() if path.is_dir()):
        files = sorted(room.glob("*.wav"))
        if len(files) < 2:
            raise ValueError(f"{room} needs responses from at least two directions, as files such as 135.wav")
        taps = [_read_response(file, array).T for file in files]
        angles = torch.tensor([(_azimuth_in_name(file), 0) for file in files])
        rooms.append(Responses(torch.nn.utils.rnn.pad_sequence(taps).permute(1, 2, 0), array.positions.float(), angles))
    if not rooms:
        raise ValueError(f"{folder} has no subfolders; each measured room needs its own")
    return rooms


def _read_response(file: Path, array: MicArray) -> Tensor:
    taps, rate = read_audio(file)
    if (len(taps), rate) != (len(array), SAMPLE_RATE):
        raise ValueError(f"{file}: expected {len(array)} channels at {SAMPLE_RATE} Hz, but got {len(taps)} at {rate}")
    return taps


def _azimuth_in_name(file: Path) -> float:
    try:
        return float(file.stem)
    except ValueError as error:
        raise ValueError(f"{file}: a response must be named by its azimuth in degrees, such as 135.wav") from error
