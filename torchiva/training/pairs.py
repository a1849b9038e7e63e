"""A user's own mixtures and their references, as a manifest lists them."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from torchiva.core.spans import even_parts
from torchiva.corpus.manifest import read_manifest
from torchiva.extraction.jobs import Job
from torchiva.geometry.array import MicArray
from torchiva.io.audio import Recording
from torchiva.io.clip import Clip, find_clip
from torchiva.io.files import describe_error
from torchiva.training.files import check_all, held_out

HEADINGS = ("reference", "target")  # of the column that names the reference
PIECE_SECONDS = 30  # the most that is checked, or validated on, at once
# How far from 1 a reference's gain in its mixture may seem: this, plus this for each time that the rest is as loud
GAIN_ERROR, CHANCE = 0.4, 0.1
SAMPLED = 16  # rows, by which direct sounds are judged


@dataclass(frozen=True)
class Pair:
    """Samples `start` to `stop` of a mixture and of its reference. Angles are in degrees."""

    inputs: tuple[Path, ...]
    reference_path: Path
    start: int
    stop: int
    azimuth: float
    elevation: float | None
    array: MicArray
    mixture: Clip = field(repr=False)
    reference: Clip = field(repr=False)

    @property
    def files(self) -> tuple[Path, ...]:
        return *self.inputs, self.reference_path

    @property
    def seconds(self) -> float:
        return (self.stop - self.start) / self.mixture.sample_rate

    def pieces(self) -> list[tuple[int, int]]:
        return even_parts(self.start, self.stop, PIECE_SECONDS * self.mixture.sample_rate)

    def read(self, start: int, stop: int) -> Tensor:
        """(mic + 1, time): the microphones, and then the reference."""
        return torch.cat([self.mixture.read(start, stop), self.reference.read(start, stop)])


def read_pairs(manifest: Path, array: MicArray | None, cache: Path, direct: bool = False) -> list[Pair]:
    """The manifest is one of `torchiva batch`, with a `reference` column. Every file is read and checked.

    `direct` says that the references are direct sounds.
    """
    jobs = read_manifest(manifest, Job((), Path(), None, array=array))
    try:
        if not jobs:
            raise ValueError("it has no rows")
        pairs = [_pair(job, manifest.parent) for job in jobs]
        files = (file for pair in pairs for file in pair.files)
        check_all(_misfit if direct else _check_reference, pairs, files, cache)
        if direct:
            _check_direct_references(pairs)
    except (ValueError, OSError) as error:
        raise ValueError(f"{manifest}: {describe_error(error)}") from error
    return pairs


def split_pairs(pairs: list[Pair]) -> tuple[list[Pair], list[Pair]]:
    """For training and for validation. Rows that share a mixture or a reference with the second are in neither."""
    kept = set(held_out(list(dict.fromkeys(pair.inputs for pair in pairs))))
    validation = [pair for pair in pairs if pair.inputs in kept]
    files = {file for pair in validation for file in pair.files}
    training = [pair for pair in pairs if files.isdisjoint(pair.files)]
    if not training:
        raise ValueError("mixtures has too few recordings to keep one for validation: add more, or validation=MANIFEST")
    return training, validation


def require_apart(training: list[Pair], validation: list[Pair]) -> None:
    """Refuse a validation set that shares any audio with the training set."""
    spans = defaultdict(list)
    for pair in training:
        for file in pair.files:
            spans[file].append((pair.start, pair.stop))
    for pair in validation:
        for file in pair.files:
            if any(start < pair.stop and pair.start < stop for start, stop in spans[file]):
                raise ValueError(f"mixtures and validation both use the same part of {file}: remove it from one")


def _pair(job: Job, folder: Path) -> Pair:
    names = [name for heading, name in job.columns.items() if heading.strip().lower() in HEADINGS and name]
    if len(names) != 1:
        raise ValueError(f"{job.inputs[0]} needs one reference file, in a column named reference")
    if job.azimuth is None:
        raise ValueError(f"{job.inputs[0]} needs its talker's direction, in a column named azimuth")
    if job.array is None:
        raise ValueError(f"{job.inputs[0]} needs its array: add array=..., or a column named array")
    path = folder / Path(names[0].replace("\\", "/")).expanduser()
    mixture, reference = find_clip(job.inputs, job.array, None), Recording([path])
    if (reference.frames, reference.sample_rate) != (mixture.frames, mixture.sample_rate):
        raise ValueError(
            f"{path} has {reference.frames} samples at {reference.sample_rate} Hz, but its mixture has "
            f"{mixture.frames} at {mixture.sample_rate} Hz"
        )
    if reference.channels not in (1, mixture.recording.channels):
        raise ValueError(f"{path} has {reference.channels} channels: expected one, or as many as its mixture has")
    first_microphone = Clip(reference, [0] if reference.channels == 1 else mixture.channels[:1])
    files = tuple(file.resolve() for file in job.inputs), path.resolve()
    return Pair(*files, *job.segment(mixture), job.azimuth, job.elevation, job.array, mixture, first_microphone)


def _check_reference(pair: Pair) -> None:
    if misfit := _misfit(pair):
        raise ValueError(misfit)


def _check_direct_references(pairs: list[Pair]) -> None:
    """Early reflections can make any one direct sound seem too loud or too quiet, so most of a sample must misfit."""
    sample = pairs[:: max(1, len(pairs) // SAMPLED)]
    misfits = [misfit for misfit in map(_misfit, sample) if misfit]
    if 2 * len(misfits) > len(sample):
        raise ValueError(misfits[0])


def _misfit(pair: Pair) -> str | None:
    """Why the reference is not part of its mixture. One that is shifted or scaled would teach a wrong output."""
    gram = torch.zeros(2, 2, dtype=torch.float64)
    for piece in pair.pieces():
        signals = pair.read(*piece)[[0, -1]].double()
        gram += signals @ signals.T
    (mixture, shared), (_, reference) = gram.tolist()
    if not mixture:
        raise ValueError(f"the first microphone of {pair.mixture.recording.name} is silent")
    if not reference:
        return None
    gain, rest = shared / reference, abs(mixture - 2 * shared + reference)
    if abs(gain - 1) <= GAIN_ERROR + CHANCE * (rest / reference) ** 0.5:
        return None
    return (
        f"the first microphone of {pair.mixture.recording.name} holds {pair.reference.recording.name} at a gain of "
        f"{gain:.2f}, not 1: a reference must have the talker's level and timing at that microphone"
    )
