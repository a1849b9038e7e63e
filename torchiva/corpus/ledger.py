"""What an output folder already holds, so that a run can resume and can never replace another's results.

Each output's comment field has a fingerprint of its input and settings, and one of where that input lay. Outcomes are
added, as they come, to a journal in a hidden folder, which one run at a time may hold.
"""

from __future__ import annotations

import hashlib
import json
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock, Timeout

from torchiva.corpus.report import Row, names_of
from torchiva.extraction.jobs import Job
from torchiva.extraction.outcome import Outcome
from torchiva.io.audio import open_sound
from torchiva.io.clip import Clip
from torchiva.separation.meeting import track_paths, tracks_beside

FOLDER = ".torchiva"


class Stamp(NamedTuple):
    """`torchiva` changes with anything that changes the result, and `source` only with the recording's place."""

    torchiva: str
    source: str

    @classmethod
    def of(cls, job: Job, clip: Clip, settings: str) -> Stamp:
        files = [(path.name, (status := path.stat()).st_size, status.st_mtime_ns) for path in job.inputs]
        angles = [angle and float(angle) + 0 for angle in (job.azimuth, job.elevation)]
        facts = settings, files, clip.channels, job.segment(clip), angles, job.array, job.array and job.array.front
        return cls(digest((*facts, job.is_16_bit)), digest([str(path.resolve()) for path in job.inputs]))

    @property
    def comment(self) -> str:
        return json.dumps(self._asdict())


@contextmanager
def holding(out: Path) -> Iterator[None]:
    """Wait until no other run writes to `out`, and keep others waiting. A killed run lets go by itself."""
    (out / FOLDER).mkdir(parents=True, exist_ok=True)
    lock = FileLock(out / FOLDER / "lock")
    try:
        lock.acquire(blocking=False)
    except Timeout:
        print(f"torchiva: waiting for another run that is writing to {out}", file=sys.stderr)
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


class Ledger:
    """Process `rank`'s view of the folder `out`, whose report has these `rows`."""

    def __init__(self, out: Path, rows: list[Row], rank: int) -> None:
        self.out, self.journal, self.lock = out, out / FOLDER / f"outcomes-{rank}.jsonl", threading.Lock()
        self.reported = {(row["path"], row.get("output")) for row in rows}
        self.outcomes: dict[str, Outcome] = {}
        for journal in (out / FOLDER).glob("outcomes-*.jsonl"):
            for line in journal.read_text().splitlines():
                with suppress(ValueError, TypeError):  # the last line of a killed run may be cut short
                    key, record = json.loads(line)
                    self.outcomes[key] = Outcome(**record | {"turned_down": [*map(tuple, record["turned_down"])]})

    def finished(self, job: Job, stamp: Stamp) -> Outcome | None:
        """The job's outcome, if its output was made from the same input and settings.

        Raises:
            FileExistsError: If the output's name is taken by any file but a result of the same recording.
        """
        if job.output.suffix == ".rttm":
            return self._finished_meeting(job, stamp)
        is_current = job.output.exists() and self._is_current(job.output, job, stamp)
        return self.outcomes.get(stamp.torchiva) if is_current else None

    def _finished_meeting(self, job: Job, stamp: Stamp) -> Outcome | None:
        """An RTTM file has no place for a stamp, so the tracks beside it stand for it."""
        tracks = {path: self._is_current(path, job, stamp) for path in tracks_beside(job.output)}
        if not job.output.exists():
            return None
        if not tracks:
            raise in_the_way(job.output)
        outcome = self.outcomes.get(stamp.torchiva)
        return outcome if outcome and tracks == dict.fromkeys(track_paths(job.output, outcome.turns), True) else None

    def _is_current(self, path: Path, job: Job, stamp: Stamp) -> bool:
        try:
            with open_sound(path) as file:
                found = json.loads(file.comment)
            if found["torchiva"] == stamp.torchiva:
                return True
        except (ValueError, KeyError, TypeError) as error:
            raise in_the_way(path) from error
        if found["source"] == stamp.source if "source" in found else names_of(self.out, job) in self.reported:
            return False
        raise FileExistsError(f"{path} is the result of another recording: move it, or choose another folder")

    def record(self, stamp: Stamp, outcome: Outcome) -> None:
        with self.lock, self.journal.open("a") as file:
            file.write("\n" + json.dumps([stamp.torchiva, asdict(outcome)]))


def in_the_way(path: Path) -> FileExistsError:
    return FileExistsError(f"{path} is in the way, and is not a result of an earlier run: move it")


def digest(facts: object) -> str:
    return hashlib.sha256(ascii(facts).encode()).hexdigest()[:24]
