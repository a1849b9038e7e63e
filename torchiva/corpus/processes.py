"""Sharing a corpus between the processes that `torchrun` starts."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import TypeVar

import torch.distributed as dist

Value = TypeVar("Value")


@dataclass(frozen=True)
class Processes:
    rank: int = 0
    size: int = 1
    local_rank: int = 0

    def merge(self, share: dict[int, Value]) -> dict[int, Value]:
        """Every process's share, once all have finished."""
        shares = [share] * self.size
        if self.size > 1:
            dist.all_gather_object(shares, share)
        return {index: value for part in shares for index, value in part.items()}


@contextmanager
def join_processes() -> Iterator[Processes]:
    """Join the caller's process group, or the one that `torchrun` describes, or work alone."""
    starting = "TORCHELASTIC_RUN_ID" in os.environ and not dist.is_initialized()
    if starting:
        dist.init_process_group("gloo", timeout=timedelta(days=30))  # one share can take far longer than another
    try:
        grouped = dist.is_available() and dist.is_initialized()
        yield (
            Processes(dist.get_rank(), dist.get_world_size(), int(os.environ.get("LOCAL_RANK", 0)))
            if grouped
            else Processes()
        )
    finally:
        if starting:
            dist.destroy_process_group()
