"""The table that says how each recording fared. It keeps the rows of other runs into the same folder."""

from __future__ import annotations

import csv
from pathlib import Path

from torchiva.extraction.jobs import Job
from torchiva.extraction.outcome import Outcome
from torchiva.io.files import atomic_path
from torchiva.io.tables import parse_number, split_rows

NAME = "report.csv"
HEADER = (
    "path",
    "output",
    "azimuth",
    "status",
    "reason",
    "presence",
    "azimuth_found",
    "elevation_found",
    "turned_down",
)

Row = dict[str, str]


def read_report(out: Path) -> list[Row]:
    """The rows of an earlier report, if any. A file of the same name that is not one is refused."""
    if not (out / NAME).exists():
        return []
    text = (out / NAME).read_text(encoding="utf-8-sig", errors="replace")
    for delimiter in ",;":  # a spreadsheet may have saved it again
        header, *rows = [cells for _, cells in split_rows(text, delimiter)] or [[]]
        if {"path", "output", "azimuth_found"} <= set(header):
            return [dict(zip(header, cells, strict=False)) for cells in rows]
    raise FileExistsError(f"{out / NAME} is in the way, and is not a report of an earlier run: move it")


def write_report(out: Path, results: list[tuple[Job, Outcome]], earlier: list[Row]) -> None:
    rows = [_row(out, job, outcome) for job, outcome in results]
    outputs, paths = ({row[name] for row in rows} for name in ("output", "path"))
    kept = [row for row in earlier if (row["output"] not in outputs if row.get("output") else row["path"] not in paths)]
    header = dict.fromkeys([*HEADER, *(name for row in (*kept, *rows) for name in row)])
    with (
        atomic_path(out / NAME) as scratch,
        scratch.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file,
    ):
        table = csv.DictWriter(file, list(header))
        table.writeheader()
        table.writerows([*kept, *rows])


def names_of(out: Path, job: Job) -> tuple[str, str]:
    """Its path and output, as the report gives them."""
    return _as_text(" + ".join(map(str, job.inputs))), _as_text(str(job.output.relative_to(out)))


def _row(out: Path, job: Job, outcome: Outcome) -> Row:
    path, output = names_of(out, job)
    figures = (job.azimuth, "g"), (outcome.presence, ".3f"), (outcome.azimuth, ".0f"), (outcome.elevation, ".0f")
    asked, *found = ("" if value is None else format(value, form) for value, form in figures)
    down = "; ".join(f"{start:.1f} to {stop:.1f} s" for start, stop in outcome.turned_down)
    written = output if outcome.status in ("ok", "doubtful") else ""
    cells = path, written, asked, outcome.status, _as_text("; ".join(outcome.reasons)), *found, down
    own = {
        _as_text(f"{name} (manifest)" if name in HEADER else name): _as_text(cell) for name, cell in job.columns.items()
    }
    return dict(zip(HEADER, cells, strict=True)) | own


def _as_text(cell: str) -> str:
    """Keep a spreadsheet from running a name as a formula."""
    is_formula = cell.startswith(("=", "+", "-", "@", "\t", "\r")) and parse_number(cell) is None
    return f"'{cell}" if is_formula else cell
