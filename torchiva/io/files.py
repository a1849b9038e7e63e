"""Writing a file so that it appears whole or not at all, and putting file errors into words."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

_SCRATCH = re.compile(r"\.(.+)\.\d+\.part", re.DOTALL)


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
