"""`torchiva extract`."""

from __future__ import annotations

import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path

from tqdm import tqdm

from torchiva.array_spec import parse_array
from torchiva.corpus.engine import Engine
from torchiva.corpus.job import Clip, Job, find_clip
from torchiva.corpus.output import Piece, write_output
from torchiva.extractor import PRESENT
from torchiva.primitives import unfused

FUSE_FROM = 4_000_000  # samples times channels, from which the fused kernels repay the time that they take to load


def run(args: Namespace) -> int:
    job = Job(tuple(args.inputs), args.output, args.azimuth, args.elevation)
    for source in filter(None, (*job.inputs, Path(args.array), args.weights)):
        if source.exists() and job.output.exists() and job.output.samefile(source):
            raise ValueError(f"the output {job.output} is also an input: choose another name")
    array = parse_array(args.array)
    clip = find_clip(job.inputs, array, args.channels)
    pieces = Engine(array, args.weights, args.device).stream(job, clip)
    with unfused() if clip.frames * len(array) < FUSE_FROM else nullcontext():
        outcome = write_output(job, clip, _with_progress(pieces, clip))

    assert outcome.presence is not None and outcome.peak is not None
    for reason in outcome.reasons:
        print(f"torchiva: warning: {reason}", file=sys.stderr)
    if outcome.peak > 1:
        print(
            f"torchiva: warning: the output reaches {outcome.peak:.2f} of full scale; it is not clipped",
            file=sys.stderr,
        )
    verdict = f"talker found at {outcome.azimuth:.0f} degrees" if outcome.presence >= PRESENT else "no talker found"
    print(f"{job.output}: {verdict} (presence {outcome.presence:.2f})")
    return 0


def _with_progress(pieces: Iterator[Piece], clip: Clip) -> Iterator[Piece]:
    with tqdm(total=clip.frames // clip.sample_rate, unit="s", leave=False, disable=not clip.is_long or None) as bar:
        for piece in pieces:
            yield piece
            bar.update(min(bar.total - bar.n, round((len(piece.speech) - clip.overlap) / clip.sample_rate)))
