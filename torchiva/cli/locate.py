"""`torchiva locate`."""

from __future__ import annotations

import json
from argparse import Namespace

import torch

from torchiva import plots
from torchiva.cli.common import Progress, estimated_array, kernels_for, open_inputs, warn
from torchiva.geometry.estimation import GeometryError
from torchiva.localization.localizer import Localizer
from torchiva.localization.tracks import TALKER
from torchiva.separation.meeting import listen


@torch.inference_mode()
def run(args: Namespace) -> int:
    array, clip = open_inputs(args)
    with kernels_for(clip):
        if array is None:
            try:
                array = estimated_array(clip)
            except GeometryError as error:
                raise ValueError(f"{error}: give --array") from error
            warn("with no --array, only the angles between the talkers mean anything")
        localizer = Localizer(array.microphones_only(), clip.sample_rate, args.weights)
        with Progress(clip, "Listening") as progress:
            talkers, faults = listen(localizer, clip, clip.audio(), args.sources, TALKER, progress.reach)
        warn(*faults)
        rows = [(*map(float, talker.angles), talker.presence, talker.seconds) for talker in talkers]
        if args.json:
            names = "azimuth", "elevation", "presence", "seconds"
            print(json.dumps([{name: round(value, 3) for name, value in zip(names, row, strict=True)} for row in rows]))
        else:
            lines = ["{:7.0f}  {:9.0f}  {:8.2f}  {:7.1f}".format(*row) for row in rows]
            print("\n".join(["azimuth  elevation  presence  seconds", *lines]) if rows else "No talker found.")
        if args.plot:
            speech, seconds = localizer.speech_in(clip.audio()), clip.frames / clip.sample_rate
            plots.direction_over_time(args.plot, speech, localizer.azimuths, seconds, [row[0] for row in rows])
    return 0
