"""WPE on waveforms."""

from __future__ import annotations

from torch import Tensor

from torchiva.bss.wpe import WPE
from torchiva.core.checks import Lengths, check_sample_rate, check_waveform, flatten_batch, inside
from torchiva.core.precision import full_precision
from torchiva.core.stft import STFT, mask_stft


def dereverberate(waveform: Tensor, sample_rate: int = 16000, lengths: Lengths = None) -> Tensor:
    """`waveform` (..., channel, time) with less of the reverberation that comes over about 32 ms late.

    >>> import torch
    >>> dereverberate(torch.randn(4, 8000)).shape
    torch.Size([4, 8000])
    """
    short = mask_stft(check_sample_rate(sample_rate))
    stft, (flat, ends) = STFT(short.n_fft, short.hop // 2), flatten_batch(check_waveform(waveform, 1), 2, lengths)
    with full_precision(flat):
        x = WPE(delay=2)(stft(flat), None if ends is None else stft.frame_count(ends))
        clean = stft.inverse(x, flat.shape[-1])
    if ends is not None:
        clean = clean * inside(ends, flat.shape[-1])[:, None]
    return clean.reshape(waveform.shape).to(waveform.dtype)
