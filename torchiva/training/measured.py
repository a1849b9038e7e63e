"""Rooms whose impulse responses a user has measured."""

from __future__ import annotations

import warnings
from pathlib import Path

import torch

from torchiva.geometry.array import MicArray
from torchiva.io.clip import find_clip
from torchiva.io.tables import parse_number
from torchiva.training.bank import SAMPLE_RATE, Place, Responses
from torchiva.training.files import held_out
from torchiva.training.sources import SUFFIXES, resample

DIRECT_SECONDS = 0.0025  # after each microphone's strongest arrival, which still count as the direct sound


def read_measured_rooms(folder: Path, array: MicArray) -> list[Responses]:
    """Each subfolder is a room, holding one multichannel response for each place, named by azimuth: `135.wav`."""
    rooms = []
    for room in sorted(path for path in folder.iterdir() if path.is_dir() and not path.name.startswith(".")):
        files = sorted(path for path in room.glob("[!.]*") if path.suffix.lower() in SUFFIXES)
        if len(files) < 2:
            raise ValueError(f"{room} needs responses from at least two directions, as files such as 135.wav")
        rooms.append(Responses(array.positions.float(), [_read_place(file, array) for file in files]))
    if not rooms:
        raise ValueError(f"{folder} has no subfolders; each measured room needs its own")
    return rooms


def split_rooms(rooms: list[Responses]) -> tuple[list[Responses], list[Responses]]:
    """For training and for validation."""
    if len(rooms) == 1:
        warnings.warn("there is one measured room, so validation hears the room that is trained on", stacklevel=1)
        return rooms, rooms
    kept = held_out(range(len(rooms)))
    return [room for index, room in enumerate(rooms) if index not in kept], [rooms[index] for index in kept]


def _read_place(file: Path, array: MicArray) -> Place:
    if (azimuth := parse_number(file.stem)) is None:
        raise ValueError(f"{file}: a response must be named by its azimuth in degrees, such as 135.wav")
    clip = find_clip([file], array, None)
    taps = clip.read(0, clip.frames)
    if not taps.any(1).all():
        raise ValueError(f"{file} is silent in one of its microphones")
    taps = resample(taps, round(clip.frames * SAMPLE_RATE / clip.sample_rate))
    is_direct = torch.arange(taps.shape[1]) <= taps.abs().argmax(1, keepdim=True) + DIRECT_SECONDS * SAMPLE_RATE
    return Place(taps[None], (taps * is_direct)[None], torch.tensor([[azimuth, 0.0]]))
