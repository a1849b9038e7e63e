"""Microphone positions from a text table."""

from __future__ import annotations

import re

from torchiva.io.tables import parse_number, split_rows

METRES_PER_UNIT = {None: 1.0, "m": 1.0, "cm": 0.01, "mm": 0.001}
MOST_IN_WHOLE_METRES, COMPACT = 4, 0.3  # microphones 1 m apart that an array can hold, and metres across a board
_AXIS = re.compile(r"(?:pos(?:ition)?[ _]?)?([xyz])(?:[ _/]*[(\[]?(?:in )?([a-z]+)[)\]]?)?")
_CHANNEL = re.compile(r"(mic(rophone)?|ch(an(nel)?)?|index|id|no|n)\.?")

Row = tuple[int, list[str]]


def parse_table(text: str) -> list[list[float]]:
    """One row of `x y` or `x y z` for each microphone, in channel order.

    Cells are split by semicolons, tabs, commas or spaces. Titles, `#` comments and blank rows are skipped. A header
    can name the columns and their unit, as `x (mm)`; other columns are then ignored.
    """
    lines = [
        re.sub(r"^\s*#(?=\s*x(?:[\W_]*[cm]?m)?\W+y(?![a-z]))|#.*", "", line, flags=re.IGNORECASE)
        for line in text.splitlines()
    ]
    spaced = [re.sub(r" (?=[(\[])", "", " ".join(line.split())) for line in lines]
    readings = [split_rows("\n".join(lines), delimiter) for delimiter in ";\t,"] + [split_rows("\n".join(spaced), " ")]
    rows = max(readings, key=lambda rows: (sum(map(_is_numeric, rows)), sum(bool(_axes(row)) for row in rows)))
    if not any(map(_is_numeric, rows)):
        raise ValueError("found no microphone positions: expected a row of x y, or x y z, in metres for each")
    start = next(index for index, row in enumerate(rows) if _is_numeric(row))
    headers = [index for index in range(start) if _axes(rows[index])]
    if headers:
        return _read_named(rows[headers[-1]], rows[headers[-1] + 1 :])
    # A row of the table's own width that holds a number is a mistyped position, not a title.
    while start and len(rows[start - 1][1]) == len(rows[start][1]) and _count_numbers(rows[start - 1]):
        start -= 1
    return _read_bare(rows[start:])


def _count_numbers(row: Row) -> int:
    return sum(parse_number(cell) is not None for cell in row[1])


def _is_numeric(row: Row) -> bool:
    return _count_numbers(row) >= 2


def _axes(row: Row) -> list[tuple[str, int, str | None]]:
    """(axis, column, unit) in x, y, z order, if this row is a header."""
    matches = [(_AXIS.fullmatch(cell.lower()), column) for column, cell in enumerate(row[1])]
    axes = sorted(((match[1], column, match[2]) for match, column in matches if match), key=lambda axis: axis[0])
    return axes if {"x", "y"} <= {axis for axis, _, _ in axes} else []


def _value(row: Row, column: int) -> float:
    line, cells = row
    cell = cells[column] if column < len(cells) else ""
    if (value := parse_number(cell)) is None:
        raise ValueError(f"line {line}: expected a number in column {column + 1}, but got {cell!r}")
    return value


def _read_named(header: Row, rows: list[Row]) -> list[list[float]]:
    axes = _axes(header)
    if len({axis for axis, _, _ in axes}) < len(axes):
        raise ValueError(f"line {header[0]}: an axis is named twice")
    if unknown := [unit for _, _, unit in axes if unit not in METRES_PER_UNIT]:
        raise ValueError(f"line {header[0]}: expected a unit of m, cm or mm, but got {unknown[0]!r}")
    for line, cells in rows:
        if any(cells[len(header[1]) :]):
            raise ValueError(f"line {line} has more cells than the header: are decimal commas splitting the numbers?")
    for column, name in enumerate(header[1]):
        numbers = [parse_number("".join(cells[column : column + 1])) for _, cells in rows]
        order = [number for number in numbers if number is not None]
        if _CHANNEL.fullmatch(name.lower()) and order != sorted(order):
            raise ValueError(f"the rows must be in channel order, but the {name!r} column does not rise: sort them")
    return [[_value(row, column) * METRES_PER_UNIT[unit] for _, column, unit in axes] for row in rows]


def _read_bare(rows: list[Row]) -> list[list[float]]:
    width = max(len(cells) for _, cells in rows)
    columns = [column for column in range(width) if any(any(cells[column : column + 1]) for _, cells in rows)]
    first = [parse_number("".join(cells[columns[0] : columns[0] + 1])) for _, cells in rows]
    numbered = len(columns) > 2 and first in (list(range(len(rows))), list(range(1, len(rows) + 1)))
    if numbered and len(columns) == 3 and len(rows) <= MOST_IN_WHOLE_METRES:  # x itself may be 0, 1, 2
        rest = [tuple(_value(row, column) for column in columns[1:]) for row in rows]
        extent = max(max(values) - min(values) for values in zip(*rest, strict=True))
        numbered = (
            all(cells[columns[0]].isdigit() for _, cells in rows) and len(set(rest)) == len(rest) and extent < COMPACT
        )
    if numbered or all(value is None for value in first):
        columns = columns[1:]
    if len(columns) not in (2, 3):
        raise ValueError(
            f"line {rows[0][0]}: expected 2 or 3 coordinates for each microphone, but got {len(columns)}: "
            "put one microphone on each row, with decimal points, or name the columns x, y, z"
        )
    return [[_value(row, column) for column in columns] for row in rows]
