"""Recordings of several people: separated whole, or cut into the utterances that a corpus marks."""

from __future__ import annotations

import glob
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from torchiva.corpus.reading import part_of
from torchiva.corpus.tasks import Tally, Task
from torchiva.extraction.jobs import Job, JobRunner
from torchiva.extraction.outcome import Outcome, written
from torchiva.geometry.steering import angles_of
from torchiva.io.clip import Clip
from torchiva.io.writing import writing
from torchiva.localization.talkers import Talker
from torchiva.localization.tracks import POSSIBLE, TALKER
from torchiva.separation.meeting import Meeting, alike_marks, name_talkers, tracks_beside
from torchiva.separation.selection import FAINT, by_marks, in_blocks
from torchiva.separation.turns import Spans

Record = Callable[[Outcome], None]


class Utterance(NamedTuple):
    """Its `speech` (time,), the `reasons` to doubt it, and its speaker's presence and direction then."""

    speech: Tensor
    reasons: list[str]
    presence: float
    azimuth: float
    elevation: float


def separate_meeting(
    runner: JobRunner, job: Job, clip: Clip, count: int | None, comment: str, record: Record
) -> Outcome:
    """Write the RTTM file `job.output` with its tracks, which replace all those of an earlier run."""
    meeting = Meeting(runner, part_of(clip, *job.segment(clip)), runner.array(job, clip))
    talkers = name_talkers(meeting.listen(count, TALKER), by_azimuth=job.array is not None)
    files = meeting.write(job.output, talkers, {}, comment, job.is_16_bit)
    scratch = job.output.parent.glob(f".{glob.escape(job.output.stem)}_*.wav.*.part")
    for path in {*tracks_beside(job.output), *scratch} - {file.path for file in files.values()}:
        path.unlink()
    outcome = written(job, meeting.faults, max(file.peak for file in files.values()))
    outcome = replace(outcome, turns={name: file.turns for name, file in files.items()})
    record(outcome)
    return outcome


def marked_utterances(runner: JobRunner, tasks: Sequence[Task], tally: Tally) -> Iterator[tuple[Task, Utterance]]:
    """Find the speakers of one recording, and cut each task's utterance from its speaker's track."""
    clip, marks = tasks[0].clip, tasks[0].marks
    meeting = Meeting(runner, clip, runner.array(tasks[0].job, clip))
    talkers, alike = (
        by_marks(meeting.listen(None, POSSIBLE), marks, meeting.block),
        alike_marks(marks, clip.sample_rate),
    )
    by_speaker: dict[str, list[Task]] = {}
    for task in sorted(tasks, key=lambda task: task.job.start):
        assert task.job.mark
        by_speaker.setdefault(task.job.mark.speaker, []).append(task)
    for name, theirs in by_speaker.items():
        if (talker := talkers.get(name)) is None:
            tally.fail((task.number for task in theirs), f"nobody was heard for {name}: give their azimuth")
            continue
        reasons = meeting.faults + ([alike[name]] if name in alike else [])
        spans = [task.job.segment(clip) for task in theirs]
        speech = cut_out(meeting.track(talker, marks[name]), spans)
        for task, samples, blocks in zip(theirs, speech, in_blocks(spans, meeting.block), strict=True):
            yield task, _describe(samples, reasons, talker, slice(*blocks))


def write_utterance(job: Job, clip: Clip, utterance: Utterance, comment: str, record: Record) -> Outcome:
    """The outcome is recorded before the file appears."""
    speech, reasons, presence, azimuth, elevation = utterance
    with writing(job.output, clip.sample_rate, len(speech), comment, job.is_16_bit) as writer:
        writer.write(speech.cpu())
        outcome = written(job, reasons, writer.peak, presence, azimuth, elevation)
        record(outcome)
    return outcome


def cut_out(parts: Iterable[Tensor], spans: Spans) -> Iterator[Tensor]:
    """Each of `spans` from a track that comes in consecutive `parts` (time,). They start in order, and may overlap."""
    held: deque[tuple[int, Tensor]] = deque()
    track, done = iter(parts), 0
    for start, stop in spans:
        while held and held[0][0] + len(held[0][1]) <= start:
            held.popleft()
        while done < stop:
            part = next(track)
            if done + len(part) > start:
                held.append((done, part))
            done += len(part)
        yield torch.cat([part[max(0, start - first) : stop - first] for first, part in held if first < stop])


def _describe(speech: Tensor, reasons: list[str], talker: Talker, blocks: slice) -> Utterance:
    if talker.activity[blocks].max() < FAINT:
        reasons = [*reasons, "its speaker was not heard in it, so the direction is that of their other turns"]
    azimuth, elevation = angles_of(talker.path[blocks].mean(0))
    return Utterance(speech, reasons, talker.presence, float(azimuth), float(elevation))
