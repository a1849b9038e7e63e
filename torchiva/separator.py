"""Every talker of a recording, with no direction given."""

from __future__ import annotations

from os import PathLike
from typing import NamedTuple

import torch
from torch import Tensor, nn

from torchiva.bss.auxiva import AuxIVA
from torchiva.checks import check_sample_rate, full_precision, require_tensor
from torchiva.extractor import Extractor
from torchiva.geometry import MAX_MICROPHONES, MicArray
from torchiva.localizer import Localizer
from torchiva.pilots.bands import pilot_stft
from torchiva.pilots.network import PilotNetwork
from torchiva.stft import STFT

BLIND_ITERATIONS = 30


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
        weights: str | PathLike[str] | PilotNetwork | None = None,
    ) -> None:
        super().__init__()
        self.array, self.sample_rate = array, check_sample_rate(sample_rate)
        if array is not None:
            self.extractor = Extractor(array, sample_rate, weights)
            self.localizer = Localizer(array, sample_rate, self.extractor.network)

    def forward(self, waveform: Tensor, n_sources: int | None = None) -> Separated:
        """Separate `waveform` (..., channel, time). Without `n_sources`, which needs an array, they are counted."""
        if self.array is None:
            return self._blindly(waveform, n_sources)
        azimuth = self.localizer.locate(waveform, n_sources)
        talkers = [
            self.extractor(waveform, each.nan_to_num()) * each.isfinite()[..., None] for each in azimuth.unbind(-1)
        ]
        return Separated(torch.stack(talkers, -2) if talkers else waveform[..., :0, :], azimuth)

    def _blindly(self, waveform: Tensor, n_sources: int | None) -> Separated:
        """AuxIVA on every microphone, keeping the strongest outputs."""
        require_tensor(waveform, "the waveform")
        if waveform.ndim < 2 or not 2 <= waveform.shape[-2] <= MAX_MICROPHONES or not waveform.is_floating_point():
            raise ValueError(
                f"expected a floating-point waveform (..., channel, time) with 2 to {MAX_MICROPHONES} channels, "
                f"but got {waveform.dtype} {tuple(waveform.shape)}"
            )
        if n_sources is None:
            raise ValueError("with no array the talkers cannot be counted: give their number")
        hop = 2 * pilot_stft(self.sample_rate).hop
        stft, rule = STFT(4 * hop, hop), AuxIVA(BLIND_ITERATIONS, n_sources, "gauss")
        with full_precision(waveform):
            x = stft(waveform.to(torch.promote_types(waveform.dtype, torch.float32)))
            speech = stft.inverse(rule(x), waveform.shape[-1]).to(waveform.dtype)
        return Separated(speech, speech.new_full(speech.shape[:-1], torch.nan))
