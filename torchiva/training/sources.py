"""Dry signals for training scenes: synthesized voices and noises, or excerpts from a folder."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate

from torchiva.core.stft import STFT
from torchiva.io.audio import read_audio
from torchiva.simulation.noise import white_noise
from torchiva.training.bank import SAMPLE_RATE

Source = Callable[[int, np.random.Generator], Tensor]
"""Maps a length in samples to a signal (time,) of any level."""

_STFT = STFT(512, 256)
_FREQUENCIES = _STFT.frequencies(SAMPLE_RATE, torch.empty(0))[:, None]


def smooth_random(rng: np.random.Generator, knots: tuple[int, int], size: tuple[int, int]) -> Tensor:
    """A random surface of this `size`, linear between standard normal `knots`."""
    return interpolate(white_noise(rng, 1, 1, *knots), size, mode="bilinear", align_corners=True)[0, 0]


def synthetic_voice(samples: int, rng: np.random.Generator) -> Tensor:
    """Noise with the coarse structure of speech: a wandering pitch, moving resonances, syllables and pauses."""
    seconds = samples / SAMPLE_RATE
    wander = smooth_random(rng, (1, 2 + int(seconds * rng.uniform(3, 7))), (1, samples))[0]
    pitch = rng.uniform(85, 250) * (wander * rng.uniform(0.06, 0.2)).exp()
    phase = (pitch.double() / SAMPLE_RATE).cumsum(0).frac().float() * 2 * math.pi + 1e-3
    pulses = ((SAMPLE_RATE / 2 / float(pitch.max()) // 1 + 0.5) * phase).sin() / (phase / 2).sin() - 1
    voiced, breath = _STFT(torch.stack([pulses / pulses.std(), white_noise(rng, samples)]))

    def contour(per_second: float, rows: int = 1) -> Tensor:
        size = (len(voiced) if rows > 1 else 1, voiced.shape[1])
        return smooth_random(rng, (rows, 2 + int(seconds * per_second)), size)

    hiss = (4 * contour(9) - 3).sigmoid()
    vowel = (voiced + breath * (0.04 + _FREQUENCIES / rng.uniform(4000, 12_000))) * (1 - hiss)
    vowel = vowel / (1 + (_FREQUENCIES / rng.uniform(350, 900)) ** rng.uniform(1.2, 2))
    fricative = breath * hiss * rng.uniform(0.02, 0.15) * (_FREQUENCIES / 4000).clamp_max(1)
    decibels = 7 * contour(8, rows=24) + 4 * contour(0, rows=16) + 5 * contour(10) + 2 * contour(1)
    gate = (5 * contour(9) + 4).sigmoid() * (10 * contour(1.5) + rng.uniform(4, 12)).sigmoid() + 2e-3
    high_pass = _FREQUENCIES**2 / (_FREQUENCIES**2 + 80**2)
    return _STFT.inverse((vowel + fricative) * 10 ** (decibels / 20) * gate * high_pass, samples)


def synthetic_noise(samples: int, rng: np.random.Generator) -> Tensor:
    """Something that is not a voice: a steady or surging hiss, clatter, or held tones."""
    kind = rng.choice(["steady", "surging", "clatter", "tones"])
    spectrum = _STFT(white_noise(rng, samples))
    bins, frames = spectrum.shape
    if kind == "surging":
        spectrum = spectrum * 10 ** (0.4 * smooth_random(rng, (4, 2 + frames // 30), (bins, frames)))
    if kind == "clatter":
        hits = torch.from_numpy(rng.random(frames) < 0.04) * white_noise(rng, frames).exp()
        ring = np.convolve(hits, rng.uniform(0.3, 0.85) ** np.arange(16))[:frames]
        spectrum = spectrum * (torch.from_numpy(ring).float() + 0.01)
    if kind == "tones":
        notes = torch.from_numpy(rng.uniform(50, 700, (3, rng.integers(1, 12))))
        phase = 2 * math.pi * interpolate(notes[None], samples)[0].cumsum(-1).div(SAMPLE_RATE).frac().float()
        tones = sum(rng.random() * (harmonic * phase).sin().sum(0) for harmonic in range(1, 7))
        spectrum = 0.05 * spectrum + _STFT(torch.as_tensor(tones))
    return _STFT.inverse(spectrum * random_colour(rng, _FREQUENCIES[:, 0])[:, None], samples)


def random_colour(rng: np.random.Generator, frequencies: Tensor) -> Tensor:
    """A smooth magnitude response (freq,), from white to brown."""
    ripple = smooth_random(rng, (1, 12), (1, len(frequencies)))[0]
    return (1 + frequencies / rng.uniform(60, 600)) ** -rng.uniform(0, 1.2) * 10 ** (0.15 * ripple)


class FolderSource:
    """Random excerpts of WAV and FLAC files, at 16 kHz, played up to 12 % fast or slow. Short files are looped."""

    def __init__(self, files: list[Path]) -> None:
        self.files = files

    @classmethod
    def split(cls, folder: Path) -> tuple[FolderSource, FolderSource]:
        """Sources for training and, from every sixteenth file under `folder`, for validation."""
        files = sorted(path for path in folder.rglob("[!.]*") if path.suffix.lower() in (".wav", ".flac"))
        if not files:
            raise ValueError(f"found no WAV or FLAC files under {folder}")
        held_out = files[15::16]
        return cls(sorted(set(files) - set(held_out))), cls(held_out or files)

    def __call__(self, samples: int, rng: np.random.Generator) -> Tensor:
        signal, rate = _read_first_channel(self.files[rng.integers(len(self.files))])
        span = round(samples * rate / SAMPLE_RATE * rng.integers(44, 57) / 50)
        excerpt = signal[(torch.arange(span) + int(rng.integers(len(signal)))) % len(signal)]
        return torch.fft.irfft(torch.fft.rfft(excerpt), samples)


@lru_cache(maxsize=256)
def _read_first_channel(path: Path) -> tuple[Tensor, int]:
    waveform, rate = read_audio(path)
    if not waveform[0].any():
        raise ValueError(f"{path} is empty or silent")
    return waveform[0].clone(), rate
