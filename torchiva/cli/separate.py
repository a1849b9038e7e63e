"""`torchiva separate`."""

from __future__ import annotations

import re
from argparse import Namespace
from collections import Counter
from collections.abc import Iterable, Iterator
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
from torchiva.cli.listening import listen
from torchiva.core.spans import joined
from torchiva.extraction.dereverberation import dereverberate
from torchiva.extraction.jobs import JobRunner
from torchiva.geometry.array import MicArray
from torchiva.geometry.estimation import GeometryError
from torchiva.io.clip import Clip
from torchiva.io.rttm import read_rttm, write_rttm
from torchiva.io.writing import write_audio
from torchiva.localization.localizer import Localizer
from torchiva.localization.talkers import Talker
from torchiva.localization.tracks import POSSIBLE
from torchiva.networks.steered import BLOCK
from torchiva.separation.blind import require_short, separate_blindly
from torchiva.separation.selection import at_seats, by_marks
from torchiva.separation.turns import Spans
from torchiva.separation.voices import TalkerTrack
from torchiva.weights import frozen_network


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
        extractor, audio = runner.extractor(array, clip.sample_rate), runner.audio(clip)
        talkers = _choose(args, clip, array, marks, runner.device)
        tracks = {name: TalkerTrack(extractor, audio, talker, marks.get(name)) for name, talker in talkers.items()}
        rttm = args.output / f"{args.inputs[0].stem}.rttm"
        refuse_overwriting(rttm, args)
        for path, track in zip(_paths(args, tracks), tracks.values(), strict=True):
            warn_of_peak(path, write_audio(path, _with_progress(track, clip, path.name), clip.sample_rate, clip.frames))
            seconds = sum(stop - start for start, stop in track.turns) / clip.sample_rate
            where = f" from {track.talker.angles[0]:.0f} degrees" if args.array else ""
            print(f"{path}: {seconds:.1f} s of speech{where}{', walking' * track.talker.walks}")
    turns = {name: [(a / clip.sample_rate, b / clip.sample_rate) for a, b in t.turns] for name, t in tracks.items()}
    write_rttm(rttm, args.inputs[0].stem, turns)
    print(f"{rttm}: who spoke when")
    if args.plot:
        plots.conversation(args.plot, talkers, turns, clip.frames / clip.sample_rate)
    return 0


def _choose(
    args: Namespace, clip: Clip, array: MicArray, marks: dict[str, Spans], device: torch.device
) -> dict[str, Talker]:
    """The talkers to keep, by the names that their files and turns get."""
    localizer = Localizer(array.microphones_only(), clip.sample_rate, frozen_network(device))
    if not (marks or args.azimuth):
        talkers = listen(localizer, clip, clip.audio(device), args.sources)
        if not talkers:
            raise ValueError("found no talker: try torchiva check, or give --sources")
        if args.array is None:
            return {f"source{number}": talker for number, talker in enumerate(talkers, 1)}
        talkers.sort(key=lambda talker: float(talker.angles[0]))
        return dict(zip(_unique(f"az{round(float(t.angles[0])) % 360}" for t in talkers), talkers, strict=True))
    sources, block = listen(localizer, clip, clip.audio(device), None, POSSIBLE), BLOCK * localizer.stft.hop
    if marks:
        named = {name: by_marks(sources, turns, block) for name, turns in marks.items()}
    else:
        names = _unique(f"az{round(azimuth) % 360}" for azimuth in args.azimuth)
        named = dict(zip(names, at_seats(sources, args.azimuth, array), strict=True))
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
    for path, samples in zip(_paths(args, (f"source{n + 1}" for n in range(len(speech)))), speech, strict=True):
        warn_of_peak(path, write_audio(path, [samples], clip.sample_rate, clip.frames))
        print(path)
    return 0


def _paths(args: Namespace, names: Iterable[str]) -> list[Path]:
    safe = _unique(re.sub(r"[^\w.-]", "_", name) for name in names)
    paths = [args.output / f"{args.inputs[0].stem}_{name}.wav" for name in safe]
    for path in paths:
        refuse_overwriting(path, args)
    return paths


def _unique(names: Iterable[str]) -> Iterator[str]:
    seen: Counter[str] = Counter()
    for name in names:
        seen[name.casefold()] += 1
        yield name if seen[name.casefold()] == 1 else f"{name}({seen[name.casefold()]})"


def _with_progress(track: Iterable[Tensor], clip: Clip, label: str) -> Iterator[Tensor]:
    with Progress(clip, label) as progress:
        done = 0
        for part in track:
            progress.reach(done := done + len(part))
            yield part.cpu()
