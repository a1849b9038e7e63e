"""What the commands on one recording share."""

from __future__ import annotations

import sys
from argparse import Namespace
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from tqdm import tqdm

from torchiva import plots
from torchiva.geometry.array import MicArray
from torchiva.geometry.estimation import estimate_positions
from torchiva.geometry.spec import parse_array
from torchiva.io.clip import Clip, find_clip
from torchiva.primitives import unfused

FUSE_FROM = 4_000_000  # samples times channels, from which the fused kernels repay the time that they take to load
PROGRESS_FROM = 60  # seconds of recording


def warn(*messages: str) -> None:
    for message in messages:
        print(f"torchiva: warning: {message}", file=sys.stderr)


def warn_of_peak(output: Path, peak: float) -> None:
    if peak > 1:
        warn(f"{output} reaches {peak:.2f} of full scale; it is not clipped")


def open_inputs(args: Namespace) -> tuple[MicArray | None, Clip]:
    """The array, if one is given, and the recording. What could not be finished is refused first."""
    if args.array is None and any(getattr(args, name, None) is not None for name in ("azimuth", "elevation")):
        raise ValueError(
            "an angle means nothing without the array: give --array too, or find it with torchiva calibrate"
        )
    if getattr(args, "plot", None):
        refuse_overwriting(args.plot, args)
        plots.check_path(args.plot)
    array = None if args.array is None else parse_array(args.array)
    return array, find_clip(args.inputs, array, args.channels)


def estimated_array(clip: Clip) -> MicArray:
    return MicArray(estimate_positions(clip.audio(), clip.sample_rate).positions)


def refuse_overwriting(output: Path, args: Namespace) -> None:
    named = (getattr(args, name, None) for name in ("array", "weights", "rttm"))
    for source in map(Path, filter(None, (*args.inputs, *named))):
        if source.exists() and output.exists() and output.samefile(source):
            raise ValueError(f"the output {output} is also an input: choose another name")


def kernels_for(clip: Clip) -> AbstractContextManager[None]:
    return unfused() if clip.frames * len(clip.channels) < FUSE_FROM else nullcontext()


class Progress(tqdm):
    """Seconds of a long recording that are done."""

    def __init__(self, clip: Clip, label: str) -> None:
        self.sample_rate, seconds = clip.sample_rate, clip.frames // clip.sample_rate
        super().__init__(desc=label, total=seconds, unit="s", leave=False, disable=seconds < PROGRESS_FROM or None)

    def reach(self, sample: int) -> None:
        self.update(sample // self.sample_rate - self.n)
