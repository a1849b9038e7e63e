"""Reading and writing audio files, a piece at a time, with errors that name the cause."""

from __future__ import annotations

import errno
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryFile

import numpy as np
import soundfile
import torch
from torch import Tensor

from torchiva.io.files import atomic_path

UNKNOWN_LENGTH = 2**62  # libsndfile reports more frames than this when a FLAC file does not give its length
STREAMED_SIZE = 0x7FFF0000  # programs that write WAV to a pipe claim at least this many bytes, as they cannot know
PIECE = 2**16
_SHORTFALL = re.compile(r"^\s*(?:data|SSND|Riff size|riff) : (\d+) \(should be (\d+)\)", re.MULTILINE)


class _Sequential(soundfile.SoundFile):
    def seekable(self) -> bool:
        """Otherwise soundfile seeks after each read, which fails at the end of a FLAC file of unknown length."""
        return False


class Recording:
    """One multichannel file, or several files whose channels are taken side by side. Use it in a `with` block.

    Attributes:
        frames: The length in samples.
    """

    def __init__(self, paths: Sequence[Path]) -> None:
        self.name = " + ".join(map(str, paths))
        with ExitStack() as stack:
            self._files = [stack.enter_context(_open(path)) for path in paths]
            shapes = [(file.samplerate, _length(file, path)) for file, path in zip(self._files, paths, strict=True)]
            if len(set(shapes)) > 1:
                found = "; ".join(
                    f"{path}: {n} samples at {rate} Hz" for path, (rate, n) in zip(paths, shapes, strict=True)
                )
                raise ValueError(f"the files of one recording must have one rate and length, but got {found}")
            self._stack = stack.pop_all()
        self.sample_rate, self.frames = shapes[0]
        self.channels = sum(file.channels for file in self._files)

    def __enter__(self) -> Recording:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def read(self, frames: int) -> Tensor:
        """The next `frames` samples, as float32 (channel, time)."""
        parts = [_read(file, frames) for file in self._files]
        if any(len(part) < frames for part in parts):
            raise ValueError(f"{self.name} is truncated: it ends before its stated length")
        return torch.from_numpy(np.concatenate([part.T for part in parts]))

    def skip(self, frames: int) -> None:
        """Pass over the first `frames` samples."""
        if frames and all(file.frames < UNKNOWN_LENGTH for file in self._files):
            with _decoding(self.name):
                for file in self._files:
                    file.seek(frames)
        else:
            for done in range(0, frames, PIECE):
                self.read(min(PIECE, frames - done))


def read_audio(path: Path) -> tuple[Tensor, int]:
    """A whole file as float32 (channel, time), and its sample rate."""
    with Recording([path]) as recording:
        return recording.read(recording.frames), recording.sample_rate


def read_comment(path: Path) -> str:
    with _open(path) as file:
        return file.comment


class Writer:
    """Appends mono samples to the file that `writing` opened.

    Attributes:
        peak: The largest magnitude so far.
        comment: Text that the finished file is to hold.
    """

    def __init__(self, file: soundfile.SoundFile, path: Path) -> None:
        self._file, self._path, self.peak, self.comment = file, path, 0.0, ""

    def write(self, samples: Tensor) -> None:
        self.peak = max(self.peak, float(samples.abs().max()) if len(samples) else 0)
        if not samples.isfinite().all():
            raise ValueError(f"the output for {self._path} is not finite")
        if self.peak > 1 and self._file.subtype != "FLOAT":
            raise ValueError(
                f"{self._path} would clip, as the output reaches {self.peak:.2f} of full scale: write a .wav"
            )
        self._file.write(samples.numpy(force=True))


@contextmanager
def writing(path: Path, sample_rate: int, frames: int) -> Iterator[Writer]:
    """Write `frames` mono samples: 32-bit float WAV, which cannot clip, or 24-bit FLAC. It appears only when whole."""
    formats = {".wav": ("WAV" if frames < 10**9 else "RF64", "FLOAT"), ".flac": ("FLAC", "PCM_24")}
    if path.suffix.lower() not in formats:
        raise ValueError(f"the output must be a .wav or .flac file, but got {path}")
    container, subtype = formats[path.suffix.lower()]
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_path(path) as scratch:
        scratch.touch()  # raises the system's own error, where libsndfile says only "System error"
        try:
            with soundfile.SoundFile(scratch, "w", sample_rate, 1, subtype, format=container) as file:
                yield (writer := Writer(file, path))
                if writer.comment and container != "FLAC":
                    file.comment = writer.comment
            if writer.comment and container == "FLAC":
                _add_flac_comment(scratch, writer.comment)
            with _open(scratch) as written:
                whole = written.frames == frames or not frames
        except (soundfile.LibsndfileError, AssertionError):  # soundfile asserts on a short write
            whole = False
        if not whole:
            raise OSError(errno.ENOSPC, "could not write the whole file: is the disk full?", str(path))


def _add_flac_comment(path: Path, comment: str) -> None:
    """FLAC takes its tags only before its samples, so the file is written again."""
    with TemporaryFile(dir=path.parent) as spare:
        with path.open("rb") as original:
            shutil.copyfileobj(original, spare)
        spare.seek(0)
        with (
            soundfile.SoundFile(spare) as old,
            soundfile.SoundFile(path, "w", old.samplerate, 1, old.subtype, format="FLAC") as new,
        ):
            new.comment = comment
            for block in old.blocks(PIECE, dtype="int32"):
                new.write(block)


def write_audio(path: Path, samples: Tensor, sample_rate: int) -> None:
    """A whole mono file, as `writing` makes it."""
    with writing(path, sample_rate, len(samples)) as writer:
        writer.write(samples)


@contextmanager
def _decoding(name: object) -> Iterator[None]:
    try:
        yield
    except soundfile.LibsndfileError as error:
        raise ValueError(f"{name} is damaged, truncated or not audio: {error.error_string}") from error


def _open(path: Path) -> soundfile.SoundFile:
    with path.open("rb") as raw:
        if not path.is_file():
            raise ValueError(f"{path} is not a regular file")
        if not raw.read(1):
            raise ValueError(f"{path} is empty")
    with _decoding(path):
        return _Sequential(os.fsencode(path) if os.name == "posix" else path)


def _read(file: soundfile.SoundFile, frames: int) -> np.ndarray:
    with _decoding(os.fsdecode(file.name)):
        return file.read(frames, "float32", always_2d=True)


def _length(file: soundfile.SoundFile, path: Path) -> int:
    for claimed, present in (map(int, sizes) for sizes in _SHORTFALL.findall(file.extra_info)):
        streamed = claimed >= STREAMED_SIZE and file.format in ("WAV", "WAVEX")
        if present + 8 < claimed and not streamed:
            raise ValueError(f"{path} is truncated: its header gives {claimed} bytes, but {present} are there")
    if file.frames < UNKNOWN_LENGTH:
        return file.frames
    with _open(path) as counted:
        return sum(iter(lambda: len(_read(counted, PIECE)), 0))
