"""The rows of a CSV or JSON Lines manifest."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from torchiva.io.tables import parse_number, read_text, split_rows

MAX_BYTES = 2**28
UNITS = dict.fromkeys(("azimuth", "elevation"), r"°|deg(rees?)?") | dict.fromkeys(("start", "end"), r"s|secs?|seconds?")
_CLOCK = re.compile(r"(\d+):([0-5]\d):([0-5]\d(?:[.,]\d+)?)")


class Entry(NamedTuple):
    """A recording and its direction. `output` is relative to the output folder, or None to mirror the input."""

    inputs: tuple[Path, ...]
    azimuth: float
    elevation: float = 0.0
    start: float = 0.0
    end: float | None = None
    output: str | None = None


def read_manifest(path: Path, azimuth: float | None = None, elevation: float = 0.0) -> list[Entry]:
    """Any fault refuses the whole manifest, naming the line. The angles given fill in for cells left empty."""
    entries = []
    try:
        text = read_text(path, MAX_BYTES)
        rows = _json_rows(text) if path.suffix.lower() in (".jsonl", ".ndjson", ".json") else _table_rows(text)
        for line, row in rows:
            try:
                entries.append(_entry(row, path.parent, azimuth, elevation))
            except ValueError as error:
                raise ValueError(f"line {line}: {error}") from error
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error
    return entries


def _named(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """The known columns, by their plain names. Others are the user's own, and are ignored."""
    row: dict[str, Any] = {}
    for heading, value in pairs:
        name, unit = re.fullmatch(r"([a-z]*)[\s_(\[]*(.*?)[)\]]?", heading.strip().lower(), re.DOTALL).groups()  # type: ignore[union-attr]
        if name in UNITS and not re.fullmatch(f"|time|{UNITS[name]}", unit):
            raise ValueError(f"the column {heading!r} is not understood: name it {name}, in degrees or seconds")
        if name in UNITS or (name, unit) in (("path", ""), ("output", ""), ("output", "name")):
            if name in row:
                raise ValueError(f"there are two {name} columns")
            row[name] = value
    return row


def _json_rows(text: str) -> Iterator[tuple[int, dict[str, Any]]]:
    for line, content in enumerate(text.split("\n"), 1):
        if not content.strip():
            continue
        try:
            pairs = json.loads(content, object_pairs_hook=tuple)
        except (ValueError, RecursionError):
            pairs = None
        if not isinstance(pairs, tuple):
            raise ValueError(
                f'line {line}: expected one JSON object on each line, such as {{"path": "a.wav", "azimuth": 60}}'
            )
        yield line, _named(list(pairs))


def _table_rows(text: str) -> Iterator[tuple[int, dict[str, Any]]]:
    for delimiter in ",;\t":
        top = split_rows("\n".join(text.split("\n", 100)[:100]), delimiter)
        start = next((index for index, (_, cells) in enumerate(top) if "path" in map(str.lower, cells)), None)
        if start is not None:
            break
    else:
        raise ValueError("found no header row with a path column, between commas, semicolons or tabs")
    (_, header), *rows = split_rows(text, delimiter)[start:]
    for line, cells in rows:
        if any(cells[len(header) :]):
            raise ValueError(
                f"line {line} has more cells than the header: quote any path or number that holds {delimiter!r}"
            )
        if cells != header:
            # In a file of this kind, the other mark can group thousands, so 1,234 seconds is ambiguous.
            row = _named(list(zip(header, cells, strict=False)))
            grouped = re.compile(r"[1-9]\d{0,2}[.]\d{3}" if delimiter == ";" else r"[1-9]\d{0,2},\d{3}")
            if doubtful := [row[name] for name in ("start", "end") if grouped.fullmatch(row.get(name, ""))]:
                raise ValueError(f"line {line}: is {doubtful[0]} a decimal or thousands? Add a zero, or drop the mark")
            yield line, row


def _entry(row: dict[str, Any], folder: Path, azimuth: float | None, elevation: float) -> Entry:
    row = {name: value for name, value in row.items() if value not in ("", None)}
    names = row["path"] if isinstance(row.get("path"), list) else [row.get("path")]
    if not names or not all(isinstance(name, str) and "\0" not in name for name in names):
        raise ValueError("the path is missing, or is not text")
    numbers = {name: _number(name, row[name]) for name in UNITS if name in row}
    azimuth, elevation = numbers.get("azimuth", azimuth), numbers.get("elevation", elevation)
    start, end = numbers.get("start", 0.0), numbers.get("end")
    if azimuth is None:
        raise ValueError("the azimuth is missing")
    if abs(azimuth) > 360 or abs(elevation) > 90:
        raise ValueError(
            f"expected an azimuth within ±360 and an elevation within ±90, but got {azimuth:g} and {elevation:g}"
        )
    if start < 0 or (end is not None and end <= start):
        raise ValueError(f"expected 0 <= start < end, in seconds, but got {start:g} and {end}")
    inputs = tuple(folder / Path(str(name).replace("\\", "/")).expanduser() for name in names)
    return Entry(
        inputs, azimuth, elevation, start, end, str(row["output"]).replace("\\", "/") if "output" in row else None
    )


def _number(name: str, cell: Any) -> float:
    text = str(cell).strip()
    if name in ("start", "end") and (clock := _CLOCK.fullmatch(text)):
        return int(clock[1]) * 3600 + int(clock[2]) * 60 + float(clock[3].replace(",", "."))
    value = parse_number(re.sub(rf"({UNITS[name]})$", "", text, flags=re.IGNORECASE))
    if value is None or not math.isfinite(value):
        form = "seconds or H:MM:SS" if name in ("start", "end") else "degrees"
        raise ValueError(f"expected {name} in {form}, but got {text!r}")
    return value
