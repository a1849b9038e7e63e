"""A user's files: which are kept for validation, and checking them before a run depends on them."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from tqdm import tqdm

from torchiva.io.files import describe_error

Item = TypeVar("Item")

EVERY = 16
MOST_NAMED = 10  # bad files, in one message


def held_out(items: Sequence[Item]) -> Sequence[Item]:
    """Every sixteenth item or, of fewer, the last."""
    return items[EVERY - 1 :: EVERY] or items[-1:]


def check_all(check: Callable[[Item], object], items: Sequence[Item], files: Iterable[Path], cache: Path) -> None:
    """Run `check` on all `items`, and raise one error for those that fail.

    A pass is remembered under `cache`, until the items or the `files` that they read change.
    """
    stamps = [(file.resolve(), file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    passed = cache / "checked" / hashlib.sha256(repr((check.__name__, items, stamps)).encode()).hexdigest()
    if passed.exists():
        return

    def fault(item: Item) -> str:
        try:
            check(item)
        except (ValueError, OSError) as error:
            return describe_error(error)
        return ""

    with ThreadPoolExecutor() as pool:
        results = tqdm(pool.map(fault, items), "Checking files", len(items), leave=False, disable=None)
        faults = [result for result in results if result]
    if faults:
        raise ValueError("\n  ".join([f"{len(faults)} of {len(items)} cannot be used:", *faults[:MOST_NAMED]]))
    passed.parent.mkdir(parents=True, exist_ok=True)
    passed.touch()
