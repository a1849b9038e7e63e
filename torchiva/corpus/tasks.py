"""The jobs that are still to do, and the outcomes of those that are not."""

from __future__ import annotations

import errno
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from tqdm import tqdm

from torchiva.core.checks import check_size
from torchiva.core.devices import is_out_of_memory
from torchiva.core.spans import joined
from torchiva.corpus.ledger import Ledger, Stamp, digest
from torchiva.extraction.jobs import Job
from torchiva.extraction.outcome import Outcome
from torchiva.io.clip import Clip
from torchiva.io.files import describe_error
from torchiva.separation.turns import Spans

DISK_FULL = (errno.ENOSPC, errno.EDQUOT)
THROUGHOUT = 0.95  # the share of a recording from which a lone mark says nothing of who is meant

Group = dict[int, Job]  # by their numbers in the corpus


class Task(NamedTuple):
    """A job that is to be done. If its speaker is to be found, `marks` are all those of the recording, in samples."""

    number: int
    job: Job
    clip: Clip
    stamp: Stamp
    marks: dict[str, Spans]


class Tally:
    """Each job ends with an outcome. A fault in its input or output fails that job alone."""

    def __init__(self, ledger: Ledger, progress: tqdm) -> None:
        self.ledger, self.progress, self.disk_is_full = ledger, progress, False
        self.outcomes: dict[int, Outcome] = {}

    def settle(self, number: int, outcome: Outcome) -> None:
        self.progress.update(number not in self.outcomes)
        self.outcomes[number] = outcome

    def fail(self, numbers: Iterable[int], reason: str) -> None:
        """Those of them that have no outcome yet."""
        for number in numbers:
            if number not in self.outcomes:
                self.settle(number, Outcome("failed", [reason]))

    @contextmanager
    def attempt(self, numbers: Iterable[int]) -> Iterator[None]:
        """Bad input, a file error or a lack of memory ends the block, and fails these jobs."""
        try:
            yield
        except (ValueError, OSError, MemoryError, RuntimeError) as error:
            if isinstance(error, RuntimeError) and not is_out_of_memory(error):
                raise
            self.disk_is_full |= getattr(error, "errno", None) in DISK_FULL
            self.fail(numbers, describe_error(error))


def group_jobs(jobs: Sequence[Job]) -> list[Group]:
    """Each job by itself, but for those of one recording whose speakers are to be found, which is done once."""
    groups: dict[object, Group] = {}
    for number, job in enumerate(jobs):
        key = (job.inputs, job.channels, id(job.array)) if job.mark and job.azimuth is None else number
        groups.setdefault(key, {})[number] = job
    return list(groups.values())


def pending_tasks(group: Group, channels: Sequence[int] | None, settings: str, tally: Tally) -> list[Task]:
    """Read only the headers, and settle the jobs that are finished already or cannot be done."""
    tasks = []
    with tally.attempt(group):
        clip = next(iter(group.values())).clip(channels)
        check_size(len(clip.channels), clip.sample_rate)
        marks = _marks(group.values(), clip)
        settings += digest(sorted(marks.items()))
        for number, job in group.items():
            with tally.attempt([number]):
                stamp = Stamp.of(job, clip, settings + (job.mark.speaker if job.mark and marks else ""))
                if outcome := tally.ledger.finished(job, stamp):
                    tally.settle(number, outcome)
                else:
                    tasks.append(Task(number, job, clip, stamp, marks))
    return tasks


def _marks(jobs: Iterable[Job], clip: Clip) -> dict[str, Spans]:
    marks: dict[str, Spans] = {}
    for speaker, start, end in (job.mark for job in jobs if job.mark and job.azimuth is None):
        first = round(start * clip.sample_rate)
        last = clip.frames if end is None else min(clip.frames, round(end * clip.sample_rate))
        if first < last:
            marks.setdefault(speaker, []).append((first, last))
    lengths = [last - first for turns in marks.values() for first, last in turns]
    if len(lengths) == 1 and lengths[0] >= THROUGHOUT * clip.frames:
        return {}
    return {speaker: joined(turns, 0) for speaker, turns in marks.items()}
