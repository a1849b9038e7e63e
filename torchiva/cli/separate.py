"""`torchiva separate`."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from torchiva import plots
from torchiva.channels.repair import repair
from torchiva.channels.report import ChannelReport
from torchiva.cli.common import (
    Progress,
    estimated_array,
    kernels_for,
    open_inputs,
    refuse_overwriting,
    warn,
    warn_of_peak,
)
from torchiva.core.spans import joined
from torchiva.extraction.dereverberation import dereverberate
from torchiva.extraction.jobs import JobRunner
from torchiva.geometry.estimation import GeometryError
from torchiva.io.clip import Clip
from torchiva.io.rttm import read_rttm
from torchiva.io.writing import write_audio
from torchiva.localization.talkers import Talker
from torchiva.localization.tracks import POSSIBLE, TALKER
from torchiva.separation.blind import require_short, separate_blindly
from torchiva.separation.meeting import Meeting, alike_marks, name_talkers, seat_names, track_paths
from torchiva.separation.selection import at_seats, by_marks
from torchiva.separation.turns import Spans


@torch.inference_mode()
def run(args: Namespace) -> int:
    if sum(option is not None for option in (args.sources, args.azimuth, args.rttm)) > 1:
        raise ValueError("--sources, --azimuth and --rttm each say who to keep: give only one")
    array, clip = open_inputs(args)
    marks = _read_marks(args, clip) if args.rttm else {}
    runner = JobRunner(args.weights, args.device, args.dereverb)
    with kernels_for(clip):
        try:
            array = array or estimated_array(clip)
        except GeometryError as error:
            if args.sources is None:
                raise ValueError(f"{error}: give --array, or give --sources to separate blindly") from error
            warn(f"{error}, so it is separated blindly, which is far weaker")
            return _blindly(args, clip, runner.device)
        meeting = Meeting(runner, clip, array)
        talkers = _choose(args, meeting, marks)
        rttm = _rttm(args)
        for path in (rttm, *track_paths(rttm, talkers)):
            refuse_overwriting(path, args)
        tracks = meeting.write(rttm, talkers, marks, watch=partial(_with_progress, clip))
    for track, talker in zip(tracks.values(), talkers.values(), strict=True):
        warn_of_peak(track.path, track.peak)
        seconds = sum(end - start for start, end in track.turns)
        where = f" from {talker.angles[0]:.0f} degrees" if args.array else ""
        print(f"{track.path}: {seconds:.1f} s of speech{where}{', walking' * talker.walks}")
    print(f"{rttm}: who spoke when")
    if args.plot:
        turns = {name: track.turns for name, track in tracks.items()}
        plots.conversation(args.plot, talkers, turns, clip.frames / clip.sample_rate)
    return 0


def _choose(args: Namespace, meeting: Meeting, marks: dict[str, Spans]) -> dict[str, Talker]:
    """The talkers to keep, by the names that their files and turns get."""
    with Progress(meeting.clip, "Listening") as progress:
        sources = meeting.listen(args.sources, POSSIBLE if marks or args.azimuth else TALKER, progress.reach)
    warn(*meeting.faults)
    if not (marks or args.azimuth):
        return name_talkers(sources, by_azimuth=args.array is not None)
    if marks:
        named = by_marks(sources, marks, meeting.block)
        warn(*dict.fromkeys(alike_marks(marks, meeting.clip.sample_rate).values()))
    else:
        named = dict(zip(seat_names(args.azimuth), at_seats(sources, args.azimuth, meeting.array), strict=True))
    warn(*(f"nobody was heard for {name}, who gets no track" for name, talker in named.items() if talker is None))
    if not any(named.values()):
        raise ValueError("found none of these talkers: see where they are with torchiva locate")
    return {name: talker for name, talker in named.items() if talker}


def _read_marks(args: Namespace, clip: Clip) -> dict[str, Spans]:
    speakers, rate = read_rttm(args.rttm, args.inputs[0].stem), clip.sample_rate
    if (last := max(start for turns in speakers.values() for start, _ in turns)) * rate >= clip.frames:
        raise ValueError(f"{args.rttm} has a turn at {last:g} s, but the recording is {clip.frames / rate:g} s long")
    return {
        name: joined([(round(start * rate), min(clip.frames, round(end * rate))) for start, end in turns], 0)
        for name, turns in speakers.items()
    }


def _blindly(args: Namespace, clip: Clip, device: torch.device) -> int:
    require_short(len(clip.channels), clip.frames, clip.sample_rate)
    recording, report = clip.read(0, clip.frames).to(device), ChannelReport(clip.channels, clip.sample_rate)
    report.add(recording, repair(recording[None], None, clip.sample_rate).health.item(0))
    warn(*report.faults())
    recording = dereverberate(recording, clip.sample_rate) if args.dereverb else recording
    speech = separate_blindly(recording, clip.sample_rate, args.sources).cpu()
    paths = track_paths(_rttm(args), (f"source{number + 1}" for number in range(len(speech))))
    for path in paths:
        refuse_overwriting(path, args)
    for path, samples in zip(paths, speech, strict=True):
        warn_of_peak(path, write_audio(path, [samples], clip.sample_rate, clip.frames))
        print(path)
    return 0


def _rttm(args: Namespace) -> Path:
    return args.output / f"{args.inputs[0].stem}.rttm"


def _with_progress(clip: Clip, track: Iterable[Tensor], label: str) -> Iterator[Tensor]:
    with Progress(clip, label) as progress:
        done = 0
        for part in track:
            progress.reach(done := done + len(part))
            yield part
