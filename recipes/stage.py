"""A room in which people sway, walk and face somewhere, among recorded noise."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from scipy.signal import oaconvolve

from recipes.common import RATE
from torchiva import MicArray
from torchiva.io.audio import read_audio
from torchiva.simulation import Room, arrivals
from torchiva.simulation.noise import make_diffuse
from torchiva.training.sources import SUFFIXES, resample

BOARDS = ("libricss", "respeaker-usb", "matrix-voice", "respeaker-6", "respeaker-4")
STEP = 0.02  # metres of movement between two impulse responses


def audio_files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.suffix in SUFFIXES)


def excerpt(file: Path, samples: int, rng: np.random.Generator) -> np.ndarray:
    """From a random place, looped, at 16 kHz and unit power."""
    sound, rate = read_audio(file)
    sound = resample(sound[0], sound.shape[1] * RATE // rate).numpy()
    return np.resize(np.roll(sound, rng.integers(len(sound))), samples) / sound.std()


def at_level(image: np.ndarray, decibels: float) -> np.ndarray:
    """(mic, time), with this level at the first microphone."""
    return image * (10 ** (decibels / 20) / (image[0].std() + 1e-12))


@dataclass
class Stage:
    array: MicArray
    room: Room
    acoustics: arrivals.Acoustics
    rng: np.random.Generator

    @classmethod
    def random(cls, array: MicArray, rng: np.random.Generator, on_ceiling: bool = False) -> "Stage":
        """A room 6 to 9 m long, with an RT60 of 0.25 to 0.65 s, and the array on a table or under the ceiling."""
        size = rng.uniform([6, 5.2, 2.7], [9, 7, 3.5])
        centre = np.array([*size[:2] / 2 + rng.uniform(-0.3, 0.3, 2), size[2] - 0.3 if on_ceiling else 0.78])
        room = Room(tuple(size), rng.uniform(0.25, 0.65), tuple(centre))
        return cls(array.microphones_only(), room, arrivals.shoebox(size, centre, room.rt60, 0.07, rng), rng)

    def point(self, azimuth, distance: float, height: float) -> np.ndarray:
        """(..., 3), at this distance along the floor and this height above it."""
        turn = np.radians(azimuth)
        offsets = np.stack([distance * np.cos(turn), distance * np.sin(turn), height + 0 * turn], -1)
        return offsets + np.array([*self.room.centre[:2], 0])

    def play(self, dry: np.ndarray, path: np.ndarray, is_person: bool = True, with_direct: bool = False):
        """(mic, time): `dry` (time,) along `path` (point, 3). A person also sways, and looks past the array.

        `with_direct` gives the direct sound (time,) at the first microphone too.
        """
        path, facing = np.atleast_2d(path), None
        if is_person:
            turns = 2 + len(dry) // RATE
            path = _stretch(path, max(turns, len(path))) + _stretch(
                self.rng.normal(0, 0.012, (turns, 3)), max(turns, len(path))
            )
            look = self.room.centre - path.mean(0)
            look = look / np.linalg.norm(look) + self.rng.normal(0, 0.5, 3) * [1, 1, 0.2]
            facing = 0.3 * look / np.linalg.norm(look)
        count = 1 + int(np.linalg.norm(np.diff(path, axis=0), axis=1).sum() / STEP)
        microphones = (self.array.positions - self.array.positions.mean(0)).numpy()
        points = _stretch(path, count)
        taps, direct = (
            arrivals.responses(each, microphones, points, RATE, facing=facing, aligned=True)
            for each in (self.acoustics, self.acoustics.direct_only(self.acoustics.seconds))
        )
        taps = np.concatenate([taps, direct[:, : int(with_direct)]], 1)
        heard = np.zeros((taps.shape[1], len(dry) + taps.shape[-1]), np.float32)
        progress = np.linspace(0, count - 1, len(dry))
        for index, response in enumerate(taps):
            start, stop = np.searchsorted(progress, [index - 1, index + 1])
            part = (dry[start:stop] * (1 - abs(progress[start:stop] - index))).astype(np.float32)
            heard[:, start : stop + taps.shape[-1] - 1] += oaconvolve(part[None], response, axes=1)
        return (heard[:-1, : len(dry)], heard[-1, : len(dry)]) if with_direct else heard[:, : len(dry)]

    def background(self, samples: int) -> np.ndarray:
        """(mic, time) of unit power: a diffuse rumble, and the microphones' own hiss."""
        white = self.rng.standard_normal((2, len(self.array), samples), np.float32)
        rumble = torch.from_numpy(oaconvolve(white[0], 0.9 ** np.arange(60, dtype=np.float32)[None], "same", axes=1))
        return at_level(make_diffuse(rumble, self.array.positions, RATE).numpy() + 0.6 * white[1], 0)


def _stretch(points: np.ndarray, count: int) -> np.ndarray:
    places = np.linspace(0, len(points) - 1, count)
    return np.stack([np.interp(places, np.arange(len(points)), axis) for axis in points.T], 1)
