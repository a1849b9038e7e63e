"""`torchiva extract`."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Iterator

from torchiva import plots
from torchiva.cli.common import announce, kernels_for, refuse_overwriting, warn, with_progress
from torchiva.corpus.engine import Engine
from torchiva.corpus.job import Job, find_clip
from torchiva.corpus.output import Piece, write_output
from torchiva.extraction.extractor import Extraction
from torchiva.geometry.spec import parse_array


def run(args: Namespace) -> int:
    job = Job(tuple(args.inputs), args.output, args.azimuth, args.elevation)
    refuse_overwriting(job.output, args)
    if args.plot:
        plots.check_path(args.plot)
    array = parse_array(args.array)
    clip = find_clip(job.inputs, array, args.channels)
    engine, clearest = Engine(array, args.weights, args.device, args.dereverb), list[Piece]()

    def pieces() -> Iterator[Piece]:
        for piece in with_progress(engine.stream(job, clip), clip):
            clearest[:] = [max([*clearest, piece], key=lambda each: each.presence)]
            yield piece

    with kernels_for(clip):
        outcome = write_output(job, clip, pieces())
        warn(*outcome.reasons)
        announce(job.output, outcome)
        if args.plot:
            recording = clearest[0].recording
            result = Extraction(*(part[0] for part in engine.analyze([job], [recording], clip.sample_rate)))
            plots.extraction(args.plot, array, clip.sample_rate, recording, result, job.azimuth)
    return 0
