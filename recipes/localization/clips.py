"""Clips with known directions."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from recipes.common import RATE, talkers
from torchiva import MicArray
from torchiva.io.audio import read_audio
from torchiva.simulation import random_array, random_room, render

LINE = MicArray.linear(4, 0.08)
BOARD = MicArray(0.02285 * np.array([[1, 1], [-1, 1], [-1, -1], [1, -1]]))
SECONDS = 6


class Clip(NamedTuple):
    array: MicArray
    waveform: torch.Tensor
    azimuths: list[float]


def spread(count: int, low: float, high: float, gap: float, rng: np.random.Generator) -> list[float]:
    while True:
        azimuths = np.sort(rng.uniform(low, high, count))
        if np.diff([*azimuths, azimuths[0] + 360]).min() >= gap:
            return rng.permutation(azimuths).tolist()


def in_a_room(array, azimuths, highest, voices, snr, rng) -> torch.Tensor:
    """Talkers 1 to 2 m away, raised by up to `highest` degrees, at an RT60 of 0.2 to 0.6 s."""
    while True:
        room = random_room(rng, (0.2, 0.6))
        places = [room.place(azimuth, rng.uniform(1, 2), rng.uniform(0, highest)) for azimuth in azimuths]
        if room.contains(np.array(places), 0.3):
            responses = room.responses(array, places, RATE)
            return render(voices, responses, array, RATE, rng, diffuse_snr=snr + 3, sensor_snr=snr + 3).mixture


def line_blocks(speech: Path, rooms: int, rng: np.random.Generator) -> Iterator[Clip]:
    """Blocks of 0.8 s in which both of two talkers speak, on the CNN's own grid and array, at 30 dB SNR."""
    for _ in range(rooms):
        azimuths = [5 * round(azimuth / 5) for azimuth in spread(2, 15, 165, 25, rng)]
        voices, size = talkers(speech, 2, 8, rng), int(0.8 * RATE)
        blocks = in_a_room(LINE, azimuths, 0, voices, 30, rng).split(size, -1)
        speaking = voices.unfold(-1, size, size).std(-1).amin(0) > 0.4
        yield from (Clip(LINE, block, azimuths) for block, both in zip(blocks, speaking, strict=True) if both)


def random_arrays(speech: Path, count: int, rng: np.random.Generator) -> Iterator[Clip]:
    """1 to 3 talkers at least 30 degrees apart, on 4 to 8 microphones, at 15 to 30 dB SNR. Some are raised."""
    for index in range(count):
        array, sources = random_array(int(rng.integers(4, 9)), rng), 1 + index % 3
        azimuths = spread(sources, *((20, 160) if array.is_line else (0, 360)), 30, rng)
        highest = 0 if array.is_line else rng.choice([10, 45])
        voices = talkers(speech, sources, SECONDS, rng)
        yield Clip(array, in_a_room(array, azimuths, highest, voices, rng.uniform(15, 30), rng), azimuths)


def measured_pairs(folder: Path, subsets: list[slice]) -> Iterator[tuple[MicArray, torch.Tensor, list[float]]]:
    """The REVERB 2014 responses (source, mic, tap) and their azimuths, for some `subsets` of its 8 microphones."""
    for first in sorted(folder.glob("*AnglA.wav")):
        responses = torch.stack([read_audio(Path(str(first).replace("AnglA", n)))[0] for n in ("AnglA", "AnglB")])
        for mics in subsets:
            yield MicArray(MicArray.circular(8, 0.1).positions[mics]), responses[:, mics], [45, 135]


def measured_rooms(speech: Path, folder: Path, rng: np.random.Generator) -> Iterator[Clip]:
    for array, responses, azimuths in measured_pairs(folder, [slice(0, 8), slice(0, 8, 2), slice(1, 8, 2)] * 2):
        yield Clip(array, render(talkers(speech, 2, SECONDS, rng), responses, array, RATE, rng).mixture, azimuths)


def recordings(folder: Path) -> Iterator[Clip]:
    """A real board. The file names give the azimuths."""
    for file in sorted(folder.glob("*.wav")):
        yield Clip(BOARD, read_audio(file)[0], [float(found) for found in re.findall(r"_(\d+)(?=_|$)", file.stem)])
