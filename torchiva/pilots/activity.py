"""When a source speaks: activities (..., frame) from 0 to 1, the `p_i[n]` of thesis 4.1."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor

from torchiva.core.stft import STFT
from torchiva.geometry.steering import angle_between


def oracle_activity(target: Tensor, rest: Tensor | None = None, threshold_db: float = -40.0) -> Tensor:
    """1 where the clean `target` (..., freq, frame) is within `threshold_db` of its loudest frame (thesis 4.3).

    With the spectrogram of the `rest` of the mixture, the target must also be the louder, which works far better.
    """
    energy = target.abs().square().sum(-2)
    active = energy > energy.amax(-1, keepdim=True) * 10 ** (threshold_db / 10)
    if rest is not None:
        active = active & (energy > rest.abs().square().sum(-2))
    return active.to(energy.dtype)


def region_activity(posterior: Tensor, azimuths: Tensor, azimuth: float | Tensor, width: float = 5.0) -> Tensor:
    """The probability of a talker within `width` degrees of `azimuth` (...), the region of interest of thesis 4.2.

    `posterior` is (..., direction, frame) over `azimuths` (direction,). The nearest direction always counts.
    """
    gap = angle_between(azimuths, torch.as_tensor(azimuth, device=azimuths.device)[..., None])
    region = gap <= gap.amin(-1, keepdim=True).clamp_min(width)
    return (posterior * region[..., None]).sum(-2).clamp_max(1)


def soft_activation(probability: Tensor, threshold: float = 0.5) -> Tensor:
    """The probability where it reaches `threshold`, and 0 elsewhere (thesis 4.6)."""
    return probability * (probability >= threshold)


def hard_activation(probability: Tensor, threshold: float = 0.5) -> Tensor:
    """1 where the probability reaches `threshold`, and 0 elsewhere (thesis 4.7).

    A step has no useful gradient, so this passes gradients straight through, as if it were the identity.
    """
    return (probability >= threshold) + (probability - probability.detach())


def time_marks(spans: Iterable[tuple[float, float]], stft: STFT, sample_rate: int, frames: int) -> Tensor:
    """(frames,): 1 for frames whose centre lies in any of the (start, end) `spans`, in seconds.

    >>> time_marks([(0.03, 0.07)], STFT(512, 256), 16000, 6)
    tensor([0., 0., 1., 1., 1., 0.])
    """
    centres = (torch.arange(1, frames + 1) * stft.hop - stft.n_fft / 2) / sample_rate
    active = torch.zeros(frames)
    for start, end in spans:
        if not start <= end:
            raise ValueError(f"a time mark must not end before it starts, but got ({start}, {end})")
        active[(centres >= start) & (centres <= end)] = 1
    return active
