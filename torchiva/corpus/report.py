"""The table that says how each recording fared."""

from __future__ import annotations

import csv
from pathlib import Path

from torchiva.corpus.job import Job
from torchiva.corpus.output import Outcome
from torchiva.io.files import atomic_path

NAME = "report.csv"
HEADER = ("path", "output", "azimuth", "status", "reason", "presence", "azimuth_found")


def check_report_path(out: Path) -> None:
    """Refuse to replace a file of the same name that is not a report."""
    if (out / NAME).exists():
        with (out / NAME).open("rb") as file:
            if b"azimuth_found" not in file.readline(1000):
                raise FileExistsError(f"{out / NAME} is in the way, and is not a report of an earlier run: move it")


def write_report(out: Path, results: list[tuple[Job, Outcome]]) -> None:
    with (
        atomic_path(out / NAME) as scratch,
        scratch.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file,
    ):
        table = csv.writer(file)
        table.writerow(HEADER)
        for job, outcome in results:
            output = "" if outcome.status == "failed" else str(job.output.relative_to(out))
            texts = " + ".join(map(str, job.inputs)), output, "; ".join(outcome.reasons)
            path, output, reason = map(_as_text, texts)
            figures = ("", "") if outcome.presence is None else (f"{outcome.presence:.3f}", f"{outcome.azimuth:.0f}")
            table.writerow([path, output, f"{job.azimuth:g}", outcome.status, reason, *figures])


def _as_text(cell: str) -> str:
    """Keep a spreadsheet from running a file's name as a formula."""
    return f"'{cell}" if cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell
