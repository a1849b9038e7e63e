"""Rooms whose impulse responses a user has measured."""

from __future__ import annotations

from pathlib import Path

import torch

from torchiva.geometry.array import MicArray
from torchiva.io.audio import read_audio
from torchiva.training.bank import SAMPLE_RATE, Place, Responses
from torchiva.training.sources import resample

DIRECT_SECONDS = 0.0025  # after each microphone's strongest arrival, which still count as the direct sound


def read_measured_rooms(folder: Path, array: MicArray) -> list[Responses]:
    """Each subfolder is a room, holding one multichannel response for each place, named by azimuth: `135.wav`."""
    rooms = []
    for room in sorted(path for path in folder.iterdir() if path.is_dir()):
        files = sorted(room.glob("*.wav"))
        if len(files) < 2:
            raise ValueError(f"{room} needs responses from at least two directions, as files such as 135.wav")
        rooms.append(Responses(array.positions.float(), [_read_place(file, array) for file in files]))
    if not rooms:
        raise ValueError(f"{folder} has no subfolders; each measured room needs its own")
    return rooms


def _read_place(file: Path, array: MicArray) -> Place:
    try:
        azimuth = float(file.stem)
    except ValueError as error:
        raise ValueError(f"{file}: a response must be named by its azimuth in degrees, such as 135.wav") from error
    taps, rate = read_audio(file)
    if len(taps) != len(array):
        raise ValueError(f"{file}: expected {len(array)} channels, but got {len(taps)}")
    taps = resample(taps, round(taps.shape[1] * SAMPLE_RATE / rate))
    is_direct = torch.arange(taps.shape[1]) <= taps.abs().argmax(1, keepdim=True) + DIRECT_SECONDS * SAMPLE_RATE
    return Place(taps[None], (taps * is_direct)[None], torch.tensor([[azimuth, 0.0]]))
