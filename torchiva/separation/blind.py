"""Separation that needs no geometry and no network, only the number of talkers. It is far weaker."""

from __future__ import annotations

from torch import Tensor

from torchiva.beamforming.wiener import matching_scale
from torchiva.bss.auxiva import AuxIVA
from torchiva.bss.nmf import NMF
from torchiva.channels.repair import repair
from torchiva.core.precision import full_precision
from torchiva.core.stft import STFT, mask_stft
from torchiva.primitives import eigenvectors

LAPLACE_ITERATIONS, NMF_ITERATIONS = 15, 40
MOST_SAMPLES = 40_000_000  # times channels, as the whole recording is held


def require_short(channels: int, samples: int, sample_rate: int) -> None:
    if channels * samples > MOST_SAMPLES:
        seconds = MOST_SAMPLES // (channels * sample_rate)
        raise ValueError(f"blind separation takes up to {seconds} s of this recording: cut it, or give the array")


def separate_blindly(waveform: Tensor, sample_rate: int, n_sources: int) -> Tensor:
    """(channel, time) to (source, time), by ILRMA on each bin's strongest principal components.

    So no output is spent on noise. The Laplace model goes first, since it is less apt to swap the talkers in part of
    the band.
    """
    require_short(len(waveform), waveform.shape[1], sample_rate)
    rough, fine = AuxIVA(LAPLACE_ITERATIONS, update="ip2"), AuxIVA(NMF_ITERATIONS, n_sources, NMF())
    frame = 4 * mask_stft(sample_rate).n_fft  # 256 ms
    stft, samples = STFT(frame, frame // 4), waveform.shape[1]
    repaired = repair(waveform[None] if samples else waveform.new_zeros(1, len(waveform), 1), None, sample_rate)
    with full_precision(waveform):
        x = stft(repaired.waveform)
        by_bin = x.transpose(1, 2)
        components = eigenvectors((by_bin @ by_bin.mH).detach())[..., -max(2, n_sources) :]
        y = fine(rough((components.mH @ by_bin).transpose(1, 2)))
        y = y * matching_scale(y, repaired.channels.of_reference(x)[:, None], 1e-20)
        return (stft.inverse(y, samples) * repaired.peak[..., None])[0]
