"""WPE on waveforms."""

from __future__ import annotations

from torch import Tensor

from torchiva.bss.wpe import WPE
from torchiva.checks import full_precision, inside
from torchiva.pilots.bands import pilot_stft
from torchiva.stft import STFT


def dereverberate(waveform: Tensor, sample_rate: int, lengths: Tensor | None = None) -> Tensor:
    """(batch, channel, time), zero beyond `lengths` (batch,), to the same with less reverberation after 32 ms."""
    short = pilot_stft(sample_rate)
    stft, samples = STFT(short.n_fft, short.hop // 2), waveform.shape[-1]
    with full_precision(waveform):
        clean = stft.inverse(
            WPE(delay=2)(stft(waveform), None if lengths is None else stft.frame_count(lengths)), samples
        )
    return clean if lengths is None else clean * inside(lengths, samples)[:, None]
