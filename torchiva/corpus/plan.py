"""Which recordings a corpus holds, and where each one's output goes."""

from __future__ import annotations

import os
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import soundfile

from torchiva.corpus.cuts import Cuts, holds_cuts
from torchiva.corpus.kaldi import KaldiFolder
from torchiva.corpus.listing import Listing
from torchiva.corpus.manifest import read_manifest
from torchiva.extraction.jobs import Job
from torchiva.io.audio import open_sound

# Files of these kinds fail if they cannot be read. Any other is skipped if it is not audio.
AUDIO_SUFFIXES = {f".{name.lower()}" for name in soundfile.available_formats()} - {".mat", ".htk"}
AUDIO_SUFFIXES |= {".wave", ".bwf", ".aif", ".opus", ".oga", ".sph", ".m4a", ".aac", ".wma", ".pcm"}
UNNAMED = Path("\0")  # the output of a job whose name is to mirror its input


class Plan(NamedTuple):
    """The `jobs`, the files `skipped` and why, and the `listing` of a corpus that is to be written back."""

    jobs: list[Job]
    skipped: dict[Path, str]
    listing: Listing | None


def plan_jobs(source: Path, out: Path, defaults: Job, separate: bool = False) -> Plan:
    """A job for each recording of a folder, row of a manifest, or utterance of a Kaldi or Lhotse corpus.

    If they are to be `separate`d, each one's output is an RTTM file, in a folder that will hold its tracks too.
    """
    if out.resolve() == source.resolve():
        raise ValueError("the output folder is the input folder: choose another")
    defaults = replace(defaults, output=UNNAMED)
    if listing := _read_listing(source, defaults):
        jobs, root, skipped = listing.jobs, source, listing.skipped
    elif source.is_dir():
        files = {path: _is_audio(path) for path in _files_under(source, out)}
        jobs, root = [replace(defaults, inputs=(path,)) for path, is_audio in files.items() if is_audio], source
        skipped = {path: "not audio" for path, is_audio in files.items() if not is_audio}
    elif source.suffix.lower() in AUDIO_SUFFIXES:
        raise ValueError(f"expected a folder or a manifest, but {source} is one recording: use torchiva extract")
    else:
        jobs, root, skipped = read_manifest(source, defaults), source.parent, {}
    if not jobs:
        raise ValueError(f"found no recordings in {source}")
    if any(job.azimuth is not None and job.array is None for job in jobs):
        raise ValueError("an azimuth means nothing without the array: give --array too")
    names = _output_names(jobs, root)
    if separate:
        _require_whole_meetings(jobs)
        names = [f"{stem}/{Path(stem).name}.rttm" for stem in (name.removesuffix(".wav") for name in names)]
    jobs = [replace(job, output=out / name) for job, name in zip(jobs, names, strict=True)]
    inputs = {path.resolve() for path in {path for job in jobs for path in job.inputs}}
    if clash := next((job.output for job in jobs if job.output.resolve() in inputs), None):
        raise ValueError(f"the output {clash} is one of the inputs: choose another output folder")
    return Plan(jobs, skipped, listing)


def _read_listing(source: Path, defaults: Job) -> Listing | None:
    folder = source.parent if source.name == "wav.scp" else source
    if (folder / "wav.scp").is_file():
        return KaldiFolder(folder, defaults)
    return Cuts(source, defaults) if holds_cuts(source) else None


def _require_whole_meetings(jobs: list[Job]) -> None:
    if any(job.mark for job in jobs):
        raise ValueError("this corpus marks who speaks when: leave out --separate, and each utterance is extracted")
    if any(job.azimuth is not None or job.elevation is not None for job in jobs):
        raise ValueError("--separate finds every talker, so it takes no azimuth or elevation")


def _files_under(folder: Path, out: Path) -> list[Path]:
    def refuse(error: OSError) -> None:
        raise error

    files, seen = [], {out.resolve()}
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        seen.add(Path(parent).resolve())
        folders[:] = sorted(name for name in folders if name[0] != "." and Path(parent, name).resolve() not in seen)
        files += [Path(parent, name) for name in names if name[0] != "."]
    return sorted(files)


def _is_audio(path: Path) -> bool:
    if path.suffix.lower() in AUDIO_SUFFIXES:
        return True
    try:
        with open_sound(path):
            return True
    except (ValueError, OSError):
        return False


def _output_names(jobs: list[Job], root: Path) -> list[str]:
    """Mirror the inputs' folders. Names that would clash gain their file type, and then their direction and span."""
    paths = [Path(os.path.abspath(job.inputs[0])) for job in jobs]  # noqa: PTH100 (links must not be followed)
    top = Path(os.path.commonpath([os.path.abspath(root), *(path.parent for path in paths)]))  # noqa: PTH100
    choices = [_name_choices(job, path.relative_to(top)) for job, path in zip(jobs, paths, strict=True)]
    names = [choice[0] for choice in choices]
    for level in (1, 2):
        taken = Counter(map(str.casefold, names))
        names = [
            choice[level] if taken[name.casefold()] > 1 else name for name, choice in zip(names, choices, strict=True)
        ]
    name, count = Counter(map(str.casefold, names)).most_common(1)[0]
    if count > 1:
        raise ValueError(f"{count} recordings would all be written to {name}: remove the repeats, or name each output")
    return names


def _name_choices(job: Job, relative: Path) -> list[str]:
    if job.output != UNNAMED:
        name = Path(os.path.normpath(job.output))
        if name.anchor or name.parts[:1] in ((), ("..",)):
            raise ValueError(f"the output name {str(job.output)!r} must stay inside the output folder")
        return [str(name) if name.suffix.lower() in (".wav", ".flac") else f"{name}.wav"] * 3
    stem = relative.with_suffix("")
    typed = stem if relative.suffix == ".wav" else relative
    direction = "" if job.azimuth is None else f"_az{job.azimuth:g}"
    end = "end" if job.end is None else f"{job.end:.10g}"
    span = f"_{job.start:.10g}-{end}" if job.start or (job.end and not job.is_length) else ""
    return [f"{stem}.wav", f"{typed}.wav", f"{typed}{direction}{span}.wav"]
