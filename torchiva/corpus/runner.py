"""Extracting a whole corpus: resumable, batched, and with files read and written while the device works."""

from __future__ import annotations

import errno
import hashlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from torch import Tensor
from tqdm import tqdm

from torchiva import __version__
from torchiva.corpus.engine import Engine
from torchiva.corpus.job import Clip, Job, check_channels, find_clip
from torchiva.corpus.output import Outcome, Piece, earlier_outcome, write_output
from torchiva.corpus.plan import plan_jobs
from torchiva.corpus.processes import join_team
from torchiva.corpus.report import check_report_path, write_report
from torchiva.geometry.array import MicArray
from torchiva.io.files import describe_error, remove_scratch_files
from torchiva.weights import shipped_weights

CPU_BATCH, GPU_BATCH = 640_000, 40_000_000  # samples times channels: 10 s and about 10 minutes of 4 at 16 kHz
FILE_THREADS = 4
DISK_FULL = (errno.ENOSPC, errno.EDQUOT)

Value = TypeVar("Value")


class Task(NamedTuple):
    number: int
    job: Job
    clip: Clip
    fingerprint: str


def extract_corpus(
    source: str | PathLike[str],
    out: str | PathLike[str],
    array: MicArray,
    azimuth: float | None = None,
    *,
    elevation: float = 0.0,
    channels: Sequence[int] | None = None,
    weights: str | PathLike[str] | None = None,
    dereverb: bool = False,
    device: str | None = None,
    batch_size: int | None = None,
) -> list[tuple[Job, Outcome]]:
    """Extract every recording of a folder or a manifest into `out`, and write `out/report.csv`.

    A file that fails does not stop the others. A second run redoes only what is missing or has changed. Under
    `torchrun`, the processes share the files, and each returns all the results.

    Args:
        azimuth: For a folder, or for manifest rows that give none.
        channels: The channel (from 0) of each microphone, in place of the array's own map.
        dereverb: Whether WPE takes out late reverberation first.
        device: A GPU if there is one, by default.
        batch_size: Files in a batch. By default it suits their length and the device.
    """
    if batch_size is not None and batch_size < 1:
        raise ValueError(f"the batch size must be at least 1, but got {batch_size}")
    channels = None if channels is None else check_channels(channels, len(array))
    folder = Path(out)
    jobs = plan_jobs(Path(source), folder, azimuth, elevation)
    check_report_path(folder)
    with join_team() as team:
        engine = Engine(array, weights, device, dereverb, team.local_rank)
        folder.mkdir(parents=True, exist_ok=True)
        share = dict(list(enumerate(jobs))[team.rank :: team.size])
        remove_scratch_files(job.output for job in share.values())
        network = hashlib.sha256(Path(weights or shipped_weights()).read_bytes()).hexdigest()
        with tqdm(total=len(share), unit="file", disable=team.rank > 0 or None) as progress:
            run = _Run(engine, channels, f"{__version__} {network} {array} {dereverb}", progress)
            run.process(share, batch_size)
        outcomes = team.merge(run.outcomes)
        results = [(job, outcomes[number]) for number, job in enumerate(jobs)]
        if team.rank == 0:
            write_report(folder, results)
    return results


class _Run:
    """One process's share. Each job ends with an entry in `outcomes`."""

    def __init__(self, engine: Engine, channels: Sequence[int] | None, settings: str, progress: tqdm) -> None:
        self.engine, self.channels, self.settings, self.progress = engine, channels, settings, progress
        self.outcomes: dict[int, Outcome] = {}
        self.disk_is_full = False

    def process(self, jobs: dict[int, Job], batch_size: int | None) -> None:
        tasks = [task for number, job in jobs.items() if (task := self._attempt(number, self._inspect, number, job))]
        budget = CPU_BATCH if self.engine.device.type == "cpu" else GPU_BATCH
        with ThreadPoolExecutor(FILE_THREADS) as pool:
            writes: deque[Future[None]] = deque()
            for batch in self._read_ahead(_batches([t for t in tasks if not t.clip.is_long], budget, batch_size), pool):
                if self.disk_is_full:
                    break
                while len(writes) > len(batch) + FILE_THREADS:
                    writes.popleft().result()
                writes.extend(pool.submit(self._write, task, [piece]) for task, piece in self._extract(batch))
            for write in writes:
                write.result()
        for task in tasks:
            if task.clip.is_long and not self.disk_is_full:
                self._write(task, self.engine.stream(task.job, task.clip))
        for number in jobs.keys() - self.outcomes.keys():
            self._settle(number, Outcome("failed", ["not tried, because the disk is full"]))

    def _inspect(self, number: int, job: Job) -> Task | None:
        clip = find_clip(job.inputs, self.engine.array, self.channels, job.start, job.end)
        files = [(path.name, (status := path.stat()).st_size, status.st_mtime_ns) for path in job.inputs]
        facts = self.settings, files, clip.channels, clip.first, clip.frames, float(job.azimuth), float(job.elevation)
        fingerprint = hashlib.sha256(ascii(facts).encode()).hexdigest()[:24]
        if (outcome := earlier_outcome(job.output, fingerprint)) is None:
            return Task(number, job, clip, fingerprint)
        self._settle(number, outcome)
        return None

    def _read_ahead(
        self, batches: Iterable[list[Task]], pool: ThreadPoolExecutor
    ) -> Iterator[list[tuple[Task, Tensor]]]:
        """Each batch with its audio, while the next is being read. Files that cannot be read drop out."""
        reading: list[tuple[Task, Future[list[Tensor] | None]]] = []
        for batch in [*batches, []]:
            ready = reading
            reading = [(task, pool.submit(self._attempt, task.number, list, task.clip.pieces())) for task in batch]
            if read := [(task, pieces[0]) for task, future in ready if (pieces := future.result())]:
                yield read

    def _extract(self, batch: list[tuple[Task, Tensor]]) -> list[tuple[Task, Piece]]:
        tasks, recordings = zip(*batch, strict=True)
        try:
            pieces = self.engine.extract([task.job for task in tasks], recordings, tasks[0].clip.sample_rate)
        except MemoryError as error:
            for task in tasks:
                self._settle(task.number, Outcome("failed", [describe_error(error)]))
            return []
        return list(zip(tasks, pieces, strict=True))

    def _write(self, task: Task, pieces: Iterable[Piece]) -> None:
        if outcome := self._attempt(task.number, write_output, task.job, task.clip, pieces, task.fingerprint):
            self._settle(task.number, outcome)

    def _attempt(self, number: int, step: Callable[..., Value], *args: Any) -> Value | None:
        """Run a step of one job. A fault in its input or output fails that job alone."""
        try:
            return step(*args)
        except (ValueError, OSError, MemoryError) as error:
            self.disk_is_full |= getattr(error, "errno", None) in DISK_FULL
            self._settle(number, Outcome("failed", [describe_error(error)]))
            return None

    def _settle(self, number: int, outcome: Outcome) -> None:
        self.outcomes[number] = outcome
        self.progress.update()


def _batches(tasks: list[Task], budget: int, batch_size: int | None) -> Iterator[list[Task]]:
    """Runs of one rate and like length, longest first, so that a lack of memory shows at once."""
    batch: list[Task] = []
    for task in sorted(tasks, key=lambda task: (task.clip.sample_rate, -task.clip.frames)):
        if batch:
            longest = batch[0].clip
            room = batch_size or budget // (longest.frames * len(longest.channels))
            if len(batch) >= room or task.clip.sample_rate != longest.sample_rate:
                yield batch
                batch = []
        batch.append(task)
    if batch:
        yield batch
