"""Signals and comparisons that several test files use."""

import numpy as np
import soundfile
import torch

from torchiva import MicArray
from torchiva.cli import main
from torchiva.cli.demo import CLIP, MICROPHONES
from torchiva.io.audio import read_audio
from torchiva.metrics import si_sdr

RATE = 16_000
LINE = MicArray.linear(4, 0.08)
LINE_SPEC = "linear:4:0.08"


def voices(seconds):
    """The demo's two voices, (2, time), at unit power."""
    speech = read_audio(CLIP)[0][MICROPHONES:, RATE // 5 : 6 * RATE]
    return speech.repeat(1, int(seconds) // 5 + 1)[:, : int(seconds * RATE)] / speech.std(1, keepdim=True)


def plane_wave(signal, positions, azimuth, rate=RATE, elevation=0):
    """(mic, time), made without the library's steering code. A microphone nearer the source hears it earlier."""
    azimuth, elevation = np.radians(azimuth), np.radians(elevation)
    towards = np.array([np.cos(azimuth) * np.cos(elevation), np.sin(azimuth) * np.cos(elevation), np.sin(elevation)])
    delays = -(positions.numpy() @ towards) / 343
    shifts = np.exp(-2j * np.pi * np.outer(delays, np.fft.rfftfreq(len(signal), 1 / rate)))
    return torch.from_numpy(np.fft.irfft(np.fft.rfft(signal.numpy()) * shifts, len(signal))).float()


def sparse_mixture(mics=3, bins=9, frames=120, dtype=torch.complex128, seed=0):
    """A mixture (mic, freq, frame) of sources with their own courses in time, and those sources at microphone 0."""
    generator = torch.Generator().manual_seed(seed)
    envelopes = torch.randn(mics, 1, frames, generator=generator).exp()
    sources = envelopes * torch.randn(mics, bins, frames, dtype=dtype, generator=generator)
    mixing = torch.eye(mics) + 0.5 * torch.randn(bins, mics, mics, dtype=dtype, generator=generator)
    return torch.einsum("fms,sft->mft", mixing, sources), mixing[:, 0].T[..., None] * sources


def error(actual, expected):
    """The size of the difference, relative to `expected`."""
    assert actual.shape == expected.shape
    actual, expected = actual.detach().cpu(), expected.detach().cpu()
    return float(torch.linalg.vector_norm(actual - expected) / torch.linalg.vector_norm(expected))


def gain(output, mixture, target):
    """SI-SDR over the first microphone's, in dB."""
    output, mixture, target = (signal.detach().cpu().float() for signal in (output, mixture, target))
    return float(si_sdr(output, target) - si_sdr(mixture[0], target))


def write(path, waveform, rate=RATE, subtype="FLOAT", **settings):
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, waveform.T.numpy(), rate, subtype, **settings)
    return path


def run(*arguments):
    """The command's exit status."""
    try:
        main([str(argument) for argument in arguments])
    except SystemExit as stop:
        return stop.code
    return 0
