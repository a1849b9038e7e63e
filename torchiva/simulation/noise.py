"""Spatially diffuse noise."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from torchiva.core.stft import STFT
from torchiva.geometry.array import MicArray
from torchiva.geometry.steering import diffuse_coherence


def white_noise(rng: np.random.Generator, *shape: int) -> Tensor:
    """Gaussian samples of unit variance, in float32."""
    return torch.from_numpy(rng.standard_normal(shape, dtype=np.float32))


def diffuse_noise(array: MicArray, samples: int, sample_rate: int, rng: np.random.Generator) -> Tensor:
    """White noise (mic, samples) of unit variance that arrives equally from every direction."""
    return make_diffuse(white_noise(rng, len(array), samples), array.positions, sample_rate)


def make_diffuse(sources: Tensor, positions: Tensor, sample_rate: int) -> Tensor:
    """Mix unrelated `sources` (mic, time) of one spectrum into a diffuse field at `positions` (mic, 3).

    Each bin is mixed by the symmetric root of the field's coherence, which varies smoothly with frequency (Habets,
    Cohen and Gannot, 2008).
    """
    stft, positions = STFT(512, 256), positions.double()
    values, vectors = torch.linalg.eigh(diffuse_coherence(positions, stft.frequencies(sample_rate, positions)))
    root = (vectors * values.clamp_min(0).sqrt()[:, None]) @ vectors.mT
    independent = stft(sources)
    return stft.inverse(torch.einsum("fmn,nft->mft", root.to(independent.dtype), independent), sources.shape[-1])
