"""Suites of 10 s scenes with one target, from still and clean to moving and noisy."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from recipes.common import RATE, talkers
from recipes.localization.clips import measured_pairs
from recipes.stage import BOARDS, Stage, at_level, audio_files, excerpt
from torchiva import MicArray
from torchiva.simulation import render
from torchiva.simulation.noise import make_diffuse

SECONDS, SCENES = 10, 12
SIMULATED = ("Seated", "Noisy", "Steep", "Walking")


class Scene(NamedTuple):
    """The target's `image` (mic, time), its `direct` sound at the first microphone, and what it `said`."""

    array: MicArray
    azimuth: float
    mixture: torch.Tensor
    image: torch.Tensor
    direct: torch.Tensor | None = None
    said: torch.Tensor | None = None
    follow: bool = False


def measured(speech: Path, rirs: Path, rng: np.random.Generator) -> Iterator[Scene]:
    """Two talkers in the rooms of REVERB 2014, on 4 and 8 microphones."""
    for index, (array, responses, azimuths) in enumerate(measured_pairs(rirs, [slice(0, 8, 2), slice(0, 8)])):
        said, order = talkers(speech, 2, SECONDS, rng), [1, 0] if index % 4 in (1, 2) else [0, 1]
        scene = render(said, responses[order], array, RATE, rng, sir=0, diffuse_snr=40, sensor_snr=30)
        yield Scene(array, azimuths[order[0]], scene.mixture, scene.images[0], said=said[0])


def simulated(suite: str, speech: Path, noise: Path, seed: int) -> Scene:
    rng, samples = np.random.default_rng([seed, SIMULATED.index(suite)]), SECONDS * RATE
    stage = Stage.random(MicArray.preset(BOARDS[seed % len(BOARDS)]), rng, on_ceiling=suite == "Steep")
    azimuth, side = rng.uniform(0, 360), rng.choice([-1, 1])
    others = azimuth + side * np.array([rng.uniform(30, 130), -rng.uniform(30, 130)])[: (1, 2, 1)[seed % 3]]
    paths = [stage.point(each, rng.uniform(0.8, 2), rng.uniform(1.05, 1.3)) for each in (azimuth, *others)]
    if suite == "Steep":
        paths = [stage.point(azimuth, rng.uniform(0.3, 1), 1.2), stage.point(azimuth + rng.uniform(80, 280), 2.2, 1.6)]
    if suite == "Walking":
        route = azimuth + side * np.cumsum(np.r_[0, rng.uniform(0, 2.4, 10).repeat(10)]) * rng.uniform(0.5, 1.3)
        behind = route - side * rng.uniform(45, 100) if seed % 2 else azimuth - side * rng.uniform(40, 150)
        paths = [stage.point(each, rng.uniform(1.2, 2), 1.55) for each in (route, behind)]
    paths = paths[: 1 + seed % 2] if suite == "Noisy" else paths
    said = talkers(speech, len(paths), SECONDS, rng).numpy()
    image, direct = stage.play(said[0], paths[0], with_direct=True)
    gain = 1 / image[0].std()
    rest = at_level(stage.background(samples), -26)
    for dry, path in zip(said[1:], paths[1:], strict=True):
        rest += at_level(stage.play(dry, path), rng.uniform(-2, 2))
    if suite == "Noisy":
        near, around = rng.choice(audio_files(noise), 2)
        rest += at_level(stage.play(excerpt(near, samples, rng), stage.point(azimuth + 150, 1.6, 1), False), -3)
        sounds = torch.from_numpy(np.array([excerpt(around, samples, rng) for _ in rest]))
        rest += at_level(make_diffuse(sounds, stage.array.positions, RATE).numpy(), -4)
    parts = (
        torch.from_numpy(0.03 * part).float() for part in (gain * image + rest, gain * image, gain * direct, said[0])
    )
    return Scene(stage.array, azimuth + rng.uniform(-4, 4), *parts, follow=suite == "Walking")
