"""`torchiva locate`."""

from __future__ import annotations

import json
from argparse import Namespace
from dataclasses import asdict

from torchiva import plots
from torchiva.cli.common import kernels_for, refuse_overwriting, warn, with_progress
from torchiva.corpus.job import find_clip
from torchiva.corpus.survey import survey
from torchiva.geometry.array import MicArray
from torchiva.geometry.spec import parse_array
from torchiva.localization.localizer import Localizer


def run(args: Namespace) -> int:
    if args.plot:
        refuse_overwriting(args.plot, args)
        plots.check_path(args.plot)
    array = parse_array(args.array)
    clip = find_clip(tuple(args.inputs), array, args.channels)
    localizer = Localizer(MicArray(array.positions), clip.sample_rate)
    with kernels_for(clip):
        talkers, faults = survey(localizer, clip, with_progress(clip.pieces(), clip), args.sources)
    warn(*faults)
    if args.json:
        print(json.dumps([{name: round(value, 3) for name, value in asdict(talker).items()} for talker in talkers]))
    else:
        rows = [f"{talker.azimuth:7.0f}  {talker.presence:8.2f}  {talker.seconds:7.1f}" for talker in talkers]
        print("\n".join(["azimuth  presence  seconds", *rows]) if rows else "No talker found.")
    if args.plot:
        plots.direction_over_time(args.plot, localizer, clip, [talker.azimuth for talker in talkers])
    return 0
