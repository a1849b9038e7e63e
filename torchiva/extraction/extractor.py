"""A recording and a direction in, that talker out."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import partial
from itertools import cycle, repeat
from os import PathLike
from typing import NamedTuple, TypeGuard

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from torchiva.channels.repair import Health, repair
from torchiva.core.checks import Lengths, check_size, for_each_item, is_readable
from torchiva.core.precision import full_precision
from torchiva.core.spans import Audio, cross_fade
from torchiva.core.stft import mask_stft
from torchiva.core.threads import side_by_side
from torchiva.extraction.aims import aim, by_array, found_azimuth
from torchiva.extraction.changes import WHOLE_SECONDS, longest_piece
from torchiva.extraction.fitting import filter_stft, sounding
from torchiva.extraction.passes import Analysis, Pass
from torchiva.extraction.pieces import Span, Voice, absence_gain, extract_pieces, moving_spans, still_spans
from torchiva.geometry.array import MicArray
from torchiva.geometry.inputs import flatten_angle, flatten_waveform, item_arrays
from torchiva.geometry.module import ArrayModule
from torchiva.geometry.steering import unit_vector
from torchiva.localization.aiming import follow
from torchiva.localization.detections import detect_throughout
from torchiva.localization.peaks import MAX_SOURCES
from torchiva.networks.mask import MaskNetwork
from torchiva.networks.steered import BLOCK
from torchiva.streaming.stream import DEFAULT_LATENCY, Stream
from torchiva.weights import frozen_network, mask_network, save_network

CPU_SAMPLES = 400_000  # times microphones, of a batch that a CPU takes at once; more would leave its cache
PARTS_AT_ONCE = 4  # of those, in threads of their own; more would wait for Python's lock
MOST_ANALYZED = 20_000_000  # samples times microphones under one set of filters: 5 minutes of 4 at 16 kHz

Angle = float | Tensor


class Extraction(NamedTuple):
    """What `Extractor.analyze` found.

    Attributes:
        speech: (..., time), the talker as the reference microphone hears them.
        filters: (..., freq, mic), fixed over the clip. `Extractor.apply_filters` turns the recording into `speech`.
        pilot: (..., freq, frame) on `Extractor.stft`: the network's masked estimate, which the filters follow.
        presence: (...), the probability that somebody speaks from the direction asked. Below 0.5, `speech` is faded.
        azimuth: (...), the direction found, in degrees from 0 to 360. It means nothing if nobody is there.
        reference: (...), the reference microphone: 0, unless that one is faulty.
        usable: (..., mic), false for the channels that were left out.
        elevation: (...), in degrees, as given or as found.
        health: What was wrong with each channel, and when.
    """

    speech: Tensor
    filters: Tensor
    pilot: Tensor
    presence: Tensor
    azimuth: Tensor
    reference: Tensor
    usable: Tensor
    elevation: Tensor
    health: Health


class Extractor(ArrayModule):
    """Extracts the talker in a given direction with one linear filter for each microphone.

    A mask network marks the time-frequency cells that come from that direction, and a weighted multichannel Wiener
    filter is fitted to them. The two take turns, so that each pass sees the last one's output.

    Args:
        array: Any geometry. If it is made of a `Parameter`, that trains with the network.
        sample_rate: In hertz. The output keeps the whole band.
        weights: A file from `torchiva-train` or `save`, or a network. By default, the shipped weights.
        dereverb: Whether to give the talker's direct sound, without the room.

    >>> extractor = Extractor(MicArray.linear(4, spacing=0.08), sample_rate=16000)
    >>> extractor(torch.randn(2, 4, 8000), azimuth=torch.tensor([60.0, 130.0])).shape
    torch.Size([2, 8000])
    """

    def __init__(
        self,
        array: MicArray,
        sample_rate: int = 16000,
        weights: str | PathLike[str] | MaskNetwork | None = None,
        dereverb: bool = False,
    ) -> None:
        super().__init__(array, sample_rate)
        check_size(len(array), self.sample_rate)
        self.network = mask_network(weights, "pilot", dereverb)
        self.stft = filter_stft(self.sample_rate, self.network.oversampling)
        if array.grid.rank > 1:
            frozen_network(torch.device("cpu"))  # loaded now, as a compiled call could not

    def forward(
        self,
        waveform: Tensor,
        azimuth: Angle,
        lengths: Lengths = None,
        elevation: Angle | None = None,
        follow: bool = False,
        positions: Tensor | None = None,
    ) -> Tensor:
        """Extract from `waveform` (..., channel, time), giving (..., time) with the same level and timing.

        A clip of up to 30 s gets one set of filters. A longer one is cut where its scene changes, so memory is bounded.

        Args:
            azimuth: Degrees anticlockwise from +x: a float, (...), or (..., time) for a talker who moves. It may also
                be (..., talker), as from `Localizer.locate`, which gives (..., talker, time) and silence for NaN.
            lengths: (...), in samples. Later samples are ignored, and come out as zeros.
            elevation: Degrees above the x-y plane, in the same forms. By default it is searched for.
            follow: Whether to follow the talker, who then only starts at `azimuth`.
            positions: (..., mic, 2 or 3) in metres, which give each item its own array. They get gradients.
        """
        (flat, ends), batch = self._flatten(waveform, lengths), waveform.shape[:-2]
        if _lists_talkers(azimuth, batch, flat):
            return self._each_talker(waveform, azimuth, lengths, elevation, follow, positions)
        arrays = item_arrays(self.array, positions, batch)
        azimuth, elevation, somebody = _without_nobody(azimuth, elevation, batch, flat)
        angles = _flatten_angles(azimuth, elevation, batch, flat, paths=True)
        is_long = flat.shape[-1] > longest_piece(len(self.array), self.sample_rate, WHOLE_SECONDS) and is_readable(flat)
        if follow or is_long or any(angle is not None and angle.ndim > 1 for angle in angles):
            items = zip(range(len(flat)), cycle(map(self.on, arrays)))
            speech = torch.stack([module._in_pieces(flat, item, ends, *angles, follow) for item, module in items])
        else:
            speech = torch.cat([*self._whole(arrays, flat, *angles, ends)])
        return (speech * somebody[:, None]).reshape(batch + waveform.shape[-1:]).to(waveform.dtype)

    def analyze(
        self,
        waveform: Tensor,
        azimuth: Angle,
        lengths: Lengths = None,
        elevation: Angle | None = None,
        positions: Tensor | None = None,
    ) -> Extraction:
        """Fit one set of filters to the whole clip, and return them with all else that was found."""
        (flat, ends), batch = self._flatten(waveform, lengths), waveform.shape[:-2]
        if flat[0].numel() > MOST_ANALYZED:
            seconds = MOST_ANALYZED // (len(self.array) * self.sample_rate)
            raise ValueError(f"analyze takes up to {seconds} s of this array: call the module itself for a longer clip")
        arrays = item_arrays(self.array, positions, batch)
        azimuth, elevation, somebody = _without_nobody(azimuth, elevation, batch, flat)
        angles = _flatten_angles(azimuth, elevation, batch, flat)
        analysis, result, elevation = self._extract(arrays, flat, *angles, ends)
        with full_precision(waveform):
            pilot = self.stft(analysis.synthesize(analysis.short, result.estimate) * analysis.scale * somebody[:, None])
        presence, health = result.presence * somebody, analysis.repaired.health
        gain = (absence_gain(presence) * somebody)[:, None]
        speech, filters = (result.speech * gain).to(waveform.dtype), result.filters[:, :, 0] * gain[..., None]
        found = found_azimuth(arrays, self.sample_rate, analysis, result, angles[0], elevation)
        parts = speech, filters, pilot, presence, found, health.reference, health.usable, elevation, health
        return tree_map(lambda part: part.reshape(batch + part.shape[1:]), Extraction(*parts))

    def stream(
        self,
        azimuth: Angle,
        elevation: Angle | None = None,
        latency: float = DEFAULT_LATENCY,
        weights: str | PathLike[str] | MaskNetwork | None = None,
        follow: bool = False,
    ) -> Stream:
        """A live extraction, which holds all its own state. It dereverberates if this module does.

        Args:
            elevation: By default it is searched for.
            latency: In seconds. More gives more gain, mainly just after the scene changes.
            weights: A file from `torchiva-train stream`, or a network that is to be trained. Streams have their own
                weights, so by default these are the shipped ones, whatever this module holds.
            follow: Whether to follow the talker, who then only starts at `azimuth`.
        """
        network = mask_network(weights, "stream", self.network.direct)
        array = self.array
        if network is not weights:
            array = array.detach()
            network.requires_grad_(False).to(self.network.head.weight, memory_format=torch.channels_last)  # type: ignore[call-overload]
        return Stream(network, array, self.sample_rate, azimuth, elevation, latency, follow)

    def apply_filters(self, filters: Tensor, waveform: Tensor) -> Tensor:
        """Pass any `waveform` (..., channel, time) through `filters` (..., freq, mic): (..., time).

        Wind, knocks and dropouts are patched first, as they were when the filters were fitted.
        """
        flat, _ = flatten_waveform(waveform, self.array, self.sample_rate)
        if filters.shape[-2:] != (shape := (self.stft.n_fft // 2 + 1, len(self.array))):
            raise ValueError(f"expected filters of shape (..., {shape[0]}, {shape[1]}), but got {tuple(filters.shape)}")
        heard = sounding(flat, self.sample_rate).view(*waveform.shape[:-2], flat.shape[-1])
        if flat.numel():
            repaired = repair(flat, self.array.centred(flat), self.sample_rate)
            patched = repaired.waveform * (repaired.peak * repaired.health.sign)[..., None]
            flat = patched.where(repaired.health.usable[..., None], flat)
        spectrogram = self.stft(flat.reshape(waveform.shape[:-2] + flat.shape[1:]))
        return self.stft.inverse((filters.mT[..., None] * spectrogram).sum(-3), flat.shape[-1]) * heard

    def save(self, path: str | PathLike[str]) -> None:
        """Write the network as it is now, for `weights=` and `--weights`."""
        save_network(self.network, path, "pilot", {})

    def on(self, array: MicArray) -> Extractor:
        """An extractor for another array, which shares this one's network."""
        return self if array is self._array else Extractor(array, self.sample_rate, self.network)

    def voice(
        self, flat: Tensor, azimuth: Angle, elevation: Angle | None, lengths: Tensor | None = None, refine: bool = True
    ) -> Voice:
        """What pieces and files need of `analyze`, for checked microphones `flat` (batch, mic, time).

        Without `refine`, the result's azimuth is the stated one.
        """
        azimuth, elevation = _flatten_angles(azimuth, elevation, flat.shape[:1], flat)
        analysis, result, elevation = self._extract([self.array], flat, azimuth, elevation, lengths)
        if refine:
            azimuth = found_azimuth([self.array], self.sample_rate, analysis, result, azimuth, elevation)
        return Voice(result.speech, result.presence, azimuth, elevation, result.speaking, analysis.repaired.health)

    def spans(self, audio: Audio, azimuth: Angle, elevation: Angle | None, following: bool = False) -> Iterator[Span]:
        """The pieces in which one recording of any length is extracted."""
        if not following:
            return still_spans(audio, len(self.array), self.sample_rate, azimuth, elevation)
        like = audio.read(0, 1)
        with torch.no_grad():
            detections = detect_throughout(frozen_network(like.device), audio, self.array, self.sample_rate)
            path = follow(detections, *_flatten_angles(azimuth, elevation, torch.Size(), like), self.array.grid)[0]
        return moving_spans(audio, len(self.array), self.sample_rate, path, BLOCK * mask_stft(self.sample_rate).hop)

    def _flatten(self, waveform: Tensor, lengths: Lengths) -> tuple[Tensor, Tensor | None]:
        flat, ends = flatten_waveform(waveform, self.array, self.sample_rate, lengths)
        if not len(flat):
            raise ValueError(f"the batch is empty: got a waveform of shape {tuple(waveform.shape)}")
        return flat, ends

    def _each_talker(
        self,
        waveform: Tensor,
        azimuths: Tensor,
        lengths: Lengths,
        elevation: Angle | None,
        follow: bool,
        positions: Tensor | None,
    ) -> Tensor:
        rises: Iterable[Angle | None] = repeat(elevation)
        if isinstance(elevation, Tensor) and elevation.shape == azimuths.shape:
            rises = elevation.unbind(-1)
        voices = [waveform[..., :0, :]]  # the result for no talkers
        for azimuth, rise in zip(azimuths.unbind(-1), rises, strict=False):
            voices.append(self.forward(waveform, azimuth, lengths, rise, follow, positions)[..., None, :])
        return torch.cat(voices, -2)

    def _whole(
        self, arrays: list[MicArray], flat: Tensor, azimuth: Tensor, elevation: Tensor | None, ends: Tensor | None
    ) -> Iterator[Tensor]:
        """The speech of a few items at a time."""
        at_once = max(1, CPU_SAMPLES // max(1, flat[0].numel())) if flat.is_cpu and is_readable(flat) else len(flat)

        def speech(items: Tensor, part: slice) -> Tensor:
            rise, lengths = (None if each is None else each[part] for each in (elevation, ends))
            _, result, _ = self._extract(
                arrays if len(arrays) == 1 else arrays[part], items, azimuth[part], rise, lengths
            )
            return result.speech * absence_gain(result.presence)[:, None]

        parts = (slice(first, first + at_once) for first in range(0, len(flat), at_once))
        return side_by_side(speech, ((flat[part], part) for part in parts), PARTS_AT_ONCE)

    def _in_pieces(
        self, flat: Tensor, item: int, ends: Tensor | None, azimuth: Tensor, elevation: Tensor | None, following: bool
    ) -> Tensor:
        audio = Audio.of(flat[item, :, : None if ends is None else int(ends[item])])
        turn, rise = azimuth[item], None if elevation is None else elevation[item]
        spans: Iterator[Span] = iter(())
        if audio.samples and (turn.ndim or (rise is not None and rise.ndim)):
            step = mask_stft(self.sample_rate).hop
            path = unit_vector(turn, 0 * turn if rise is None else rise)[: audio.samples : step]
            spans = moving_spans(audio, len(self.array), self.sample_rate, path, step)
            spans = (span._replace(elevation=None) if rise is None else span for span in spans)
        elif audio.samples:
            spans = self.spans(audio, turn, rise, following)
        pieces = extract_pieces(partial(self.voice, refine=False), audio, spans)
        parts = ((piece.span.start, piece.speech) for piece in pieces)
        return torch.cat([*cross_fade(parts, flat.shape[-1], flat)])

    def _extract(
        self, arrays: list[MicArray], flat: Tensor, azimuth: Tensor, elevation: Tensor | None, ends: Tensor | None
    ) -> tuple[Analysis, Pass, Tensor]:
        """The last pass, with its logits as probabilities, and the elevation used."""
        samples, positions = flat.shape[-1], by_array(MicArray.centred, arrays, flat)
        analysis = Analysis(flat if samples else nn.functional.pad(flat, (0, 1)), positions, self.sample_rate, ends)
        repaired = analysis.repaired
        azimuth, elevation, positions = by_array(aim, arrays, self.sample_rate, repaired, azimuth, elevation)
        *_, last = analysis.passes(self.network, azimuth, elevation, positions=positions)
        presence = last.presence.sigmoid() * repaired.audible
        speech = (last.speech + repaired.spare * repaired.peak)[:, :samples]
        result = last._replace(speech=speech, speaking=last.speaking.sigmoid(), presence=presence)
        return analysis, result, elevation


def _lists_talkers(azimuth: Angle, batch: torch.Size, like: Tensor) -> TypeGuard[Tensor]:
    """Whether `azimuth` is (..., talker), and not one for each sample of `like`."""
    if not isinstance(azimuth, Tensor) or azimuth.ndim == 0 or azimuth.shape[:-1] != batch:
        return False
    return azimuth.shape[-1] <= MAX_SOURCES and azimuth.shape[-1] != like.shape[-1]


def _without_nobody(
    azimuth: Angle, elevation: Angle | None, batch: torch.Size, like: Tensor
) -> tuple[Angle, Angle | None, Tensor]:
    """The angles with 0 for the NaN that stands for nobody, and which items (batch,) have somebody."""
    if not isinstance(azimuth, Tensor) or azimuth.ndim > len(batch):
        return azimuth, elevation, like.new_ones(len(like))
    somebody = ~azimuth.isnan()
    if isinstance(elevation, Tensor) and elevation.shape == azimuth.shape:
        elevation = elevation.where(somebody.to(elevation.device), 0)
    return azimuth.where(somebody, 0), elevation, for_each_item(somebody.to(like), batch, "azimuth")


def _flatten_angles(
    azimuth: Angle, elevation: Angle | None, batch: torch.Size, like: Tensor, paths: bool = False
) -> tuple[Tensor, Tensor | None]:
    """Each as (batch,) or, with `paths`, as (batch, time) if it has a value for each sample of `like`."""

    def flatten(angle: Angle, name: str) -> Tensor:
        is_path = paths and isinstance(angle, Tensor) and angle.shape == (*batch, like.shape[-1])
        if not is_path:
            return flatten_angle(angle, batch, like, name)
        return flatten_angle(angle, batch + like.shape[-1:], like, name).view(len(like), -1)

    return flatten(azimuth, "azimuth"), None if elevation is None else flatten(elevation, "elevation")
