"""Reading audio files, at any place and in bounded memory, with errors that name the cause."""

from __future__ import annotations

import io
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import soundfile
import torch
from torch import Tensor

from torchiva.io.headers import Samples, locate_samples

UNKNOWN_LENGTH = 2**62  # libsndfile reports more frames than this when a FLAC file does not give its length
PIECE = 2**16
UNRECOGNISED = 1  # libsndfile's error
RAW_BYTES = {"PCM_U8": 1, "ULAW": 1, "ALAW": 1, "PCM_16": 2, "PCM_24": 3, "PCM_32": 4, "FLOAT": 4, "DOUBLE": 8}
REORDERED = (3, 5, 6, 7, 8)  # channel counts for which Ogg's order is not WAV's


class _Sequential(soundfile.SoundFile):
    def seekable(self) -> bool:
        """Otherwise soundfile seeks after each read, which fails at the end of a FLAC file of unknown length."""
        return False


class _Samples(io.FileIO):
    """A file as if it held its samples alone."""

    def __init__(self, path: Path, samples: Samples) -> None:
        super().__init__(path)
        self.samples = samples
        self.seek(0)

    def seek(self, position: int, whence: int = 0) -> int:
        base = (0, self.tell(), self.samples.size)[whence]
        return super().seek(self.samples.offset + base + position) - self.samples.offset

    def tell(self) -> int:
        return super().tell() - self.samples.offset


class AudioFile:
    """One file. It is open only while it is read.

    A WAV whose header gives too small a size, as when its recorder was killed, is read whole.

    Attributes:
        frames: The length in samples.
    """

    def __init__(self, path: Path) -> None:
        self.path, self._is_low_24 = path, False
        self._raw: Samples | None = None
        with open_sound(path) as file:
            self.sample_rate, self.channels, self.frames, self._subtype = (
                file.samplerate,
                file.channels,
                file.frames,
                file.subtype,
            )
            if file.format == "OGG" and file.channels in REORDERED and not _is_by_libsndfile(path):
                raise ValueError(
                    f"{path} is Ogg with {file.channels} channels, which encoders reorder and filter as surround "
                    "sound: decode it to WAV with the program that made it"
                )
        if samples := locate_samples(path):
            in_slots = (samples.bits, samples.block) == (24, 4 * self.channels)
            if in_slots or not samples.is_whole:
                self._read_as_raw(samples, in_slots)
        if self.frames >= UNKNOWN_LENGTH:
            with open_sound(path) as file:
                self.frames = sum(iter(lambda: len(file.read(PIECE, "int16")), 0))

    def read(self, start: int, stop: int) -> np.ndarray:
        """Those samples as float32 (channel, time)."""
        with self._open() as file:
            if start:
                file.seek(start)
            if self._is_low_24:
                part = (file.read(stop - start, "int32", always_2d=True) << 8).astype(np.float32) / 2**31
            else:
                part = file.read(stop - start, "float32", always_2d=True)
        if len(part) < stop - start:
            raise ValueError(f"{self.path} is truncated: it ends before its stated length")
        return part.T

    def _read_as_raw(self, samples: Samples, in_slots: bool) -> None:
        """24 bits `in_slots` of 32 lie in the low bytes if ALSA wrote them, and in the high ones otherwise."""
        subtype = "PCM_32" if in_slots else self._subtype
        if samples.block == RAW_BYTES.get(subtype, -1) * self.channels:
            self._raw, self._subtype, self.frames = samples, subtype, samples.size // samples.block
            with self._open() as sound:
                blocks = iter(lambda: sound.read(PIECE, "int32").tobytes(), b"")
                first = next((block for block in blocks if any(block)), b"") if in_slots else b""
            self._is_low_24 = any(first[::4])
        elif (kept := self.frames * RAW_BYTES.get(subtype, 0) * self.channels) < samples.size - 8 * (self.channels + 1):
            raise ValueError(f"{self.path} holds about {samples.size - kept} bytes of audio that its header leaves out")

    @contextmanager
    def _open(self) -> Iterator[soundfile.SoundFile]:
        if self._raw is None:
            with open_sound(self.path) as file:
                yield file
        else:
            settings = self.sample_rate, self.channels, self._subtype, "LITTLE", "RAW"
            with _Samples(self.path, self._raw) as raw, _Sequential(raw, "r", *settings) as file:
                yield file


def _is_by_libsndfile(path: Path) -> bool:
    """It alone keeps the channels of an Ogg file in the order that they came."""
    with path.open("rb") as file:
        return b"ENCODER=libsndfile" in file.read(4096)


class Recording:
    """One multichannel file, or several files whose channels are taken side by side."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self.name, self._files = " + ".join(map(str, paths)), [AudioFile(path) for path in paths]
        if len({(file.sample_rate, file.frames) for file in self._files}) > 1:
            found = "; ".join(f"{file.path}: {file.frames} samples at {file.sample_rate} Hz" for file in self._files)
            raise ValueError(f"the files of one recording must have one rate and length, but got {found}")
        self.sample_rate, self.frames = self._files[0].sample_rate, self._files[0].frames
        self.channels = sum(file.channels for file in self._files)

    def read(self, start: int, stop: int) -> Tensor:
        """Those samples as float32 (channel, time)."""
        return torch.from_numpy(np.concatenate([file.read(start, stop) for file in self._files]))


def read_audio(path: Path) -> tuple[Tensor, int]:
    """A whole file as float32 (channel, time), and its sample rate."""
    recording = Recording([path])
    return recording.read(0, recording.frames), recording.sample_rate


@contextmanager
def open_sound(path: Path) -> Iterator[soundfile.SoundFile]:
    """By its content, whatever its name."""
    if path.exists() and not (path.is_file() or path.is_dir()):
        raise ValueError(f"{path} is not a regular file")
    with path.open("rb") as raw:
        if not path.stat().st_size:
            raise ValueError(f"{path} is empty")
        try:
            with _Sequential(os.dup(raw.fileno())) as file:
                yield file
        except soundfile.LibsndfileError as error:
            if error.code == UNRECOGNISED:
                raise ValueError(
                    f"{path} is not audio in a format that can be read: convert M4A, video or raw samples to WAV or "
                    "FLAC"
                ) from error
            raise ValueError(f"{path} is damaged or truncated: {error.error_string}") from error
