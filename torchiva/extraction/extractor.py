"""A recording and a direction in, that talker out."""

from __future__ import annotations

from os import PathLike
from typing import NamedTuple

import torch
from torch import Tensor, nn

from torchiva.core.checks import Lengths, check_sample_rate, full_precision
from torchiva.extraction.passes import Pass, Refinement, filter_stft
from torchiva.geometry.array import MicArray
from torchiva.geometry.inputs import check_array, flatten_angle, flatten_waveform
from torchiva.localization.srp import phase_transform, refine_azimuth, speech_band
from torchiva.networks.mask import MaskNetwork
from torchiva.streaming.stream import DEFAULT_LATENCY, Stream
from torchiva.weights import load_network

PRESENT = 0.5  # the presence from which a talker counts as found
FADE = (0.25, PRESENT)  # between these presences, the output rises to its full level
ABSENT_GAIN = 10 ** (-30 / 20)  # not zero, so that a misjudged talker can still be turned back up


class Extraction(NamedTuple):
    """What `Extractor.analyze` found.

    Attributes:
        speech: (..., time), the talker as the reference microphone hears them.
        filters: (..., freq, mic), fixed over the clip. `Extractor.apply_filters` turns the recording into `speech`.
        pilot: (..., freq, frame) on `Extractor.stft`: the network's own estimate, to which the filters were fitted.
        presence: (...), the probability that somebody speaks from the direction asked. Below 0.5, `speech` is faded.
        azimuth: (...), the direction found, in degrees from 0 to 360. It means nothing if nobody is there.
        reference: (...), the reference microphone: 0, unless that one is dead.
        usable: (..., mic), false for the dead and copied channels that were left out.
    """

    speech: Tensor
    filters: Tensor
    pilot: Tensor
    presence: Tensor
    azimuth: Tensor
    reference: Tensor
    usable: Tensor


class Extractor(nn.Module):
    """Extracts the talker in a given direction with one linear filter for each microphone.

    A small network marks the time-frequency cells that come from that direction, and the separator fits the filters
    to them. The two take turns, so that each pass sees the last one's output.

    Args:
        array: Any geometry.
        sample_rate: In hertz. The output keeps the whole band.
        weights: A file from `torchiva-train`, or a network. By default, the shipped weights.

    >>> extractor = Extractor(MicArray.linear(4, spacing=0.08), sample_rate=16000)
    >>> extractor(torch.randn(2, 4, 8000), azimuth=torch.tensor([60.0, 130.0])).shape
    torch.Size([2, 8000])
    """

    def __init__(
        self, array: MicArray, sample_rate: int = 16000, weights: str | PathLike[str] | MaskNetwork | None = None
    ) -> None:
        super().__init__()
        self.array, self.sample_rate = check_array(array), check_sample_rate(sample_rate)
        self.network = weights if isinstance(weights, MaskNetwork) else load_network(weights)
        self.stft = filter_stft(self.sample_rate)

    def forward(
        self, waveform: Tensor, azimuth: float | Tensor, lengths: Lengths = None, elevation: float | Tensor = 0.0
    ) -> Tensor:
        """Extract from `waveform` (..., channel, time), giving (..., time) with the same level and timing.

        Args:
            azimuth: Degrees anticlockwise from +x, as a float or with the batch shape.
            lengths: (...), in samples. Later samples are ignored, and come out as zeros.
            elevation: Degrees above the x-y plane. Talkers up to about 50 degrees higher are found without it.
        """
        _, result, _ = self._extract(waveform, azimuth, lengths, elevation)
        return result.speech.reshape(waveform.shape[:-2] + waveform.shape[-1:]).to(waveform.dtype)

    def analyze(
        self, waveform: Tensor, azimuth: float | Tensor, lengths: Lengths = None, elevation: float | Tensor = 0.0
    ) -> Extraction:
        """As calling the module, but with the filters, the pilot, presence and the direction found."""
        recording, result, angles = self._extract(waveform, azimuth, lengths, elevation)
        with full_precision(waveform):
            pilot = self.stft(result.pilot)
            with torch.no_grad():
                found = self._direction(recording, result.pilot, angles)
        speech, filters = result.speech.to(waveform.dtype), result.filters[:, :, 0]
        parts = speech, filters, pilot, result.presence, found, recording.reference, recording.usable
        return Extraction(*(part.reshape(waveform.shape[:-2] + part.shape[1:]) for part in parts))

    def stream(
        self,
        azimuth: float | Tensor,
        elevation: float | Tensor = 0.0,
        latency: float = DEFAULT_LATENCY,
        weights: str | PathLike[str] | MaskNetwork | None = None,
    ) -> Stream:
        """A live extraction, which holds all its own state.

        Args:
            latency: In seconds. More gives more gain, mainly just after the scene changes.
            weights: A file from `torchiva-train stream`, or a network that is to be trained. Streams have their own
                weights, so by default these are the shipped ones, whatever this module holds.
        """
        if not isinstance(weights, MaskNetwork):
            weights = load_network(weights, "stream").requires_grad_(False)
            weights.to(self.network.head.weight, memory_format=torch.channels_last)  # type: ignore[call-overload]
        return Stream(weights, self.array, self.sample_rate, azimuth, elevation, latency)

    def apply_filters(self, filters: Tensor, waveform: Tensor) -> Tensor:
        """Pass any `waveform` (..., channel, time) through `filters` (..., freq, mic): (..., time)."""
        flat, _ = flatten_waveform(waveform, self.array, None)
        spectrogram = self.stft(flat.reshape(waveform.shape[:-2] + flat.shape[1:]))
        return self.stft.inverse((filters.mT[..., None] * spectrogram).sum(-3), flat.shape[-1])

    def _extract(
        self, waveform: Tensor, azimuth: float | Tensor, lengths: Lengths, elevation: float | Tensor
    ) -> tuple[Refinement, Pass, tuple[Tensor, Tensor]]:
        """The last pass, with presence as a probability and the output faded by it."""
        flat, ends = flatten_waveform(waveform, self.array, lengths)
        batch, samples = waveform.shape[:-2], flat.shape[-1]
        if not len(flat):
            raise ValueError(f"the batch is empty: got a waveform of shape {tuple(waveform.shape)}")
        angles = flatten_angle(azimuth, batch, flat, "azimuth"), flatten_angle(elevation, batch, flat, "elevation")
        padded = flat if samples else nn.functional.pad(flat, (0, 1))
        recording = Refinement(padded, self.array.centred(flat), self.sample_rate, ends)
        *_, last = recording.passes(self.network, self.array.in_front(angles[0]), angles[1])
        presence = last.presence.sigmoid() * recording.audible
        gain = ABSENT_GAIN ** ((FADE[1] - presence) / (FADE[1] - FADE[0])).clamp(0, 1)
        speech, filters = last.speech[:, :samples] * gain[:, None], last.filters * gain[:, None, None, None]
        return recording, Pass(speech, last.pilot, filters, presence), angles

    def _direction(self, recording: Refinement, pilot: Tensor, angles: tuple[Tensor, Tensor]) -> Tensor:
        band = speech_band(recording.short, self.sample_rate)
        kept, whole = recording.short(pilot / recording.scale)[:, band].abs(), recording.mixture[:, band].abs()
        weights = (kept / (whole + 1e-9)).clamp_max(1) ** 4
        phases, frequencies = phase_transform(recording.spectrogram, recording.short, self.sample_rate)
        return refine_azimuth(self.array, phases, frequencies, weights, *angles)
