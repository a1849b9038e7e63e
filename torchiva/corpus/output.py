"""Joining extracted pieces into a file, and saying how far to trust it."""

from __future__ import annotations

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
from torch import Tensor

from torchiva.channels.report import ChannelHealth
from torchiva.corpus.job import Clip, Job
from torchiva.extraction.extractor import PRESENT
from torchiva.io.audio import read_comment, writing


@dataclass(frozen=True)
class Piece:
    """A stretch of the `recording` (mic, time) and what was extracted from it, on the CPU."""

    recording: Tensor
    speech: Tensor
    presence: float
    azimuth: float


@dataclass(frozen=True)
class Outcome:
    """`status` is "ok", "doubtful" or "failed", and `reasons` says why. The figures are those of the clearest piece."""

    status: str
    reasons: list[str]
    presence: float | None = None
    azimuth: float | None = None
    peak: float | None = None


def write_output(job: Job, clip: Clip, pieces: Iterable[Piece], fingerprint: str | None = None) -> Outcome:
    """Cross-fade `pieces` into `job.output`. With a `fingerprint`, the file also records its own outcome."""
    health, clearest, tail = ChannelHealth(clip.channels), (-1.0, 0.0), None
    with writing(job.output, clip.sample_rate, clip.frames) as writer:
        for piece in pieces:
            health.add(piece.recording)
            clearest, speech = max(clearest, (piece.presence, piece.azimuth)), piece.speech
            if tail is not None:
                rise = torch.linspace(0, torch.pi / 2, len(tail)).sin().square()
                speech = torch.cat([tail.lerp(speech[: len(tail)], rise), speech[len(tail) :]])
            writer.write(speech[: -clip.overlap])
            tail = speech[-clip.overlap :]
        assert tail is not None
        writer.write(tail)
        reasons = health.faults()
        health.require_direction()
        if clearest[0] < PRESENT:
            reasons.append(f"nobody seems to speak from {job.azimuth:g} degrees, so the output is turned down")
        outcome = Outcome("doubtful" if reasons else "ok", reasons, *clearest, writer.peak)
        if fingerprint:
            writer.comment = json.dumps({"torchiva": fingerprint, **asdict(outcome)})
    return outcome


def earlier_outcome(path: Path, fingerprint: str) -> Outcome | None:
    """The outcome that `path` records, if it was made from the same input and settings.

    Raises:
        FileExistsError: If `path` is somebody else's file.
    """
    if not path.exists():
        return None
    try:
        record = json.loads(read_comment(path))
        return Outcome(**record) if record.pop("torchiva") == fingerprint else None
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise FileExistsError(f"{path} is in the way, and is not a result of an earlier run: move it") from error
