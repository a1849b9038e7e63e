"""Who spoke when, in NIST's Rich Transcription Time Marked format. Turns are a start and an end, in seconds."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from torchiva.io.files import atomic_path
from torchiva.io.tables import parse_number, read_text

MAX_BYTES = 2**26
OTHER_TYPES = re.compile(r"SPKR-INFO|SEGMENT|NOSCORE|NO_RT_METADATA|LEXEME|NON-LEX|NON-SPEECH|FILLER|EDIT|IP|CB|A/P|SU")

Turns = Sequence[tuple[float, float]]


def recording_id(name: str) -> str:
    """Fields are split by spaces, so a name cannot hold any."""
    return "_".join(name.split())


def write_rttm(path: Path, recording: str, speakers: Mapping[str, Turns]) -> None:
    rows = sorted((start, end, speaker) for speaker, turns in speakers.items() for start, end in turns)
    lines = [
        f"SPEAKER {recording_id(recording)} 1 {start:.3f} {end - start:.3f} <NA> <NA> {speaker} <NA> <NA>\n"
        for start, end, speaker in rows
    ]
    with atomic_path(path) as scratch:
        scratch.write_text("".join(lines), encoding="utf-8", errors="backslashreplace")


def read_rttm(path: Path, recording: str) -> dict[str, Turns]:
    """Each speaker's turns. If the file covers several recordings, those of the one with this name."""
    found: dict[str, dict[str, list[tuple[float, float]]]] = {}
    try:
        for number, line in enumerate(read_text(path, MAX_BYTES).splitlines(), 1):
            fields = line.split()
            if not fields or fields[0].startswith((";;", "#")) or OTHER_TYPES.fullmatch(fields[0].upper()):
                continue
            start, duration = map(parse_number, [*fields, *[""] * 5][3:5])
            if fields[0].upper() != "SPEAKER" or not 8 <= len(fields) <= 10 or start is None or duration is None:
                raise ValueError(
                    f"line {number}: expected SPEAKER file channel start duration <NA> <NA> name <NA> <NA>"
                )
            if min(start, duration) < 0:
                raise ValueError(f"line {number}: a start or a duration is negative")
            found.setdefault(fields[1], {}).setdefault(fields[7], []).append((start, start + duration))
        if not found:
            raise ValueError("it holds no SPEAKER line")
        if len(found) > 1 and recording_id(recording) not in found:
            raise ValueError(f"it covers {len(found)} recordings, and none is named {recording_id(recording)}")
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error
    return dict(found.get(recording_id(recording)) or next(iter(found.values())))
