"""Dry signals for training scenes: synthesized voices and noises, or excerpts from a folder."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from scipy import fft
from scipy.signal import resample_poly
from torch import Tensor
from torch.nn.functional import interpolate, max_pool1d, pad

from torchiva.core.checks import require_finite
from torchiva.core.stft import STFT
from torchiva.io.audio import read_audio
from torchiva.simulation.noise import white_noise
from torchiva.training.bank import SAMPLE_RATE
from torchiva.training.files import check_all, held_out

Source = Callable[[int, np.random.Generator], Tensor]
"""Maps a length in samples to a signal (time,) of any level."""

SUFFIXES = (".wav", ".flac", ".ogg")
TRAINED_SHARE = 0.75  # of a folder's only file; the rest is for validation
PAUSE_FRAME, PAUSE_REACH = 320, 9  # samples in a frame, and frames kept on each side of a sound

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
    """Something that is not a voice: a steady or surging hiss, clatter, held tones, or music."""
    kind = rng.choice(["steady", "surging", "clatter", "tones", "music"])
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
    if kind == "music":
        spectrum = 0.02 * spectrum + _STFT(sum(_melody(samples, rng) for _ in range(rng.integers(1, 4))))  # type: ignore[arg-type]
    return _STFT.inverse(spectrum * random_colour(rng, _FREQUENCIES[:, 0])[:, None], samples)


def _melody(samples: int, rng: np.random.Generator) -> Tensor:
    """Notes of a scale, struck or bowed, with one instrument's partials. A bell's are not harmonic."""
    beat = int(SAMPLE_RATE * rng.uniform(0.12, 0.7))
    pitches = rng.uniform(60, 500) * 2 ** (rng.integers(0, 15, (samples // beat + 1, 1)) / 12)
    seconds = torch.arange(beat) / SAMPLE_RATE
    vibrato = rng.choice([0, 0.01]) * (2 * math.pi * 5.5 * seconds).sin() / (2 * math.pi * 5.5)
    envelope = (-seconds * rng.uniform(0, 14)).exp() * (seconds / rng.uniform(0.002, 0.06)).clamp_max(1)
    notes, stretch, slope = torch.zeros(len(pitches), beat), rng.choice([1, 1, 1.37]), rng.uniform(0.3, 1.5)
    for partial in range(1, 11):
        hertz = torch.from_numpy(pitches * partial**stretch).float()
        notes += (2 * math.pi * hertz * (seconds + vibrato)).sin() * (hertz < 7500) * rng.random() / partial**slope
    return (notes * envelope).flatten()[:samples]


def random_colour(rng: np.random.Generator, frequencies: Tensor) -> Tensor:
    """A smooth magnitude response (freq,), from white to brown."""
    ripple = smooth_random(rng, (1, 12), (1, len(frequencies)))[0]
    return (1 + frequencies / rng.uniform(60, 600)) ** -rng.uniform(0, 1.2) * 10 ** (0.15 * ripple)


def rfft(signal: Tensor, size: int) -> Tensor:
    """SciPy keeps its plans, and so is several times quicker than torch when sizes keep changing."""
    return torch.from_numpy(fft.rfft(signal.numpy(), size))


def irfft(spectrum: Tensor, size: int) -> Tensor:
    return torch.from_numpy(fft.irfft(spectrum.numpy(), size))


def resample(signal: Tensor, samples: int) -> Tensor:
    """Stretch (..., time) to this length, keeping the band that both rates hold."""
    return irfft(rfft(signal, signal.shape[-1]), samples) * (samples / signal.shape[-1])


class Sound(NamedTuple):
    """A file, or the part of it between two shares of its length."""

    path: Path
    start: float = 0.0
    stop: float = 1.0


@dataclass
class FolderSource:
    """Random excerpts at 16 kHz and unit power, played fast or slow. Short files are looped.

    Attributes:
        folders: The sounds of each. Every folder is drawn equally often, whatever its size.
        is_speech: Speech has its long pauses cut, and its speed changed by up to 12 %. Noise changes by up to 40 %.
    """

    folders: list[list[Sound]]
    is_speech: bool

    @classmethod
    def split(cls, folders: list[Path], is_speech: bool) -> tuple[FolderSource, FolderSource]:
        """Sources for training and for validation, which share no audio. A folder's only file is cut in two."""
        listed = [audio_files(folder) for folder in folders]
        kept = {path for files in listed for path in held_out(files)}
        training, validation = [], []
        for folder, files in zip(folders, listed, strict=True):
            if len(files) == 1:
                training.append([Sound(files[0], stop=TRAINED_SHARE)])
                validation.append([Sound(files[0], start=TRAINED_SHARE)])
            elif kept.issuperset(files):
                raise ValueError(f"every file under {folder} is kept for validation, as other folders hold them too")
            else:
                training.append([Sound(path) for path in files if path not in kept])
                validation.append([Sound(path) for path in held_out(files)])
        return cls(training, is_speech), cls(validation, is_speech)

    def __call__(self, samples: int, rng: np.random.Generator) -> Tensor:
        sounds = self.folders[rng.integers(len(self.folders))]
        sound = sounds[rng.integers(len(sounds))]
        signal = _read(sound.path, self.is_speech)
        signal = signal[int(sound.start * len(signal)) : int(sound.stop * len(signal))]
        speed = rng.uniform(0.88, 1.12) if self.is_speech else rng.uniform(0.6, 1.4)
        size = fft.next_fast_len(samples, real=True)
        span = fft.next_fast_len(round(size * speed), real=True)
        excerpt = signal[(torch.arange(span) + int(rng.integers(len(signal)))) % len(signal)]
        return resample(excerpt.float(), size)[:samples]


def check_folders(folders: list[Path], cache: Path) -> None:
    """Read every file, and name those that are damaged or silent."""
    for files in map(audio_files, dict.fromkeys(folders)):
        check_all(_first_channel, files, files, cache)


def audio_files(folder: Path) -> list[Path]:
    files = sorted(path for path in folder.rglob("[!.]*") if path.suffix.lower() in SUFFIXES)
    if not files:
        raise ValueError(f"found no WAV, FLAC or Ogg files under {folder}")
    return list(dict.fromkeys(path.resolve() for path in files))


def _first_channel(path: Path) -> tuple[Tensor, int]:
    waveform, rate = read_audio(path)
    require_finite(waveform[0], str(path))
    if not waveform[0].any():
        raise ValueError(f"{path} is empty or silent")
    return waveform[0], rate


@lru_cache(maxsize=2048)
def _read(path: Path, is_speech: bool) -> Tensor:
    """The first channel in half precision, without digital silence or, for speech, long pauses."""
    signal, rate = _first_channel(path)
    signal = torch.from_numpy(resample_poly(signal.numpy(), SAMPLE_RATE, rate))
    frames = pad(signal, (0, -len(signal) % PAUSE_FRAME)).view(-1, PAUSE_FRAME)
    power = frames.square().mean(1)
    nearby = max_pool1d(power[None], 2 * PAUSE_REACH + 1, 1, PAUSE_REACH)[0]
    signal = frames[nearby >= power.mean() * (0.02 if is_speech else 1e-6)].flatten()
    return (signal / signal.square().mean().sqrt()).half()
