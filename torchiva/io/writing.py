"""Writing mono audio files, a piece at a time. A file appears only when it is whole."""

from __future__ import annotations

import errno
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import soundfile
from torch import Tensor

from torchiva.io.files import atomic_path

LONGEST_WAV = 10**9  # samples; a longer file is RF64


class Writer:
    """Appends samples to the file that `writing` opened. `peak` is the largest magnitude so far."""

    def __init__(self, file: soundfile.SoundFile, path: Path) -> None:
        self._file, self._path, self.peak = file, path, 0.0

    def write(self, samples: Tensor) -> None:
        self.peak = max(self.peak, float(samples.abs().max()) if len(samples) else 0)
        if not samples.isfinite().all():
            raise ValueError(f"the output for {self._path} is not finite")
        if self.peak > 1 and self._file.format == "FLAC":
            raise ValueError(
                f"{self._path} would clip, as the output reaches {self.peak:.2f} of full scale: write a .wav"
            )
        self._file.write(samples.numpy(force=True))


@contextmanager
def writing(path: Path, sample_rate: int, frames: int, comment: str = "", is_16_bit: bool = False) -> Iterator[Writer]:
    """Write `frames` samples as 32-bit float WAV, which cannot clip, or as 24-bit FLAC.

    A WAV that `is_16_bit` is clipped at full scale, which the caller can tell from the writer's `peak`.
    """
    wav = "WAV" if frames < LONGEST_WAV else "RF64", "PCM_16" if is_16_bit else "FLOAT"
    formats = {".wav": wav, ".flac": ("FLAC", "PCM_24")}
    if path.suffix.lower() not in formats:
        raise ValueError(f"the output must be a .wav or .flac file, but got {path}")
    container, subtype = formats[path.suffix.lower()]
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_path(path) as scratch:
        scratch.touch()  # raises the system's own error, where libsndfile says only "System error"
        try:
            with soundfile.SoundFile(scratch, "w", sample_rate, 1, subtype, format=container) as file:
                if comment:
                    file.comment = comment
                yield Writer(file, path)
            is_whole = not frames or soundfile.info(scratch).frames == frames
        except (soundfile.LibsndfileError, AssertionError):  # soundfile asserts on a short write
            is_whole = False
        if not is_whole:
            raise OSError(errno.ENOSPC, "could not write the whole file: is the disk full?", str(path))


def write_audio(
    path: Path, parts: Iterable[Tensor], sample_rate: int, frames: int, comment: str = "", is_16_bit: bool = False
) -> float:
    """Write consecutive `parts` (time,), and return their peak."""
    with writing(path, sample_rate, frames, comment, is_16_bit) as writer:
        for part in parts:
            writer.write(part)
    return writer.peak
