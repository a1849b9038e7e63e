"""What is timed, and how."""

import time
from functools import cache

import numpy as np
import torch

from recipes.common import RATE, demo_talkers
from torchiva import STFT, MicArray
from torchiva.simulation import Room, Scene, render

LEVEL = 1.0  # high enough that no peer's fixed epsilon matters
SHORT, LONG = STFT(512, 256), STFT(2048, 512)


@cache
def make_scene(mics: int, seconds: float, array: MicArray | None = None) -> tuple[MicArray, Scene]:
    array, room = array or MicArray.linear(mics, 0.08), Room((7.5, 5.5, 3), 0.15)
    responses = room.responses(array, [room.place(60, 1.5), room.place(130, 1.5)], RATE)
    return array, render(LEVEL * demo_talkers(seconds), responses, array, RATE, np.random.default_rng(0), sir=0)


def best_time(call, repeats: int = 7) -> float:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        call()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return min(times)
