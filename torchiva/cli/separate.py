"""`torchiva separate`."""

from __future__ import annotations

from argparse import Namespace

import torch

from torchiva.channels.report import ChannelHealth
from torchiva.cli.common import announce, kernels_for, refuse_overwriting, warn, with_progress
from torchiva.corpus.engine import Engine, choose_device
from torchiva.corpus.job import Clip, Job, find_clip
from torchiva.corpus.output import write_output
from torchiva.corpus.survey import survey
from torchiva.extraction.dereverberation import dereverberate
from torchiva.geometry.array import MicArray
from torchiva.geometry.spec import parse_array
from torchiva.io.audio import write_audio
from torchiva.localization.localizer import Localizer
from torchiva.separation.separator import Separator

MAX_BLIND_SAMPLES = 40_000_000  # times channels; blind separation holds the whole recording


def run(args: Namespace) -> int:
    if args.array is None and args.sources is None:
        raise ValueError("give --array, or give --sources to separate blindly")
    if args.array is None and args.weights:
        raise ValueError("blind separation uses no weights: give --array too")
    array = None if args.array is None else parse_array(args.array)
    clip = find_clip(tuple(args.inputs), array, args.channels)
    with kernels_for(clip):
        return _blindly(args, clip) if array is None else _by_direction(args, clip, array)


def _by_direction(args: Namespace, clip: Clip, array: MicArray) -> int:
    engine = Engine(array, args.weights, args.device, args.dereverb)
    localizer = Localizer(MicArray(array.positions), clip.sample_rate, engine.network)
    pieces = (piece.to(engine.device) for piece in with_progress(clip.pieces(), clip))
    talkers, faults = survey(localizer, clip, pieces, args.sources)
    warn(*faults)
    if not talkers:
        raise ValueError("found no talker: try torchiva check, or give --sources")
    jobs = [
        Job(clip.inputs, args.output / f"{clip.inputs[0].stem}_az{round(azimuth) % 360}.wav", azimuth)
        for azimuth in sorted(talker.azimuth for talker in talkers)
    ]
    for job in jobs:
        refuse_overwriting(job.output, args)
    for job in jobs:
        announce(job.output, write_output(job, clip, with_progress(engine.stream(job, clip), clip)))
    return 0


@torch.inference_mode()
def _blindly(args: Namespace, clip: Clip) -> int:
    if clip.frames * len(clip.channels) > MAX_BLIND_SAMPLES:
        seconds = MAX_BLIND_SAMPLES // (len(clip.channels) * clip.sample_rate)
        raise ValueError(f"blind separation takes up to {seconds} s of this recording: cut it, or give --array")
    device, health = choose_device(args.device), ChannelHealth(clip.channels)
    recording = torch.cat([*clip.disjoint_pieces()], 1)
    health.add(recording)
    warn(*health.faults())
    recording = dereverberate(recording.to(device), clip.sample_rate) if args.dereverb else recording.to(device)
    speech = Separator(None, clip.sample_rate)(recording, args.sources).speech.cpu()
    paths = [args.output / f"{clip.inputs[0].stem}_source{number + 1}.wav" for number in range(len(speech))]
    for path in paths:
        refuse_overwriting(path, args)
    for path, samples in zip(paths, speech, strict=True):
        write_audio(path, samples, clip.sample_rate)
        print(path)
    return 0
