"""The stream's cost, its latency against its gain, and how it follows a scene that changes."""

import sys
from pathlib import Path

import numpy as np
import torch

from recipes.common import RATE, gain, keep, panels, report, speech_parser, table, talkers
from recipes.streaming.cost import capacity, endurance
from torchiva import Extractor, MicArray
from torchiva.metrics import ratio_db
from torchiva.simulation import Room
from torchiva.simulation.scenes import convolve

ARRAY, ROOM = MicArray.circular(4, 0.05), Room((6.5, 5.5, 3), 0.3, (3.1, 2.6, 1.2))
SECONDS, CHANGE, PAIRS, WINDOW = 12, 4, 12, RATE // 2


def heard(voices: torch.Tensor, azimuths: list[float]) -> torch.Tensor:
    """(pair, mic, time) of talkers 1.5 m away, who walk through `azimuths` from the change to the end."""
    responses = ROOM.responses(ARRAY, [ROOM.place(azimuth, 1.5) for azimuth in azimuths], RATE)
    progress = ((torch.arange(voices.shape[1]) / RATE - CHANGE) / (SECONDS - CHANGE)).clamp(0, 1) * (len(azimuths) - 1)
    shares = ((1 - (progress - index).abs()).clamp_min(0) for index in range(len(azimuths)))
    return sum(convolve((voices * share)[:, None], taps) for share, taps in zip(shares, responses, strict=True))


def with_noise(images: torch.Tensor) -> torch.Tensor:
    return images + 0.03 * images.std() * torch.randn_like(images)


def follow(mixture: torch.Tensor, aim, **settings) -> torch.Tensor:
    """`aim` maps seconds to an azimuth."""
    stream, parts = Extractor(ARRAY).stream(aim(0), **settings), []
    for index, chunk in enumerate(mixture.split(WINDOW // 2, -1)):
        stream.aim(aim(index * WINDOW / 2 / RATE))
        parts.append(stream.push(chunk))
    return torch.cat([*parts, stream.flush()], -1)


def changes(speech: Path) -> list[str]:
    first, second = talkers(speech, 2 * PAIRS, SECONDS + 1, np.random.default_rng(0))[:, RATE:].chunk(2)
    after, one, other = torch.arange(SECONDS * RATE) >= CHANGE * RATE, heard(first, [60]), heard(second, [130])
    walk = np.linspace(0, 30, 31)
    scenes = {  # the target, the rest, and the aim
        "The target starts": (heard(first * after, [60]), other, lambda _: 60),
        "Re-aimed at the other talker": (
            other.where(after, one),
            one.where(after, other),
            lambda t: 130 if t >= CHANGE else 60,
        ),
        "The target walks 30 degrees": (
            heard(first, 60 + walk),
            other,
            lambda t: np.interp(t, [CHANGE, SECONDS], [60, 90]),
        ),
        "The other walks 30 degrees": (one, heard(second, 130 + walk), lambda _: 60),
    }
    (figure, axes), rows = panels(2, 2, sharex=True, sharey=True), []
    for panel, (name, (target, rest, aim)) in zip(axes.flat, scenes.items(), strict=True):
        mixture = with_noise(target + rest)
        errors = (part - target[:, 0] for part in (mixture[:, 0], follow(mixture, aim)))
        curve = ratio_db(*(part.unflatten(-1, (-1, WINDOW)).transpose(0, 1).flatten(1) for part in errors))
        panel.plot((torch.arange(len(curve)) + 0.5) * WINDOW / RATE, curve, marker=".")
        panel.axvline(CHANGE, color="grey", linestyle="--")
        panel.set(title=name, xlabel="Time (s)", ylabel="SNR gain (dB)", ylim=(-3, 21))
        rows.append([name, f"{curve[2 * CHANGE + 2]:.1f}", f"{curve[-8:].mean():.1f}"])
    mixture, latencies = with_noise(one + other), (4, 8, 16, 32, 64, 128, 256, 1000)
    gains = [
        gain(follow(mixture, lambda _: 60, latency=ms / 1000), mixture[:, 0], one[:, 0]).mean() for ms in latencies
    ]
    return [
        "## Changes",
        f"The scene changes at {CHANGE} s. The gain is the fall in error energy, in windows of half a second.",
        table(["Change", "1 to 1.5 s later (dB)", "Last 4 s (dB)"], rows),
        keep(__file__, figure, "changes.png", "Gain over time"),
        "## Latency",
        table(["Latency (ms)", *latencies], [["SI-SDR gain from a cold start (dB)", *(f"{g:.1f}" for g in gains)]]),
    ]


def cost(speech: Path, python: str) -> list[str]:
    voices = talkers(speech, 2, SECONDS, np.random.default_rng(1))
    target = heard(voices[:1], [60])[0]
    mixture = with_noise(target + heard(voices[1:], [130])[0])
    return [*endurance(ARRAY, mixture, target[0], python), *capacity(ARRAY, mixture)]


if __name__ == "__main__":
    parser = speech_parser(__doc__)
    parser.add_argument("--python", default=sys.executable, help="runs the exported file; it needs no torch")
    args = parser.parse_args()
    torch.manual_seed(0)
    torch.set_num_threads(1)
    report(
        __file__,
        "# Streaming",
        f"`python -m recipes.streaming.run SPEECH`, with {PAIRS} pairs of LibriSpeech speakers that no network has "
        "heard. They stand 70 degrees apart and 1.5 m from a circle of 4 microphones with a radius of 5 cm, at an "
        "RT60 of 0.3 s and 30 dB SNR.",
        *cost(args.speech, args.python),
        *changes(args.speech),
    )
