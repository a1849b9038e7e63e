"""`torchiva extract`."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Iterator

import torch

from torchiva import plots
from torchiva.cli.common import Progress, kernels_for, open_inputs, refuse_overwriting, warn, warn_of_peak
from torchiva.core.checks import check_size
from torchiva.extraction.jobs import Job, JobRunner
from torchiva.extraction.outcome import Outcome, describe_turned_down, write_output
from torchiva.extraction.pieces import PRESENT, Piece


def run(args: Namespace) -> int:
    refuse_overwriting(args.output, args)
    array, clip = open_inputs(args)
    check_size(len(clip.channels), clip.sample_rate)
    job = Job(tuple(args.inputs), args.output, args.azimuth, args.elevation, array=array)
    runner, clearest = JobRunner(args.weights, args.device, args.dereverb, args.follow), list[Piece]()

    def pieces() -> Iterator[Piece]:
        with Progress(clip, "Extracting") as progress:
            for piece in runner.in_pieces(job, clip, aim):
                clearest[:] = [max([*clearest, piece], key=lambda each: float(each.voice.presence))]
                progress.reach(piece.span.stop)
                yield piece

    with kernels_for(clip), torch.inference_mode():
        aim = runner.aim(job, clip)
        outcome = write_output(job, clip, pieces())
        _announce(job, outcome)
        if args.plot:
            span, recording, voice = clearest[0]
            extractor = runner.extractor(aim.array, clip.sample_rate)
            result = extractor.analyze(recording, span.azimuth, elevation=voice.elevation)
            plots.extraction(args.plot, extractor.array, clip.sample_rate, recording.cpu(), result, float(span.azimuth))
    return 0


def _announce(job: Job, outcome: Outcome) -> None:
    assert outcome.presence is not None and outcome.peak is not None
    warn(*outcome.reasons)
    warn_of_peak(job.output, outcome.peak)
    verdict = "talker found" if outcome.presence >= PRESENT else "no talker found"
    if outcome.presence >= PRESENT and outcome.azimuth is not None:
        verdict += f" at {outcome.azimuth:.0f} degrees" + f", elevation {outcome.elevation:.0f}" * bool(
            outcome.elevation
        )
    print(f"{job.output}: {verdict} (presence {outcome.presence:.2f})")
    if outcome.turned_down and outcome.status == "ok":
        print(describe_turned_down(outcome.turned_down))
