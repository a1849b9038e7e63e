"""Which recordings a corpus holds, and where each one's output goes."""

from __future__ import annotations

import os
from collections import Counter
from pathlib import Path

from torchiva.corpus.job import Job
from torchiva.corpus.manifest import Entry, read_manifest

AUDIO_SUFFIXES = (".wav", ".wave", ".flac", ".bwf", ".rf64", ".w64", ".aif", ".aiff", ".caf", ".ogg", ".opus")


def plan_jobs(source: Path, out: Path, azimuth: float | None, elevation: float) -> list[Job]:
    """One job for each audio file under the folder `source`, or for each row of the manifest `source`."""
    if source.is_dir():
        entries, root = _folder_entries(source, out, azimuth, elevation), source
    elif source.suffix.lower() in AUDIO_SUFFIXES:
        raise ValueError(f"expected a folder or a manifest, but {source} is one recording: use torchiva extract")
    else:
        entries, root = read_manifest(source, azimuth, elevation), source.parent
    if not entries:
        raise ValueError(f"found no recordings in {source}")
    names = _output_names(entries, root)
    jobs = [Job(entry.inputs, out / name, *entry[1:5]) for entry, name in zip(entries, names, strict=True)]
    inputs = {path.resolve() for job in jobs for path in job.inputs}
    if clash := next((job.output for job in jobs if job.output.resolve() in inputs), None):
        raise ValueError(f"the output {clash} is one of the inputs: choose another output folder")
    return jobs


def _folder_entries(folder: Path, out: Path, azimuth: float | None, elevation: float) -> list[Entry]:
    if azimuth is None:
        raise ValueError("a folder needs one azimuth for all its files: give --azimuth, or use a manifest")
    if out.resolve() == folder.resolve():
        raise ValueError("the output folder is the input folder: choose another")

    def refuse(error: OSError) -> None:
        raise error

    files, seen = [], {out.resolve()}
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        seen.add(Path(parent).resolve())
        folders[:] = sorted(name for name in folders if name[0] != "." and Path(parent, name).resolve() not in seen)
        files += [Path(parent, name) for name in names if name[0] != "." and name.lower().endswith(AUDIO_SUFFIXES)]
    return [Entry((path,), azimuth, elevation) for path in sorted(files)]


def _output_names(entries: list[Entry], root: Path) -> list[str]:
    """Mirror the inputs' folders. Names that would clash gain their file type, and then their direction and span."""
    paths = [Path(os.path.abspath(entry.inputs[0])) for entry in entries]  # noqa: PTH100 (links must not be followed)
    top = Path(os.path.commonpath([os.path.abspath(root), *(path.parent for path in paths)]))  # noqa: PTH100
    choices = [_name_choices(entry, path.relative_to(top)) for entry, path in zip(entries, paths, strict=True)]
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


def _name_choices(entry: Entry, relative: Path) -> list[str]:
    if entry.output is not None:
        name = Path(os.path.normpath(entry.output))
        if name.anchor or name.parts[:1] in ((), ("..",)):
            raise ValueError(f"the output name {entry.output!r} must stay inside the output folder")
        return [str(name) if name.suffix.lower() in (".wav", ".flac") else f"{name}.wav"] * 3
    stem = relative.with_suffix("")
    typed = stem if relative.suffix == ".wav" else relative
    span = (
        f"_{entry.start:.10g}-{'end' if entry.end is None else f'{entry.end:.10g}'}" if entry.start or entry.end else ""
    )
    return [f"{stem}.wav", f"{typed}.wav", f"{typed}_az{entry.azimuth:g}{span}.wav"]
