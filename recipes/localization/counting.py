"""Counting people among noise sources, and telling close ones apart."""

from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch

from recipes.common import RATE, talkers
from recipes.localization.clips import Clip, spread
from recipes.stage import BOARDS, Stage, at_level, audio_files, excerpt
from torchiva import MicArray

SECONDS = 6
SMALL_CIRCLE = MicArray.circular(4, 0.0325)


def scene(array: MicArray, azimuths: list[float], speech: Path, noises: list[Path], rng: np.random.Generator) -> Clip:
    """People within 3 dB of each other, each for over half the time, and `noises` 0 to 10 dB below them."""
    stage, samples = Stage.random(array, rng), SECONDS * RATE
    mixture = at_level(stage.background(samples), -25)
    for azimuth, said in zip(azimuths, talkers(speech, len(azimuths), SECONDS, rng) if azimuths else (), strict=True):
        start, span = rng.integers(samples * 2 // 5), samples * 3 // 5
        turn = stage.play(said[:span].numpy(), stage.point(azimuth, rng.uniform(0.8, 2), rng.uniform(1.05, 1.3)))
        mixture[:, start : start + span] += at_level(turn, rng.uniform(-1.5, 1.5))
    for file in noises:
        place = stage.point(rng.uniform(0, 360), rng.uniform(1, 2.2), rng.uniform(0.3, 1.8))
        mixture += at_level(stage.play(excerpt(file, samples, rng), place, is_person=False), rng.uniform(-10, 0))
    return Clip(stage.array, torch.from_numpy(0.03 * mixture).float(), azimuths)


def among_noise(speech: Path, noise: Path, count: int, people: Callable[[int], int], seed: int) -> Iterator[Clip]:
    """On a board, with one or two noise sources, and people at least 25 degrees apart."""
    for index in range(count):
        rng = np.random.default_rng([seed, index])
        azimuths = spread(people(index), 0, 360, 25, rng) if people(index) else []
        noises = list(rng.choice(audio_files(noise), rng.integers(1, 3)))
        yield scene(MicArray.preset(BOARDS[index % len(BOARDS)]), azimuths, speech, noises, rng)


def pairs(speech: Path, gap: float, count: int) -> Iterator[Clip]:
    for index in range(count):
        rng = np.random.default_rng([3, index])
        yield scene(SMALL_CIRCLE, [azimuth := rng.uniform(0, 330), azimuth + gap], speech, [], rng)
