"""Which of a manifest's columns say what to do, and which are the user's own."""

from __future__ import annotations

import json
import re
from difflib import get_close_matches
from functools import cache
from typing import Any, NamedTuple

ANGLES, TIMES = ("azimuth", "elevation"), ("start", "end", "duration")
UNITS = dict.fromkeys(ANGLES, r"°|deg(rees?)?") | dict.fromkeys(TIMES, r"s|secs?|seconds?")
SHORT_NAMES = {"az": "azimuth", "el": "elevation", "elev": "elevation", "offset": "start", "begin": "start"}
SHORT_NAMES |= {"stop": "end", "dur": "duration"}
OTHER_UNITS = re.compile(r"rad(ians?)?|ms(ecs?)?|milliseconds?|min(ute)?s?|h(ours?)?|samples?|frames?")
DIRECTIONS = ("angle", "doa", "direction", "bearing", "theta", "phi")  # whose convention is unknown


class Row(NamedTuple):
    """The `known` cells by their plain names, and the user's `own` as text, by their headings."""

    known: dict[str, Any]
    own: dict[str, str]


def name_columns(cells: list[tuple[str, Any]]) -> Row:
    """Refuse a column that might be meant to change the result, but is not understood."""
    row = Row({}, {})
    for heading, value in cells:
        if (name := _plain_name(heading)) is None:
            row.own[heading] = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        elif name in row.known:
            raise ValueError(f"there are two {name} columns")
        else:
            row.known[name] = value
    row.own.pop("", None)
    for heading, value in row.own.items():
        if "azimuth" not in row.known and _is_direction(heading):
            raise ValueError(f"is the column {heading!r} the azimuth? Name it so, or give it another name")
        if heading.strip().lower() == "channels" and re.search(r"\d\W+\d", value):
            raise ValueError("a manifest cannot pick channels: use --channels, or an array file that maps them")
    return row


@cache
def _plain_name(heading: str) -> str | None:
    word, unit = _split(heading)
    name = SHORT_NAMES.get(word, word)
    if name in UNITS and OTHER_UNITS.fullmatch(unit):
        raise ValueError(f"the column {heading!r} is not understood: name it {name}, in degrees or seconds")
    if name in UNITS:
        return name if re.fullmatch(f"|time|angle|{UNITS[name]}", unit) else None
    return name if (name, unit) in (("path", ""), ("array", ""), ("output", ""), ("output", "name")) else None


@cache
def _is_direction(heading: str) -> bool:
    word = _split(heading)[0]
    return word in DIRECTIONS or "azim" in heading.lower() or bool(get_close_matches(word, ["azimuth"], cutoff=0.75))


def _split(heading: str) -> tuple[str, str]:
    """`Start (s)` to its word and its unit."""
    match = re.fullmatch(r"([a-z]*)[\s_(\[]*(.*?)[)\]]?", heading.strip().lower(), re.DOTALL)
    assert match
    return match[1], match[2]
