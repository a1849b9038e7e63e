"""Extraction from files. `torchiva extract` and the corpus runner both take this way."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from torchiva.core.devices import choose_device
from torchiva.core.spans import Audio
from torchiva.extraction.changes import WHOLE_SECONDS, longest_piece
from torchiva.extraction.dereverberation import dereverberate
from torchiva.extraction.extractor import Extractor
from torchiva.extraction.pieces import Piece, Voice, absence_gain, extract_pieces
from torchiva.geometry.array import MicArray
from torchiva.geometry.estimation import GeometryError, estimate_positions
from torchiva.geometry.steering import angles_of
from torchiva.io.clip import Clip, find_clip
from torchiva.localization.localizer import Localizer
from torchiva.weights import frozen_network, load_network

CONTEXT_SECONDS = 6  # at least this much is read around a segment, up to a multiple of it, so that segments share it


class Mark(NamedTuple):
    """Who speaks, and from when to when in seconds. An `end` of None is that of the recording."""

    speaker: str
    start: float
    end: float | None


@dataclass(frozen=True)
class Job:
    """One talker to extract. `inputs` hold the channels of one recording. Angles are in degrees, and times in seconds.

    Attributes:
        azimuth: None for the speaker of the `mark`, or else the clearest talker.
        elevation: None to search for it.
        array: None to estimate it.
        columns: A manifest's other cells, which go into the report.
        is_length: Whether `end` is only a manifest's duration, which may be the file's length, rounded.
        channels: Those of the `inputs` (from 0) that make up the recording, if not all.
        is_16_bit: Whether a WAV is to be written so, for programs that read no other.
    """

    inputs: tuple[Path, ...]
    output: Path
    azimuth: float | None
    elevation: float | None = None
    start: float = 0.0
    end: float | None = None
    array: MicArray | None = None
    columns: dict[str, str] = field(default_factory=dict)
    is_length: bool = False
    channels: tuple[int, ...] | None = None
    mark: Mark | None = None
    is_16_bit: bool = False

    def clip(self, microphones: Sequence[int] | None) -> Clip:
        """`microphones` count from 0 among the recording's channels, and override the array's own map."""
        if self.channels is None:
            return find_clip(self.inputs, self.array, microphones)
        count = len(self.channels)
        among = microphones or (self.array.channels_in(count) if self.array else range(count))
        if not among or max(among) >= count:
            raise ValueError(f"its cut holds {count} of the channels of {self.inputs[0]}, which do not fit the array")
        return find_clip(self.inputs, self.array, [self.channels[index] for index in among])

    def segment(self, clip: Clip) -> tuple[int, int]:
        """The samples that are wanted."""
        rate, first = clip.sample_rate, round(self.start * clip.sample_rate)
        last = clip.frames if self.end is None else min(clip.frames, round(self.end * rate))
        last = clip.frames if self.is_length and clip.frames - last < rate else last
        if first >= last:
            name, seconds = clip.recording.name, clip.frames / rate
            raise ValueError(f"{name} is {seconds:g} s long, so it holds no audio from {self.start:g} s on")
        return first, last

    def window(self, clip: Clip) -> tuple[int, int]:
        """The samples that are read. What the recording lacks on one side is made up on the other."""
        (first, last), step = self.segment(clip), CONTEXT_SECONDS * clip.sample_rate
        start, stop = (first // step - 1) * step, (-(-last // step) + 1) * step
        return max(0, start - max(0, stop - clip.frames)), min(clip.frames, stop + max(0, -start))


class Aim(NamedTuple):
    """A job's array and angles, with what it left open filled in, and whether the talker is to be followed."""

    array: MicArray
    azimuth: float
    elevation: float | None
    following: bool


class JobRunner:
    """One network on one device, for recordings of any array and rate.

    With `dereverb` and `weights` that keep the room, WPE takes out late reverberation first.
    """

    def __init__(
        self,
        weights: str | PathLike[str] | None,
        device: str | None,
        dereverb: bool,
        follow: bool = False,
        index: int = 0,
    ) -> None:
        self.device, self.follow = choose_device(device, index), follow
        self.network = load_network(weights, dereverb=dereverb).to(self.device)
        self.needs_wpe = dereverb and not self.network.direct

    def extractor(self, array: MicArray, sample_rate: int) -> Extractor:
        return Extractor(array.microphones_only(), sample_rate, self.network)

    def audio(self, clip: Clip) -> Audio:
        """What the extractor is to read."""
        audio = clip.audio(self.device)
        return Audio(lambda *span: self._prepared(audio.read(*span), clip.sample_rate), audio.samples)

    def is_one_piece(self, job: Job, clip: Clip) -> bool:
        """Whether `in_batch` can take it."""
        first, last = job.window(clip)
        is_short = last - first <= longest_piece(len(clip.channels), clip.sample_rate, WHOLE_SECONDS)
        return is_short and not self.follow and job.array is not None and job.azimuth is not None

    @torch.inference_mode()
    def array(self, job: Job, clip: Clip) -> MicArray:
        """The job's own, or else one estimated from the recording."""
        try:
            return job.array or MicArray(estimate_positions(clip.audio(self.device), clip.sample_rate).positions)
        except GeometryError as error:
            raise ValueError(f"{clip.recording.name}: {error}: give --array") from error

    def localizer(self, array: MicArray, sample_rate: int) -> Localizer:
        return Localizer(array.microphones_only(), sample_rate, frozen_network(self.device))

    @torch.inference_mode()
    def aim(self, job: Job, clip: Clip) -> Aim:
        array, audio = self.array(job, clip), clip.audio(self.device)
        if job.azimuth is not None:
            return Aim(array, job.azimuth, job.elevation, self.follow)
        (talker,) = self.localizer(array, clip.sample_rate).talkers(audio.part(*job.segment(clip)), 1)
        azimuth, elevation = map(float, angles_of(talker.path[0]))
        return Aim(array, azimuth, elevation if job.elevation is None else job.elevation, self.follow or talker.walks)

    @torch.inference_mode()
    def in_pieces(self, job: Job, clip: Clip, aim: Aim) -> Iterator[Piece]:
        """A recording of any length, in bounded memory. A followed talker starts where the segment does."""
        array, azimuth, elevation, following = aim
        (first, last), audio = job.segment(clip) if following else job.window(clip), self.audio(clip)
        extractor, (start, stop) = self.extractor(array, clip.sample_rate), job.segment(clip)
        spans = (
            s.shifted(first)
            for s in extractor.spans(clip.audio(self.device).part(first, last), azimuth, elevation, following)
        )
        yield from extract_pieces(extractor.voice, audio, (s for s in spans if s.start < stop and s.stop > start))

    @torch.inference_mode()
    def in_batch(self, jobs: Sequence[Job], rate: int, padded: Tensor, sizes: Sequence[int]) -> Voice:
        """The jobs' windows (batch, mic, time), of one array but any `sizes`. All or none must give an elevation."""
        array = jobs[0].array
        assert array is not None
        lengths = torch.tensor(sizes, device=self.device) if len(set(sizes)) > 1 else None
        azimuth = torch.tensor([job.azimuth for job in jobs])
        elevation = None if jobs[0].elevation is None else torch.tensor([job.elevation for job in jobs])
        voices = self.extractor(array, rate).voice(self._prepared(padded, rate, lengths), azimuth, elevation, lengths)
        return voices._replace(speech=voices.speech * absence_gain(voices.presence)[:, None])

    def _prepared(self, waveform: Tensor, sample_rate: int, lengths: Tensor | None = None) -> Tensor:
        return dereverberate(waveform, sample_rate, lengths) if self.needs_wpe else waveform
