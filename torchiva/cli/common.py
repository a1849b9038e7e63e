"""What the commands on one recording share."""

from __future__ import annotations

import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TypeVar

from tqdm import tqdm

from torchiva.corpus.job import Clip
from torchiva.corpus.output import Outcome
from torchiva.extraction.extractor import PRESENT
from torchiva.primitives import unfused

FUSE_FROM = 4_000_000  # samples times channels, from which the fused kernels repay the time that they take to load

Item = TypeVar("Item")


def warn(*messages: str) -> None:
    for message in messages:
        print(f"torchiva: warning: {message}", file=sys.stderr)


def announce(output: Path, outcome: Outcome) -> None:
    assert outcome.presence is not None and outcome.peak is not None
    if outcome.peak > 1:
        warn(f"{output} reaches {outcome.peak:.2f} of full scale; it is not clipped")
    verdict = f"talker found at {outcome.azimuth:.0f} degrees" if outcome.presence >= PRESENT else "no talker found"
    print(f"{output}: {verdict} (presence {outcome.presence:.2f})")


def refuse_overwriting(output: Path, args: Namespace) -> None:
    for source in filter(None, (*args.inputs, args.array and Path(args.array), getattr(args, "weights", None))):
        if source.exists() and output.exists() and output.samefile(source):
            raise ValueError(f"the output {output} is also an input: choose another name")


def kernels_for(clip: Clip) -> AbstractContextManager[None]:
    return unfused() if clip.frames * len(clip.channels) < FUSE_FROM else nullcontext()


def with_progress(pieces: Iterator[Item], clip: Clip) -> Iterator[Item]:
    yield from tqdm(pieces, total=clip.piece_count, unit="piece", leave=False, disable=not clip.is_long or None)
