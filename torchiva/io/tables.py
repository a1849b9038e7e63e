"""Text tables as people and spreadsheets save them."""

from __future__ import annotations

import csv
import io
import re
from pathlib import Path

_NUMBER = re.compile(r"[+-]?(\d+([.,]\d*)?|[.,]\d+)(e[+-]?\d+)?", re.IGNORECASE)


def read_text(path: Path, max_bytes: int) -> str:
    """The file as UTF-8, with or without a byte-order mark."""
    with path.open("rb") as file:
        content = file.read(max_bytes + 1)
    if len(content) > max_bytes:
        raise ValueError(f"the file is larger than the limit of {max_bytes // 2**20} MiB")
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError("the file is not UTF-8 text: save it as UTF-8 (in a spreadsheet, as CSV UTF-8)") from error


def split_rows(text: str, delimiter: str) -> list[tuple[int, list[str]]]:
    """The line number and trimmed cells of each row that is not blank."""
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    try:
        rows = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    except csv.Error as error:
        raise ValueError(f"line {reader.line_num}: {error}") from error
    return [(line, cells) for line, cells in rows if any(cells)]


def parse_number(cell: str) -> float | None:
    """The value of a number written with a decimal point or comma, or None if `cell` is anything else."""
    cell = cell.strip().replace("\N{MINUS SIGN}", "-")
    return float(cell.replace(",", ".")) if _NUMBER.fullmatch(cell) else None
