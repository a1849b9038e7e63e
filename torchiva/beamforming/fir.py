"""Filters with several taps in each bin, applied in the time domain, where they need little delay."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchiva.core.constants import kept


def kernel_spectrum(filters: Tensor, lookahead: int, size: int) -> Tensor:
    """Join the taps into one impulse response for each microphone, and return its transform of length `size`.

    Args:
        filters: Complex (batch, mic, tap, freq) on an STFT whose frames overlap by half, the newest tap first.
        lookahead: Samples of the future that the response may use, up to one hop. Its output is this late.

    Returns:
        (batch, mic, size // 2 + 1).
    """
    hop, lags = filters.shape[-1] - 1, torch.fft.irfft(filters)
    past, future = (half.flatten(-2) for half in (lags * _taper(lags, hop)).chunk(2, -1))
    kernel = pad(future, (0, hop)) + pad(past, (hop, 0))
    if lookahead < hop:
        onset = torch.linspace(0, 2, lookahead, dtype=lags.dtype, device=lags.device).clamp_max(1)
        kernel = kernel[..., hop - lookahead :] * pad(onset, (0, past.shape[-1]), value=1)
    return torch.fft.rfft(kernel, size)


def convolve_newest(samples: Tensor, kernels: Tensor, count: int) -> Tensor:
    """The last `count` outputs (batch, count), by overlap-save, summed over the microphones.

    `samples` and `kernels` are transforms (batch, mic, size // 2 + 1): of the newest samples, and of the filters.
    """
    return torch.fft.irfft((samples * kernels).sum(1))[:, -count:]


@kept
def _taper(like: Tensor, hop: int) -> Tensor:
    """A Hann window whose peak is at lag 0."""
    return torch.hann_window(2 * hop, dtype=like.dtype, device=like.device).roll(hop)
