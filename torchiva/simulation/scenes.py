"""Talkers and noise as an array hears them."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from scipy.fft import next_fast_len
from torch import Tensor

from torchiva.geometry.array import MicArray
from torchiva.simulation.noise import diffuse_noise, white_noise


@dataclass(frozen=True)
class Scene:
    """`images` (source, mic, time) holds each source as the microphones hear it; `noise` is (mic, time)."""

    images: Tensor
    noise: Tensor

    @property
    def mixture(self) -> Tensor:
        """The recording, (mic, time)."""
        return self.images.sum(0) + self.noise


def convolve(signals: Tensor, responses: Tensor) -> Tensor:
    """Filter `signals` (..., time) by `responses` (..., tap), broadcasting, and keep the signals' length."""
    size = next_fast_len(signals.shape[-1] + responses.shape[-1], real=True)
    return torch.fft.irfft(torch.fft.rfft(signals, size) * torch.fft.rfft(responses, size), size)[
        ..., : signals.shape[-1]
    ]


def render(
    sources: Tensor,
    responses: Tensor,
    array: MicArray,
    sample_rate: int,
    rng: np.random.Generator,
    *,
    sir: float | None = None,
    diffuse_snr: float = 30.0,
    sensor_snr: float = 40.0,
) -> Scene:
    """Play `sources` (source, time) through `responses` (source, mic, tap), and add white noise.

    Args:
        sir: The first source over all the others at the first microphone, in dB. If None, levels are left alone.
        diffuse_snr: All sources over the diffuse noise, in dB.
        sensor_snr: All sources over each microphone's own noise, in dB.
    """
    images = convolve(sources[:, None], responses)
    if sir is not None and len(images) > 1:
        images[1:] *= 10 ** (-sir / 20) * images[0, 0].std() / images[1:, 0].sum(0).std()
    diffuse = diffuse_noise(array, images.shape[-1], sample_rate, rng) * 10 ** (-diffuse_snr / 20)
    sensor = white_noise(rng, *images.shape[1:]) * 10 ** (-sensor_snr / 20)
    return Scene(images, (diffuse + sensor) * images[:, 0].sum(0).std())
