"""Separation from files. `torchiva separate` and the corpus runner both take this way."""

from __future__ import annotations

import glob
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from torchiva.channels.repair import Health
from torchiva.channels.report import ChannelReport
from torchiva.core.spans import Audio
from torchiva.extraction.jobs import JobRunner
from torchiva.geometry.array import MicArray
from torchiva.io.clip import Clip
from torchiva.io.files import file_names, unique_names
from torchiva.io.rttm import write_rttm
from torchiva.io.writing import write_audio
from torchiva.localization.localizer import Localizer
from torchiva.localization.talkers import Talker
from torchiva.networks.steered import BLOCK
from torchiva.separation.turns import Spans
from torchiva.separation.voices import TalkerTrack

Watch = Callable[[Iterable[Tensor], str], Iterable[Tensor]]  # passes on a track's parts, given its file's name


class TrackFile(NamedTuple):
    """A talker's track on disk, its `peak` where 1 is full scale, and their `turns` in seconds."""

    path: Path
    peak: float
    turns: list[tuple[float, float]]


class Meeting:
    """One recording on disk: who is in it, and their tracks.

    Attributes:
        block: The samples in each step of a talker's activity.
        faults: Of the channels, once it has been listened to.
    """

    def __init__(self, runner: JobRunner, clip: Clip, array: MicArray) -> None:
        self.runner, self.clip, self.array = runner, clip, array
        self.localizer = runner.localizer(array, clip.sample_rate)
        self.extractor = runner.extractor(array, clip.sample_rate)
        self.block = BLOCK * self.localizer.stft.hop
        self.faults: list[str] = []

    def listen(self, count: int | None, least: float, reach: Callable[[int], None] | None = None) -> list[Talker]:
        """The sources with the `least` presence, or `count` of them. `reach` is told of the samples that are done."""
        audio = self.clip.audio(self.runner.device)
        sources, self.faults = listen(self.localizer, self.clip, audio, count, least, reach)
        return sources

    def track(self, talker: Talker, marks: Spans | None) -> TalkerTrack:
        return TalkerTrack(self.extractor, self.runner.audio(self.clip), talker, marks)

    def write(
        self,
        rttm: Path,
        talkers: Mapping[str, Talker],
        marks: Mapping[str, Spans],
        comment: str = "",
        is_16_bit: bool = False,
        watch: Watch = lambda parts, name: parts,
    ) -> dict[str, TrackFile]:
        """Write each talker's track beside the file `rttm`, and then that."""
        files, rate = {}, self.clip.sample_rate
        for (name, talker), path in zip(talkers.items(), track_paths(rttm, talkers), strict=True):
            track = self.track(talker, marks.get(name))
            peak = write_audio(path, watch(track, path.name), rate, self.clip.frames, comment, is_16_bit)
            files[name] = TrackFile(path, peak, [(start / rate, stop / rate) for start, stop in track.turns])
        write_rttm(rttm, rttm.stem, {name: file.turns for name, file in files.items()})
        return files


def listen(
    localizer: Localizer, clip: Clip, audio: Audio, count: int | None, least: float, reach: Callable[[int], None] | None
) -> tuple[list[Talker], list[str]]:
    """The sources in a `clip`'s `audio`, and the faults in its channels."""
    report = ChannelReport(clip.channels, clip.sample_rate)

    def note(recording: Tensor, health: Health, first: int) -> None:
        report.add(recording, health, first)
        if reach:
            reach(first + recording.shape[1])

    sources = localizer.talkers(audio, count, least, note)
    report.require_direction()
    return sources, report.faults()


def name_talkers(talkers: Sequence[Talker], by_azimuth: bool) -> dict[str, Talker]:
    """Everybody, by the names that their files and turns get."""
    if not talkers:
        raise ValueError("found no talker: try torchiva check, or give --sources")
    if not by_azimuth:
        return {f"source{number}": talker for number, talker in enumerate(talkers, 1)}
    ordered = sorted(talkers, key=lambda talker: float(talker.angles[0]))
    return dict(zip(seat_names(float(talker.angles[0]) for talker in ordered), ordered, strict=True))


def seat_names(azimuths: Iterable[float]) -> list[str]:
    return list(unique_names(f"az{round(azimuth) % 360}" for azimuth in azimuths))


def alike_marks(marks: Mapping[str, Spans], sample_rate: int) -> dict[str, str]:
    """A warning for each speaker whose turns are another's too, to the second."""
    groups = defaultdict(list)
    for name, turns in marks.items():
        groups[tuple(round(edge / sample_rate) for turn in turns for edge in turn)].append(name)
    return {
        name: f"{' and '.join(names)} are marked at the same times, so their voices may be swapped"
        for names in groups.values()
        for name in names
        if len(names) > 1
    }


def track_paths(rttm: Path, names: Iterable[str]) -> list[Path]:
    return [rttm.with_name(f"{rttm.stem}_{name}.wav") for name in file_names(names)]


def tracks_beside(rttm: Path) -> list[Path]:
    """The files that are named as its tracks would be."""
    return sorted(rttm.parent.glob(f"{glob.escape(rttm.stem)}_*.wav"))
