"""One process's share of a corpus: batched, and with files read and written while the device works."""

from __future__ import annotations

import errno
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple, TypeVar

from torch import Tensor
from tqdm import tqdm

from torchiva.core.checks import check_size
from torchiva.core.devices import is_out_of_memory
from torchiva.corpus.ledger import Ledger, Stamp
from torchiva.extraction.jobs import Job, JobRunner
from torchiva.extraction.outcome import Outcome, write_output
from torchiva.extraction.pieces import Piece
from torchiva.io.clip import Clip, find_clip
from torchiva.io.files import describe_error

CPU_BATCH, GPU_BATCH = 640_000, 40_000_000  # samples times channels: 10 s and about 10 minutes of 4 at 16 kHz
FILE_THREADS = 4
DISK_FULL = (errno.ENOSPC, errno.EDQUOT)

Value = TypeVar("Value")


class Task(NamedTuple):
    number: int
    job: Job
    clip: Clip
    stamp: Stamp

    @property
    def samples(self) -> int:
        first, last = self.job.window(self.clip)
        return last - first

    @property
    def kind(self) -> tuple:
        """What the tasks of a batch share."""
        return self.clip.sample_rate, id(self.job.array), self.job.elevation is None

    @property
    def work(self) -> tuple:
        """Segments for which this is equal are cut from one extraction. The longest sort first."""
        job = self.job
        return self.kind, -self.samples, job.inputs, job.window(self.clip), job.azimuth, job.elevation or 0


Shared = list[Task]  # of equal `work`


class Worker:
    """Each job ends with an outcome. A fault in its input or output fails that job alone."""

    def __init__(
        self, runner: JobRunner, ledger: Ledger, channels: Sequence[int] | None, settings: str, progress: tqdm
    ) -> None:
        self.runner, self.ledger, self.channels, self.settings, self.progress = (
            runner,
            ledger,
            channels,
            settings,
            progress,
        )
        self.outcomes: dict[int, Outcome] = {}
        self.disk_is_full, self.most_samples = False, float("inf")  # the second falls whenever memory runs out

    def process(self, jobs: dict[int, Job], batch_size: int | None) -> dict[int, Outcome]:
        tasks = [task for number, job in jobs.items() if (task := self._attempt([number], self._inspect, number, job))]
        short = [task for task in tasks if self.runner.is_one_piece(task.job, task.clip)]
        budget = CPU_BATCH if self.runner.device.type == "cpu" else GPU_BATCH
        with ThreadPoolExecutor(FILE_THREADS) as pool:
            writes: deque[Future[None]] = deque()
            for batch in self._read_ahead(_batches(short, budget, batch_size), pool):
                if self.disk_is_full:
                    break
                while len(writes) > len(batch) + FILE_THREADS:
                    writes.popleft().result()
                for shared, piece in self._extract(batch):
                    writes.extend(pool.submit(self._write, task, [piece]) for task in shared)
            for write in writes:
                write.result()
        for task in tasks:
            if task.number not in self.outcomes and not self.disk_is_full:
                self._write(task, self._pieces(task))
        for number in jobs.keys() - self.outcomes.keys():
            self._settle(number, Outcome("failed", ["not tried, because the disk is full"]))
        return self.outcomes

    def _inspect(self, number: int, job: Job) -> Task | None:
        clip = find_clip(job.inputs, job.array, self.channels)
        check_size(len(clip.channels), clip.sample_rate)
        stamp = Stamp.of(job, clip, self.settings)
        if (outcome := self.ledger.finished(job, stamp)) is None:
            return Task(number, job, clip, stamp)
        self._settle(number, outcome)
        return None

    def _read_ahead(
        self, batches: Iterable[list[Shared]], pool: ThreadPoolExecutor
    ) -> Iterator[list[tuple[Shared, Tensor]]]:
        """Each batch with its audio, while the next is being read. Files that cannot be read drop out."""

        def read(shared: Shared) -> Tensor | None:
            job, clip = shared[0].job, shared[0].clip
            return self._attempt([task.number for task in shared], clip.read, *job.window(clip))

        reading: list[tuple[Shared, Future[Tensor | None]]] = []
        for batch in [*batches, []]:
            ready, reading = reading, [(shared, pool.submit(read, shared)) for shared in batch]
            if found := [(shared, audio) for shared, future in ready if (audio := future.result()) is not None]:
                yield found

    def _extract(self, batch: list[tuple[Shared, Tensor]]) -> list[tuple[Shared, Piece]]:
        """As one batch if memory allows, and otherwise in halves."""
        groups, recordings = zip(*batch, strict=True)
        samples = len(batch) * groups[0][0].samples
        if samples <= self.most_samples or len(batch) == 1:
            try:
                pieces = self.runner.in_batch([g[0].job for g in groups], [g[0].clip for g in groups], recordings)
                return list(zip(groups, pieces, strict=True))
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
            if len(batch) == 1:
                for task in groups[0]:
                    self._settle(task.number, Outcome("failed", [f"not enough memory on {self.runner.device}"]))
                return []
            self.most_samples = samples / 2
        return self._extract(batch[: len(batch) // 2]) + self._extract(batch[len(batch) // 2 :])

    def _pieces(self, task: Task) -> Iterator[Piece]:
        yield from self.runner.in_pieces(task.job, task.clip, self.runner.aim(task.job, task.clip))

    def _write(self, task: Task, pieces: Iterable[Piece]) -> None:
        def write() -> None:
            outcome = write_output(
                task.job, task.clip, pieces, task.stamp.comment, partial(self.ledger.record, task.stamp)
            )
            self._settle(task.number, outcome)

        self._attempt([task.number], write)

    def _attempt(self, numbers: list[int], step: Callable[..., Value], *args: Any) -> Value | None:
        try:
            return step(*args)
        except (ValueError, OSError, MemoryError, RuntimeError) as error:
            if isinstance(error, RuntimeError) and not is_out_of_memory(error):
                raise
            self.disk_is_full |= getattr(error, "errno", None) in DISK_FULL
            for number in numbers:
                self._settle(number, Outcome("failed", [describe_error(error)]))
            return None

    def _settle(self, number: int, outcome: Outcome) -> None:
        self.outcomes[number] = outcome
        self.progress.update()


def _batches(tasks: list[Task], budget: int, batch_size: int | None) -> Iterator[list[Shared]]:
    """Runs of one kind and like length, longest first, so that a lack of memory shows at once."""
    batch: list[Shared] = []
    for _, group in groupby(sorted(tasks, key=lambda task: task.work), lambda task: task.work):
        shared = list(group)
        if batch:
            longest = batch[0][0]
            room = batch_size or budget // (longest.samples * len(longest.clip.channels))
            if len(batch) >= room or shared[0].kind != longest.kind:
                yield batch
                batch = []
        batch.append(shared)
    if batch:
        yield batch
