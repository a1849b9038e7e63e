"""Informed IVA: the thesis' whole system (chapter 4)."""

from __future__ import annotations

from os import PathLike

from torch import Tensor, nn

from torchiva import pilots
from torchiva.bss.online import Online
from torchiva.bss.siva import SIVA
from torchiva.core.checks import Lengths, full_precision, inside
from torchiva.geometry.array import MicArray
from torchiva.geometry.inputs import check_array, flatten_angle, flatten_waveform
from torchiva.networks.phase_map import PhaseMapCNN
from torchiva.weights import load_localizer, shipped_weights

BETA = 0.9  # the thesis has 0.6, but a fine-tuned CNN's pilot deserves more trust


class InformedIVA(nn.Module):
    """The CNN's posterior in a region of interest is the pilot of one causal pass of online SIVA.

    It is here to reproduce the thesis. `Extractor` separates far better, on any array.

    Args:
        array: The one that the weights were trained for. The shipped ones fit `MicArray.linear(4, 0.08)` at 16 kHz.
        weights: A file from `torchiva-train localizer` or `informed`, or a network. By default, the shipped CNN that
            was fine-tuned through the separator.
        rule: `SIVA(beta=0.9)` by default.
        hard: Whether the activation is hard (4.7) or soft (4.6).
        threshold: The probability from which the target counts as active.
        all_microphones: Whether the pilot's magnitude comes from all microphones (4.9) or the first (4.8).
    """

    def __init__(
        self,
        array: MicArray,
        sample_rate: int = 16000,
        weights: str | PathLike[str] | PhaseMapCNN | None = None,
        rule: SIVA | None = None,
        hard: bool = True,
        threshold: float = 0.5,
        all_microphones: bool = True,
    ) -> None:
        super().__init__()
        self.network = (
            weights if isinstance(weights, PhaseMapCNN) else load_localizer(weights or shipped_weights("informed"))
        )
        self.network.require(check_array(array), sample_rate)
        self.array, self.stft, self.separator = array, self.network.stft, Online(rule or SIVA(beta=BETA))
        self.hard, self.threshold, self.all_microphones = hard, threshold, all_microphones

    def forward(self, waveform: Tensor, azimuth: float | Tensor, lengths: Lengths = None) -> Tensor:
        """Extract from `waveform` (..., channel, time), giving (..., time). The arguments are those of `Extractor`."""
        flat, ends = flatten_waveform(waveform, self.array, lengths)
        with full_precision(flat):
            x = self.stft(flat)
        pilot = self.pilot(x, self.network(x), flatten_angle(azimuth, waveform.shape[:-2], flat, "azimuth"))
        with full_precision(flat):
            speech = self.stft.inverse(self.separator(x, pilot)[0][:, 0], flat.shape[-1])
        speech = speech if ends is None else speech * inside(ends, flat.shape[-1])
        return speech.reshape(waveform.shape[:-2] + waveform.shape[-1:]).to(waveform.dtype)

    def pilot(self, x: Tensor, posterior: Tensor, azimuth: Tensor) -> Tensor:
        """(..., source, 1, frame), from the spectrogram, the network's `posterior` for it, and `azimuth` (...)."""
        activation = pilots.hard_activation if self.hard else pilots.soft_activation
        activity = activation(self.probability(posterior, azimuth), self.threshold)
        return pilots.from_activity(activity, x, len(self.array), self.all_microphones)

    def probability(self, posterior: Tensor, azimuth: Tensor) -> Tensor:
        """(..., frame), of a talker in the region of interest."""
        return pilots.region_activity(posterior, self.network.azimuths.to(posterior), self.array.in_front(azimuth))
