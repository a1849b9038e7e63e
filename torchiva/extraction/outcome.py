"""Joining extracted pieces into a file, and saying how far to trust it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from torchiva.channels.report import ChannelReport, describe_spans
from torchiva.core.spans import cross_fade, joined, runs
from torchiva.extraction.jobs import Job
from torchiva.extraction.pieces import PRESENT, Piece
from torchiva.io.clip import Clip
from torchiva.io.rttm import Turns
from torchiva.io.writing import writing

TURNED_DOWN = 10 ** (-18 / 10)  # of the reference microphone's power, in each second
NOTED_SECONDS, DOUBTFUL_SECONDS = 4, 10  # from which a stretch that is turned down is listed, and casts doubt


@dataclass(frozen=True)
class Outcome:
    """`status` is "ok", "doubtful", "failed" or "skipped", and `reasons` says why.

    Attributes:
        presence: That of the clearest piece, as are `azimuth` and `elevation`. Those are None with no known array.
        peak: Of the output, where 1 is full scale.
        turned_down: The stretches, in seconds of the recording, in which the output is far below the microphone.
        turns: For a meeting that was separated, each talker's, in seconds.
    """

    status: str
    reasons: list[str]
    presence: float | None = None
    azimuth: float | None = None
    peak: float | None = None
    elevation: float | None = None
    turned_down: list[tuple[float, float]] = field(default_factory=list)
    turns: dict[str, Turns] = field(default_factory=dict)


def write_output(
    job: Job, clip: Clip, pieces: Iterable[Piece], comment: str = "", record: Callable[[Outcome], None] | None = None
) -> Outcome:
    """Cross-fade `pieces` into `job.output`, with this `comment`. The outcome is recorded before the file appears."""
    (start, stop), rate = job.segment(clip), clip.sample_rate
    report, findings, quiet = (
        ChannelReport(clip.channels, rate),
        list[tuple[float, float, float]](),
        list[tuple[float, float]](),
    )

    def parts() -> Iterator[tuple[int, Tensor]]:
        for piece in pieces:
            span, voice = piece.span, piece.voice
            report.add(piece.recording, voice.health, span.first)
            findings.append((float(voice.presence), float(voice.azimuth), float(voice.elevation)))
            first, last = max(start, span.start), min(stop, span.stop)
            wanted = slice(first - span.first, last - span.first)
            speech, heard = voice.speech[wanted].cpu(), piece.recording[int(voice.health.reference), wanted].cpu()
            quiet.extend(
                (first / rate + a, min(last / rate, first / rate + b)) for a, b in _turned_down(speech, heard, rate)
            )
            yield first - start, speech

    with writing(job.output, rate, stop - start, comment, job.is_16_bit) as writer:
        for samples in cross_fade(parts(), stop - start, torch.empty(0)):
            writer.write(samples)
        report.require_direction()
        outcome = _judge(job, report.faults(), max(findings), quiet, writer.peak)
        if record:
            record(outcome)
    return outcome


def _judge(
    job: Job, reasons: list[str], clearest: tuple[float, float, float], quiet: list[tuple[float, float]], peak: float
) -> Outcome:
    presence, azimuth, elevation = clearest
    down = [(a, b) for a, b in joined(quiet, 0.01) if b - a >= NOTED_SECONDS]
    if presence < PRESENT:
        where = "" if job.azimuth is None else f" from {job.azimuth:g} degrees"
        reasons.append(f"nobody seems to speak{where}, so the output is turned down")
    elif any(b - a >= DOUBTFUL_SECONDS for a, b in down):
        reasons.append(describe_turned_down(down))
    return replace(written(job, reasons, peak, presence, azimuth, elevation), turned_down=down)


def written(
    job: Job,
    reasons: list[str],
    peak: float,
    presence: float | None = None,
    azimuth: float | None = None,
    elevation: float | None = None,
) -> Outcome:
    """The outcome of a job whose output was written. Any of `reasons` casts doubt on it."""
    if job.is_16_bit and peak > 1:
        reasons = [*reasons, f"it reaches {peak:.2f} of full scale, and is clipped to fit 16 bits"]
    if job.array is None:
        azimuth = elevation = None
    return Outcome("doubtful" if reasons else "ok", reasons, presence, azimuth, peak, elevation)


def describe_turned_down(spans: list[tuple[float, float]]) -> str:
    seconds = sum(stop - start for start, stop in spans)
    return f"{seconds:.0f} s are turned down, as the talker is silent or elsewhere: {describe_spans(spans)}"


def _turned_down(speech: Tensor, heard: Tensor, sample_rate: int) -> list[tuple[int, int]]:
    """In whole seconds."""
    output, microphone = (
        torch.stack([part.var(correction=0) for part in x.split(sample_rate)]) for x in (speech, heard)
    )
    return runs(output < TURNED_DOWN * microphone)
