"""Short recordings with known directions, which are extracted several at once."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from torchiva.corpus.reading import to_device
from torchiva.corpus.tasks import Task

CPU_BATCH, GPU_BATCH = 640_000, 40_000_000  # samples times channels: 10 s and about 10 minutes of 4 at 16 kHz


class Shared(NamedTuple):
    """Tasks that are cut from one extraction of the samples from `first` to `last`."""

    tasks: list[Task]
    first: int
    last: int

    @property
    def numbers(self) -> list[int]:
        return [task.number for task in self.tasks]


def plan_batches(tasks: list[Task], device: torch.device, batch_size: int | None) -> Iterator[list[Shared]]:
    """Runs of one kind and like length, longest first, so that a lack of memory shows at once."""
    budget = CPU_BATCH if device.type == "cpu" else GPU_BATCH
    batch: list[Shared] = []
    for _, group in groupby(sorted(tasks, key=_work), _work):
        task, *others = group
        if batch:
            (longest, *_), first, last = batch[0]
            room = batch_size or budget // ((last - first) * len(longest.clip.channels))
            if len(batch) >= room or _kind(task) != _kind(longest):
                yield batch
                batch = []
        batch.append(Shared([task, *others], *task.job.window(task.clip)))
    if batch:
        yield batch


def stack(recordings: list[Tensor], device: torch.device) -> Tensor:
    """Recordings (mic, time) of any lengths, as (batch, mic, time) on the device."""
    return to_device(pad_sequence([recording.T for recording in recordings], batch_first=True).mT.contiguous(), device)


def _kind(task: Task) -> tuple:
    """What the tasks of a batch share."""
    return task.clip.sample_rate, id(task.job.array), task.job.elevation is None


def _work(task: Task) -> tuple:
    """Equal for the segments of one extraction. The longest sort first."""
    job, (first, last) = task.job, task.job.window(task.clip)
    return _kind(task), first - last, job.inputs, task.clip.channels, first, job.azimuth, job.elevation or 0
