"""The stream's cost, its latency against its gain, and how it follows a scene that changes."""

import time
from pathlib import Path

import numpy as np
import torch

from recipes.common import RATE, gain, keep, machine, panels, report, speech_parser, table, talkers
from torchiva import Extractor, MicArray
from torchiva.metrics import ratio_db, si_sdr
from torchiva.simulation import Room
from torchiva.simulation.scenes import convolve

ARRAY, ROOM = MicArray.circular(4, 0.05), Room((6.5, 5.5, 3), 0.3, (3.1, 2.6, 1.2))
SECONDS, CHANGE, PAIRS, WINDOW, CHUNK = 12, 4, 12, RATE // 2, 256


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


def resident_megabytes() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096 / 2**20


def endurance(speech: Path) -> list[str]:
    voices = talkers(speech, 2, SECONDS, np.random.default_rng(1))
    target = heard(voices[:1], [60])[0]
    chunks = with_noise(target + heard(voices[1:], [130])[0]).split(CHUNK, -1)
    stream, rows = Extractor(ARRAY).stream(60), []
    for minute in range(1, 61):
        times, parts = [], []
        for chunk in chunks * (60 // SECONDS):
            start = time.perf_counter()
            parts.append(stream.push(0 * chunk if 30 < minute <= 35 else chunk))
            times.append(time.perf_counter() - start)
        if minute in (2, 30, 36, 60):
            quality = si_sdr(torch.cat(parts)[stream.latency :][: target.shape[1]], target[0])
            timing = f"{sum(times) / 60:.1%}", f"{1000 * np.percentile(times, 99):.1f}"
            rows.append([minute, *timing, f"{resident_megabytes():.0f}", f"{quality:.1f}"])
    header = [
        "Minute",
        "Share of one core",
        "99th-percentile `push` (ms)",
        "Memory (MB)",
        f"SI-SDR, first {SECONDS} s (dB)",
    ]
    return ["## An hour in chunks of 16 ms", f"On {machine()}. Minutes 31 to 35 are zeros.", table(header, rows)]


if __name__ == "__main__":
    speech = speech_parser(__doc__).parse_args().speech
    torch.manual_seed(0)
    torch.set_num_threads(1)
    report(
        __file__,
        "# Streaming",
        f"`python -m recipes.streaming.run SPEECH`, with {PAIRS} pairs of LibriSpeech speakers that no network has "
        "heard. They stand 70 degrees apart and 1.5 m from a circle of 4 microphones with a radius of 5 cm, at an "
        "RT60 of 0.3 s and 30 dB SNR.",
        *endurance(speech),
        *changes(speech),
    )
