"""Naming files, writing them so that they appear whole or not at all, and putting their errors into words."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

_SCRATCH = re.compile(r"\.(.+)\.\d+\.part", re.DOTALL)


def unique_names(names: Iterable[str]) -> Iterator[str]:
    """Repeats are numbered, whatever their letter case."""
    seen: Counter[str] = Counter()
    for name in names:
        seen[name.casefold()] += 1
        yield name if seen[name.casefold()] == 1 else f"{name}({seen[name.casefold()]})"


def file_names(names: Iterable[str]) -> Iterator[str]:
    """Any text, as different names that stay inside one folder.

    >>> list(file_names(["../Ann", "bo", "Bo"]))
    ['.._Ann', 'bo', 'Bo(2)']
    """
    return unique_names(re.sub(r"[^\w.-]", "_", name) for name in names)


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Yield a scratch path beside `path`, and move it into place if the block succeeds."""
    if path.exists() and not path.is_file():
        raise ValueError(f"cannot write {path}: it exists, and is not a regular file")
    scratch = path.with_name(f".{path.name}.{os.getpid()}.part")
    try:
        yield scratch
        scratch.replace(path)
    except OSError as error:
        if error.filename in (None, str(scratch)):
            error.filename = str(path)
        raise
    finally:
        scratch.unlink(missing_ok=True)


def remove_scratch_files(paths: Iterable[Path]) -> None:
    """Delete what a killed process left half written on its way to any of `paths`."""
    targets = set(paths)
    for folder in {path.parent for path in targets}:
        for scratch in folder.glob(".*.part"):
            if (match := _SCRATCH.fullmatch(scratch.name)) and folder / match[1] in targets:
                scratch.unlink(missing_ok=True)


def describe_error(error: BaseException) -> str:
    """One line for a user, without Python's error number."""
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return str(error) or "out of memory"
