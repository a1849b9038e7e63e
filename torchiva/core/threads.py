"""Sharing a CPU's threads between whole jobs, which scales better than sharing each small operation."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from itertools import chain, islice, starmap
from typing import TypeVar

import torch
from torch import Tensor

from torchiva.core.checks import is_readable

Result = TypeVar("Result")


def side_by_side(run: Callable[..., Result], jobs: Iterable[tuple], most: int) -> Iterator[Result]:
    """`starmap(run, jobs)`, with up to the `most` jobs at once, among which torch's threads are divided.

    Each job starts with a tensor. Unless that is on a CPU, with no gradient and no autocast, they run in turn.
    """
    jobs = iter(jobs)
    first = list(islice(jobs, 1))
    threads = torch.get_num_threads() if first and _is_plain(first[0][0]) else 1
    first += islice(jobs, min(most, threads) - 1)
    workers, jobs = len(first), chain(iter(first), jobs)
    del first  # so that those jobs' memory is freed once they are done
    if workers < 2:
        yield from starmap(run, jobs)
        return
    in_mode = torch.inference_mode()(run) if torch.is_inference_mode_enabled() else torch.no_grad()(run)
    pool = ThreadPoolExecutor(workers, initializer=_take_threads, initargs=(threads // workers,))
    pending: deque[Future[Result]] = deque()
    try:
        for job in jobs:
            pending.append(pool.submit(copy_context().run, in_mode, *job))
            if len(pending) > workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(threads)  # each worker's setting also became the default for new threads


def _is_plain(tensor: Tensor) -> bool:
    return tensor.is_cpu and is_readable(tensor) and not (torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"))


def _take_threads(count: int) -> None:
    torch.get_num_threads()  # a thread's first use of torch applies the default, which would undo the next line
    torch.set_num_threads(count)
