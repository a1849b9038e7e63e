"""One process's share of a corpus. This thread computes, while others read, copy and write."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from itertools import groupby, takewhile
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from torchiva.core.devices import is_out_of_memory
from torchiva.corpus.batches import Shared, plan_batches, stack
from torchiva.corpus.meetings import marked_utterances, separate_meeting, write_utterance
from torchiva.corpus.reading import one_ahead, read_ahead
from torchiva.corpus.relay import Relay
from torchiva.corpus.tasks import Tally, Task
from torchiva.extraction.jobs import JobRunner
from torchiva.extraction.outcome import Outcome, write_output
from torchiva.extraction.pieces import Piece, Span, Voice

FILE_THREADS = 4  # for reading, and as many for writing


class Batch(NamedTuple):
    """The `recordings` (mic, time) that `groups` are cut from, and `padded`, their stack on the device, if any."""

    groups: list[Shared]
    recordings: list[Tensor]
    padded: Tensor | None = None


class Worker:
    """Does tasks, and settles each in the `tally`."""

    def __init__(self, runner: JobRunner, tally: Tally) -> None:
        self.runner, self.tally = runner, tally
        self.most_samples = float("inf")  # in a batch; it falls whenever memory runs out
        self.readers, self.copier = ThreadPoolExecutor(FILE_THREADS), ThreadPoolExecutor(1)
        self.writers = ThreadPoolExecutor(FILE_THREADS)
        self.writes: deque[Future[None]] = deque()

    @torch.inference_mode()
    def process(self, tasks: list[Task], batch_size: int | None, separate: bool, n_sources: int | None) -> None:
        short, others = list[Task](), list[Task]()
        for task in tasks:
            (short if self.runner.is_one_piece(task.job, task.clip) else others).append(task)
        recordings = ([*group] for _, group in groupby(others, lambda task: id(task.clip)))
        with self.readers, self.copier, self.writers:
            for batch in one_ahead(self._load, self._while_room(plan_batches(short, self.runner.device, batch_size))):
                self._extract(batch.result())
            for group in one_ahead(self._open, self._while_room(recordings)):
                with self.tally.attempt(task.number for task in group):
                    self._one_recording(group, separate, n_sources)
            for write in self.writes:
                write.result()
        self.tally.fail((task.number for task in tasks), "not tried, because the disk is full")

    def _while_room(self, items: Iterable[list]) -> Iterator[list]:
        return takewhile(lambda _: not self.tally.disk_is_full, items)

    def _load(self, groups: list[Shared]) -> Future[Batch]:
        """Start to read a batch, and then to copy it. Files that cannot be read drop out."""
        reads = [self.readers.submit(tasks[0].clip.read, first, last) for tasks, first, last in groups]

        def copy() -> Batch:
            batch = Batch([], [])
            for shared, read in zip(groups, reads, strict=True):
                with self.tally.attempt(shared.numbers):
                    batch.recordings.append(read.result())
                    batch.groups.append(shared)
            with _if_memory_allows():
                return batch._replace(padded=stack(batch.recordings, self.runner.device)) if batch.groups else batch
            return batch

        return self.copier.submit(copy)

    def _extract(self, batch: Batch) -> None:
        """As one batch if memory allows, and otherwise in halves."""
        groups, recordings, padded = batch
        if not groups:
            return
        sizes, rate = [recording.shape[1] for recording in recordings], groups[0].tasks[0].clip.sample_rate
        if len(sizes) * sizes[0] <= self.most_samples or len(groups) == 1:
            with _if_memory_allows():
                padded = stack(recordings, self.runner.device) if padded is None else padded
                voices = self.runner.in_batch([shared.tasks[0].job for shared in groups], rate, padded, sizes)
                return self._in_background(partial(self._write_batch, batch._replace(padded=None), voices))
            if len(groups) == 1:
                return self.tally.fail(groups[0].numbers, f"not enough memory on {self.runner.device}")
            self.most_samples = len(sizes) * sizes[0] / 2
        for half in (slice(len(groups) // 2), slice(len(groups) // 2, None)):
            self._extract(Batch(groups[half], recordings[half]))

    def _write_batch(self, batch: Batch, voices: Voice) -> None:
        voices = tree_map(Tensor.cpu, voices)
        for index, (tasks, first, last) in enumerate(batch.groups):
            piece = Piece(Span(first, first, last, last, 0, None), batch.recordings[index], voices.item(index))
            for task in tasks:
                self._write(task, partial(write_output, task.job, task.clip, [piece]))

    def _open(self, tasks: list[Task]) -> list[Task]:
        """Start to read the recording that they share."""
        job, clip = tasks[0].job, tasks[0].clip
        clip = read_ahead(clip, self.readers, self.runner.device, 0 if tasks[0].marks else job.window(clip)[0])
        return [task._replace(clip=clip) for task in tasks]

    def _one_recording(self, tasks: list[Task], separate: bool, n_sources: int | None) -> None:
        task = tasks[0]
        job, clip = task.job, task.clip
        if separate:
            self._write(task, partial(separate_meeting, self.runner, job, clip, n_sources))
        elif task.marks:
            for each, utterance in marked_utterances(self.runner, tasks, self.tally):
                self._in_background(partial(self._write, each, partial(write_utterance, each.job, clip, utterance)))
        else:
            self._write_as_they_come(task, self.runner.in_pieces(job, clip, self.runner.aim(job, clip)))

    def _write_as_they_come(self, task: Task, pieces: Iterable[Piece]) -> None:
        relay = Relay[Piece]()

        def write() -> None:
            with closing(relay):
                self._write(task, partial(write_output, task.job, task.clip, relay))

        relay.send(pieces, partial(self._in_background, write))

    def _write(self, task: Task, write: Callable[[str, Callable[[Outcome], None]], Outcome]) -> None:
        """`write` takes the output's comment, and a function that records its outcome."""
        with self.tally.attempt([task.number]):
            self.tally.settle(task.number, write(task.stamp.comment, partial(self.tally.ledger.record, task.stamp)))

    def _in_background(self, write: Callable[[], None]) -> None:
        while len(self.writes) >= FILE_THREADS:
            self.writes.popleft().result()
        self.writes.append(self.writers.submit(write))


@contextmanager
def _if_memory_allows() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
