"""`torchiva extract`."""

from __future__ import annotations

from argparse import Namespace

from torchiva.array_spec import parse_array
from torchiva.cli.common import kernels_for, refuse_overwriting, warn, with_progress
from torchiva.corpus.engine import Engine
from torchiva.corpus.job import Job, find_clip
from torchiva.corpus.output import write_output
from torchiva.extractor import PRESENT


def run(args: Namespace) -> int:
    job = Job(tuple(args.inputs), args.output, args.azimuth, args.elevation)
    refuse_overwriting(job.output, args)
    array = parse_array(args.array)
    clip = find_clip(job.inputs, array, args.channels)
    pieces = Engine(array, args.weights, args.device).stream(job, clip)
    with kernels_for(clip):
        outcome = write_output(job, clip, with_progress(pieces, clip))

    assert outcome.presence is not None and outcome.peak is not None
    warn(*outcome.reasons)
    if outcome.peak > 1:
        warn(f"the output reaches {outcome.peak:.2f} of full scale; it is not clipped")
    verdict = f"talker found at {outcome.azimuth:.0f} degrees" if outcome.presence >= PRESENT else "no talker found"
    print(f"{job.output}: {verdict} (presence {outcome.presence:.2f})")
    return 0
