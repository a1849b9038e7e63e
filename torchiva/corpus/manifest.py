"""The rows of a CSV or JSON Lines manifest."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterator
from functools import cache
from itertools import zip_longest
from pathlib import Path
from typing import Any

from torchiva.corpus.columns import ANGLES, TIMES, UNITS, Row, name_columns
from torchiva.extraction.jobs import Job
from torchiva.geometry.array import MicArray
from torchiva.geometry.spec import parse_array
from torchiva.io.tables import parse_number, read_text, split_rows

MAX_BYTES = 2**28
HEADER_LINES = 100  # within which the header must stand
ROUNDING = 0.02  # seconds, by which a duration may differ from end minus start
LIMITS = {"azimuth": 360, "elevation": 90}  # degrees
_CLOCK = re.compile(r"(\d+):([0-5]\d):([0-5]\d(?:[.,]\d+)?)")


def read_manifest(path: Path, defaults: Job) -> list[Job]:
    """Any fault refuses the whole manifest, naming the line. The `defaults` fill in for cells left empty.

    A job's `output` is as the row names it, inside the output folder, or else that of the `defaults`.
    """
    jobs, arrays = [], cache(lambda spec: parse_array(spec, path.parent))
    try:
        text = read_text(path, MAX_BYTES)
        rows = _json_rows(text) if path.suffix.lower() in (".jsonl", ".ndjson", ".json") else _table_rows(text)
        for line, row in rows:
            try:
                array = arrays(str(row.known["array"])) if row.known.get("array") else defaults.array
                jobs.append(_job(row, path.parent, defaults, array))
            except ValueError as error:
                raise ValueError(f"line {line}: {error}") from error
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error
    return jobs


def _json_rows(text: str) -> Iterator[tuple[int, Row]]:
    for line, content in enumerate(text.split("\n"), 1):
        if not content.strip():
            continue
        try:
            pairs, cells = json.loads(content, object_pairs_hook=tuple), json.loads(content)
        except (ValueError, RecursionError):
            pairs = None
        if not isinstance(pairs, tuple):
            raise ValueError(
                f'line {line}: expected one JSON object on each line, such as {{"path": "a.wav", "azimuth": 60}}'
            )
        yield line, name_columns([(name, cells[name]) for name, _ in pairs])


def _table_rows(text: str) -> Iterator[tuple[int, Row]]:
    for delimiter in ",;\t":
        top = split_rows("\n".join(text.split("\n", HEADER_LINES)[:HEADER_LINES]), delimiter)
        start = next((index for index, (_, cells) in enumerate(top) if "path" in map(str.lower, cells)), None)
        if start is not None:
            break
    else:
        raise ValueError("found no header row with a path column, between commas, semicolons or tabs")
    (_, header), *rows = split_rows(text, delimiter)[start:]
    # In a file of this kind, the other mark can group thousands, so 1,234 seconds is ambiguous.
    grouped = re.compile(r"[1-9]\d{0,2}[.]\d{3}" if delimiter == ";" else r"[1-9]\d{0,2},\d{3}")
    for line, cells in rows:
        if any(cells[len(header) :]):
            raise ValueError(
                f"line {line} has more cells than the header: quote any path or number that holds {delimiter!r}"
            )
        if cells != header:
            row = name_columns(list(zip_longest(header, cells[: len(header)], fillvalue="")))
            if doubtful := [row.known[name] for name in TIMES if grouped.fullmatch(row.known.get(name, ""))]:
                raise ValueError(f"line {line}: is {doubtful[0]} a decimal or thousands? Add a zero, or drop the mark")
            yield line, row


def _job(row: Row, folder: Path, defaults: Job, array: MicArray | None) -> Job:
    cells = {name: value for name, value in row.known.items() if value not in ("", None)}
    names = cells["path"] if isinstance(cells.get("path"), list) else [cells.get("path")]
    if not names or not all(isinstance(name, str) and "\0" not in name for name in names):
        raise ValueError("the path is missing, or is not text")
    numbers = {name: read_number(name, cells[name]) for name in (*ANGLES, *TIMES) if name in cells}
    azimuth, elevation = numbers.get("azimuth", defaults.azimuth), numbers.get("elevation", defaults.elevation)
    if azimuth is None and "azimuth" in row.known:
        raise ValueError("the azimuth is missing")
    start, end = numbers.get("start", 0.0), numbers.get("end")
    if "duration" in numbers:
        if end is not None and abs(start + numbers["duration"] - end) > ROUNDING:
            raise ValueError("the duration is not the end minus the start: remove one of them")
        end = start + numbers["duration"] if end is None else end
    if start < 0 or (end is not None and end <= start):
        raise ValueError(f"expected 0 <= start < end, in seconds, but got {start:g} and {end}")
    inputs = tuple(folder / Path(str(name).replace("\\", "/")).expanduser() for name in names)
    output = Path(str(cells["output"]).replace("\\", "/")) if "output" in cells else defaults.output
    is_length = "duration" in numbers and not {"start", "end"} & set(numbers)
    return Job(inputs, output, azimuth, elevation, start, end, array, row.own, is_length)


def read_number(name: str, cell: Any) -> float:
    """An angle in degrees or a time in seconds, as its `name` says."""
    text = str(cell).strip()
    if name in TIMES and (clock := _CLOCK.fullmatch(text)):
        return int(clock[1]) * 3600 + int(clock[2]) * 60 + float(clock[3].replace(",", "."))
    value = parse_number(re.sub(rf"({UNITS[name]})$", "", text, flags=re.IGNORECASE))
    if value is None or not math.isfinite(value):
        raise ValueError(f"expected {name} in {'seconds or H:MM:SS' if name in TIMES else 'degrees'}, but got {text!r}")
    if abs(value) > LIMITS.get(name, math.inf):
        raise ValueError(f"expected an {name} within ±{LIMITS[name]}, but got {value:g}")
    return value
