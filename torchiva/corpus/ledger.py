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
        return cls(_digest(facts), _digest([str(path.resolve()) for path in job.inputs]))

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
        if not job.output.exists():
            return None
        try:
            with open_sound(job.output) as file:
                found = json.loads(file.comment)
            is_current = found["torchiva"] == stamp.torchiva
        except (ValueError, KeyError, TypeError) as error:
            raise FileExistsError(
                f"{job.output} is in the way, and is not a result of an earlier run: move it"
            ) from error
        if is_current:
            return self.outcomes.get(stamp.torchiva)
        if found["source"] == stamp.source if "source" in found else names_of(self.out, job) in self.reported:
            return None
        raise FileExistsError(f"{job.output} is the result of another recording: move it, or choose another folder")

    def record(self, stamp: Stamp, outcome: Outcome) -> None:
        with self.lock, self.journal.open("a") as file:
            file.write("\n" + json.dumps([stamp.torchiva, asdict(outcome)]))


def _digest(facts: object) -> str:
    return hashlib.sha256(ascii(facts).encode()).hexdigest()[:24]
