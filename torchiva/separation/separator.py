"""Every talker of a recording, with no direction given."""

from __future__ import annotations

from os import PathLike
from typing import NamedTuple

import torch
from torch import Tensor, nn

from torchiva.bss.auxiva import AuxIVA
from torchiva.bss.nmf import NMF
from torchiva.bss.rule import offset_bins
from torchiva.channels.judge import reference_channel
from torchiva.core.checks import check_sample_rate, check_waveform, flatten_batch, full_precision, require_finite
from torchiva.core.stft import STFT
from torchiva.extraction.extractor import Extractor
from torchiva.geometry.array import MicArray
from torchiva.localization.localizer import Localizer
from torchiva.networks.bands import mask_stft
from torchiva.networks.mask import MaskNetwork

LAPLACE_ITERATIONS, NMF_ITERATIONS = 15, 40


class Separated(NamedTuple):
    """`speech` (..., talker, time) and `azimuth` (..., talker) in degrees, which is NaN with no geometry.

    Items of a batch that have fewer talkers are filled with silence and NaN.
    """

    speech: Tensor
    azimuth: Tensor


class Separator(nn.Module):
    """Finds the talkers and extracts each. With no `array` it separates blindly, which is far weaker.

    Args:
        weights: Those of `Extractor`.
    """

    def __init__(
        self,
        array: MicArray | None,
        sample_rate: int = 16000,
        weights: str | PathLike[str] | MaskNetwork | None = None,
    ) -> None:
        super().__init__()
        self.array, self.sample_rate = array, check_sample_rate(sample_rate)
        if array is not None:
            self.extractor = Extractor(array, sample_rate, weights)
            self.localizer = Localizer(array, sample_rate, self.extractor.network)

    def forward(self, waveform: Tensor, n_sources: int | None = None) -> Separated:
        """Separate `waveform` (..., channel, time). Without `n_sources`, which needs an array, they are counted."""
        if self.array is None:
            speech = _separate_blindly(waveform, self.sample_rate, n_sources)
            return Separated(speech, speech.new_full(speech.shape[:-1], torch.nan))
        azimuth = self.localizer.locate(waveform, n_sources)
        talkers = [
            self.extractor(waveform, each.nan_to_num()) * each.isfinite()[..., None] for each in azimuth.unbind(-1)
        ]
        return Separated(torch.stack(talkers, -2) if talkers else waveform[..., :0, :], azimuth)


def _separate_blindly(waveform: Tensor, sample_rate: int, n_sources: int | None) -> Tensor:
    """ILRMA on each bin's strongest principal components, so that no output is spent on noise.

    The Laplace model goes first, since it is less apt to swap the talkers in part of the band.
    """
    flat, _ = flatten_batch(check_waveform(waveform, 2), 2, None)
    require_finite(flat, "the waveform")
    if n_sources is None:
        raise ValueError("with no array the talkers cannot be counted: give their number")
    rough, fine = AuxIVA(LAPLACE_ITERATIONS, update="ip2"), AuxIVA(NMF_ITERATIONS, n_sources, NMF())
    frame = 4 * mask_stft(sample_rate).n_fft  # 256 ms
    with full_precision(flat):
        level = flat.detach().abs().sum((1, 2), keepdim=True) / max(1, flat.shape[-1]) + 1e-30
        x = (stft := STFT(frame, frame // 4))(flat / level).transpose(1, 2)
        covariance = (x @ x.mH).detach()
        components = torch.linalg.eigh(covariance).eigenvectors[..., -max(2, n_sources) :]
        y = fine(rough((components.mH @ x).transpose(1, 2)))
        reference = reference_channel(covariance[:, offset_bins(x.shape[1]) :].sum(1))
        heard = x[torch.arange(len(x), device=x.device), :, reference][:, None]
        scale = (heard * y.conj()).sum(-1, keepdim=True) / ((y * y.conj()).real.sum(-1, keepdim=True) + 1e-20)
        speech = stft.inverse(y * scale, flat.shape[-1]) * level
    return speech.reshape(waveform.shape[:-2] + speech.shape[1:]).to(waveform.dtype)
