"""Corpora that are written back in their own form, with files that list the outputs."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, Protocol

from torchiva.corpus.ledger import FOLDER, digest
from torchiva.extraction.jobs import Job
from torchiva.extraction.outcome import Outcome
from torchiva.io.audio import AudioFile
from torchiva.io.files import atomic_path, file_names
from torchiva.io.rttm import Turns
from torchiva.separation.meeting import track_paths

AUDIO = "wav"  # the folder of the outputs
NEVER_RUN = "Only audio files are read, and commands are never run: write the audio to files, and list those"

Results = list[tuple[Job, Outcome]]


class Listing(Protocol):
    """A corpus at `path`: its `jobs`, the files that are `skipped` and why, and the `names` that it may write."""

    path: Path
    jobs: list[Job]
    skipped: dict[Path, str]
    names: list[str]

    def render(self, results: Results) -> dict[str, bytes]:
        """The files that list what was written, given a result for each of `jobs`."""


class Output(NamedTuple):
    """An audio file that was written. If it is a meeting's track, it has a `speaker` and their `turns`."""

    path: Path
    sample_rate: int
    frames: int
    speaker: str | None
    turns: Turns

    @property
    def seconds(self) -> float:
        return self.frames / self.sample_rate


def output_names(ids: list[str]) -> list[Path]:
    return [Path(AUDIO, f"{name}.wav") for name in file_names(ids)]


def outputs_of(name: str, job: Job, outcome: Outcome) -> Iterator[Output]:
    """Nothing if the job failed. The speakers of a meeting are named after it, so that each is unique in the corpus."""
    if outcome.turns:
        for turns, path in zip(outcome.turns.values(), track_paths(job.output, outcome.turns), strict=True):
            if turns:
                seat = path.stem.removeprefix(f"{job.output.stem}_")
                yield _output(path, f"{name}-{seat}", turns)
    elif outcome.status != "failed":
        yield _output(job.output, None, [])


def turn_id(speaker: str, start: float, end: float) -> str:
    """As Kaldi's recipes name them, so that they sort by speaker and then by time.

    >>> turn_id("monday-az60", 1.5, 12)
    'monday-az60-0000150-0001200'
    """
    return f"{speaker}-{round(100 * start):07}-{round(100 * end):07}"


def earlier_files(out: Path, listing: Listing) -> list[str]:
    """The names that an earlier run wrote for this corpus. Any other file in the way is refused."""
    ours = _record(out, listing).read_text(encoding="utf-8").splitlines() if _record(out, listing).exists() else []
    if taken := next((name for name in listing.names if name not in ours and (out / name).exists()), None):
        raise FileExistsError(f"{out / taken} is in the way, and was not made from this corpus: choose another folder")
    return ours


def write_listing(out: Path, listing: Listing, results: Results) -> None:
    earlier, files = earlier_files(out, listing), listing.render(results)
    _write(_record(out, listing), "\n".join({*earlier, *files}).encode())
    for name, content in files.items():
        _write(out / name, content)
    for name in set(earlier) - set(files):
        (out / name).unlink(missing_ok=True)


def _record(out: Path, listing: Listing) -> Path:
    """The file that names those which were written for this corpus."""
    return out / FOLDER / f"listing-{digest(str(listing.path.resolve()))}"


def _output(path: Path, speaker: str | None, turns: Turns) -> Output:
    file = AudioFile(path)
    return Output(path.absolute(), file.sample_rate, file.frames, speaker, turns)


def _write(path: Path, content: bytes) -> None:
    with atomic_path(path) as scratch:
        scratch.write_bytes(content)
