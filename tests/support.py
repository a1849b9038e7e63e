"""Signals and comparisons that several test files use."""

import numpy as np
import soundfile
import torch

from torchiva import MicArray
from torchiva.cli import main
from torchiva.cli.demo import CLIP, MICROPHONES
from torchiva.io.audio import read_audio
from torchiva.metrics import si_sdr
from torchiva.simulation import Room, arrivals, diffuse_noise
from torchiva.simulation.noise import white_noise
from torchiva.simulation.scenes import convolve

RATE = 16_000
LINE = MicArray.linear(4, 0.08)
LINE_SPEC = "linear:4:0.08"
BOARD = MicArray.circular(4, 0.05)
BOARD_SPEC = "circular:4:0.05"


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


def heard(sources, array, places, rt60=0.4, height=0.8, seed=0, rigid=False, levelled=True):
    """Each of `sources` (source, time) as (source, mic, time) in a room, with a little noise in the first.

    `places` are azimuths, distances and elevations. If `levelled`, all are equally loud while they sound.
    """
    room, rng = Room((6.5, 5.5, 3), rt60, (3.1, 2.7, height)), np.random.default_rng(seed)
    acoustics = arrivals.shoebox(np.array(room.size), np.array(room.centre), rt60, 0.06, rng)
    microphones, points = (
        (array.positions - array.positions.mean(0)).numpy(),
        np.array([room.place(*each) for each in places]),
    )
    taps = arrivals.responses(acoustics, microphones, points, RATE, rigid=rigid, aligned=True)
    images = convolve(sources[:, None], torch.from_numpy(taps))
    levels = (images[:, 0].square().sum(1) / (sources != 0).sum(1)).sqrt()
    images *= 0.03 / (levels[:, None, None] if levelled else levels[-1])
    images[0] += 0.001 * diffuse_noise(array, images.shape[-1], RATE, rng) + 0.0003 * white_noise(
        rng, *images.shape[1:]
    )
    return images


def through(stream, waveform, sizes=RATE):
    return torch.cat([*map(stream.push, waveform.split(sizes, -1)), stream.flush()], -1).cpu()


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
