"""`torchiva calibrate`."""

from __future__ import annotations

from argparse import Namespace
from pathlib import Path

import numpy as np
import torch

from torchiva.cli.common import kernels_for, open_inputs, refuse_overwriting, warn
from torchiva.cli.drawing import draw_array
from torchiva.geometry.array import MicArray
from torchiva.geometry.estimation import estimate_positions
from torchiva.geometry.orientation import oriented
from torchiva.io.clip import Clip, find_clip
from torchiva.io.files import atomic_path
from torchiva.io.tables import parse_number
from torchiva.localization.localizer import Localizer


@torch.inference_mode()
def run(args: Namespace) -> int:
    if args.output.suffix.lower() in (".json", ".xml", ".cfg", ".wav", ".flac"):
        raise ValueError(f"the geometry is written as a table, so name it .csv, not {args.output.suffix}")
    _, clip = open_inputs(Namespace(**vars(args), array=None))
    refuse_overwriting(args.output, Namespace(inputs=[*args.inputs, *(file for file, _ in args.talker)]))
    stated = [_azimuth(text) for _, text in args.talker]
    with kernels_for(clip):
        positions, error, evidence = estimate_positions(clip.audio(), clip.sample_rate)
        found = [_heard_at(find_clip([Path(file)], None, args.channels), positions) for file, _ in args.talker]
    positions, doubt = oriented(positions, found, stated)
    names = [channel + 1 for channel in clip.channels]
    warn(*(f"channel {name} is faulty, so its position is made up" for name in np.array(names)[~evidence.usable]))
    rows = [",".join(f"{1000 * value:z.1f}" for value in position) for position in positions]
    args.output.parent.mkdir(parents=True, exist_ok=True)
    with atomic_path(args.output) as scratch:
        note = f"# Estimated from a recording, to about {1000 * error:.1f} mm. {doubt}"
        scratch.write_text("\n".join([note.strip(), "x (mm),y (mm),z (mm)", *rows, ""]))
    print(draw_array(MicArray(positions), names), end="\n\n")
    print(f"{args.output}: {len(names)} microphones, to about {1000 * error:.1f} mm. {doubt}".strip())
    return 0


def _heard_at(clip: Clip, positions: np.ndarray) -> float:
    """The azimuth of its clearest talker."""
    if len(clip.channels) != len(positions):
        raise ValueError(f"{clip.recording.name} has {len(clip.channels)} channels, but the array has {len(positions)}")
    talkers = Localizer(MicArray(positions), clip.sample_rate).talkers(clip.audio())
    if not talkers:
        raise ValueError(f"found no talker in {clip.recording.name}")
    return float(talkers[0].angles[0])


def _azimuth(text: str) -> float:
    if (degrees := parse_number(text.removesuffix("°"))) is None or abs(degrees) > 360:
        raise ValueError(f"expected --talker FILE AZIMUTH, with degrees from -360 to 360, but got {text!r}")
    return degrees
