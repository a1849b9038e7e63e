"""Simulated meetings, with the truth about who spoke when."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from recipes.common import RATE
from recipes.stage import BOARDS, Stage, at_level, audio_files, excerpt
from torchiva import MicArray
from torchiva.core.spans import even_parts, joined, runs
from torchiva.io.audio import read_audio

KINDS = ("table", "close seats", "ceiling", "walker", "machine")
FRAME = RATE // 50
TAIL = RATE // 2  # of reverberation after each turn


class Meeting(NamedTuple):
    """`mixture` (mic, time), each talker's `voices` (talker, time) at the first microphone, and their `turns`."""

    kind: str
    array: MicArray
    mixture: torch.Tensor
    voices: torch.Tensor
    turns: list[tuple[int, int, int]]  # talker, start and stop
    said: list[np.ndarray]  # the dry speech of each turn


def turns_of(file: Path, rng: np.random.Generator) -> list[np.ndarray]:
    """A speaker's phrases, of up to 5 s, and one single word."""
    speech = read_audio(file)[0][0]
    power = speech[: len(speech) // FRAME * FRAME].view(-1, FRAME).square().mean(1)
    phrases = [part for span in joined(runs(power > power.mean() / 80), 12) for part in even_parts(*span, 250)]
    peak = int(power[10:-10].argmax()) + 10
    spans = [*(span for span in phrases if span[1] - span[0] > 25), (peak - 10, peak + 10)]
    turns = [(speech[start * FRAME : stop * FRAME] / speech.std()).numpy() for start, stop in spans]
    return [turn * np.minimum(1, np.minimum(np.arange(len(turn)), np.arange(len(turn))[::-1]) / 200) for turn in turns]


def meeting(speech: Path, noise: Path, seed: int, talkers: int | None = None, board: str | None = None) -> Meeting:
    """3 to 8 people. One is 9 dB quieter than the rest, one may speak only once, and half the turns overlap."""
    rng, kind = np.random.default_rng([seed, 15]), KINDS[seed % len(KINDS)]
    stage = Stage.random(MicArray.preset(board or BOARDS[rng.integers(len(BOARDS))]), rng, kind == "ceiling")
    count = talkers or int(rng.integers(5, 9) if kind == "close seats" else rng.integers(3, 6))
    gap, arc = 17 if kind == "close seats" else 28, 220 if kind == "walker" else 360
    first = rng.uniform(0, 360)
    azimuths = first + np.cumsum(gap + rng.dirichlet(np.full(count, 0.6)) * (arc - gap * count))
    seats = [stage.point(azimuth, rng.uniform(0.75, 1.9), rng.uniform(1.05, 1.3)) for azimuth in azimuths]
    turns = [turns_of(file, rng) for file in rng.choice(audio_files(speech), count, replace=False)]
    if rng.random() < 0.5:
        turns[1] = [max(turns[1], key=len)[: 2 * RATE]]

    script, now, free = [], RATE, [0] * count
    queue = [(talker, turn) for talker, own in enumerate(turns) for turn in own]
    for talker, turn in (queue[index] for index in rng.permutation(len(queue))):
        start = max(now + int(RATE * rng.uniform(*((-2, -0.2) if rng.random() < 0.5 else (0.1, 1.4)))), free[talker], 0)
        now, free[talker] = max(now, start + len(turn)), start + len(turn) + RATE
        script.append((talker, start, turn))

    samples, pace = now + RATE, rng.uniform(20, 45) * RATE
    images = np.zeros((count, len(stage.array), samples), np.float32)
    for talker, start, turn in script:
        path = seats[talker] + rng.normal(0, 0.03, 3)
        if kind == "walker" and talker == count - 1:
            times = np.linspace(start, start + len(turn), 12)
            path = stage.point(first + 300 + 48 * np.sin(2 * np.pi * times / pace), 1.9, 1.6)
        images[talker, :, start : start + len(turn) + TAIL] += stage.play(np.pad(turn, (0, TAIL)), path)
    for talker, image in enumerate(images):
        share = sum(len(turn) for turn in turns[talker]) / samples
        image[:] = at_level(image, 10 * np.log10(share) + (rng.uniform(-3, 3) if talker else -9))
    hum = excerpt(rng.choice(audio_files(noise)), samples, rng)
    machine = stage.play(hum, stage.point(rng.uniform(0, 360), 2.2, 0.9), is_person=False)
    rest = at_level(machine, -11 if kind == "machine" else -22) + at_level(stage.background(samples), -27)
    mixture, voices = (torch.from_numpy(0.03 * part).float() for part in (images.sum(0) + rest, images[:, 0]))
    marks = [(talker, start, start + len(turn)) for talker, start, turn in script]
    return Meeting(kind, stage.array, mixture, voices, marks, [turn for *_, turn in script])
