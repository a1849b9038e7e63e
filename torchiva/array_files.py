"""Array descriptions as users already have them: boards by name, and geometry files."""

from __future__ import annotations

import json
import math
from pathlib import Path
from typing import Any, NamedTuple

from torchiva.array_table import parse_table
from torchiva.tables import read_text

MAX_FILE_BYTES = 2**20


class Description(NamedTuple):
    """The arguments of `MicArray`."""

    positions: Any
    channels: list[int] | None = None
    channel_count: int | None = None


def _board(millimetres: list[tuple[float, float]], first: int = 0, channel_count: int | None = None) -> Description:
    channels = list(range(first, first + len(millimetres))) if channel_count else None
    return Description([(x / 1000, y / 1000) for x, y in millimetres], channels, channel_count)


# From the configurations of ODAS (introlab/odas), kkumatani/distant_speech_recognition and Audio-WestlakeU/NBSS.
# fmt: off
PRESETS = {
    "respeaker-usb": _board([(-32, 0), (0, -32), (32, 0), (0, 32)], first=1, channel_count=6),
    "respeaker-4": _board([(-40.5, 0), (0, 40.5), (40.5, 0), (0, -40.5)]),
    "respeaker-6": _board(
        [(-23.2, 40.1), (-46.3, 0), (-23.2, -40.1), (23.2, -40.1), (46.3, 0), (23.2, 40.1)], channel_count=8
    ),
    "matrix-voice": _board([
        (0, 0), (-38.133, 3.576), (-20.980, 32.043), (11.971, 36.381),
        (35.908, 13.323), (32.805, -19.767), (4.999, -37.972), (-26.571, -27.584),
    ]),
    "uma-8": _board([(0, 0), (0, 43), (37, 21), (37, -21), (0, -43), (-37, -21), (-37, 21)], channel_count=8),
    "playstation-eye": _board([(0, -30), (0, 10), (0, -10), (0, 30)]),
    "kinect": _board([(-113, 0), (36, 0), (76, 0), (113, 0)]),
    "libricss": _board(
        [(0, 0), *((42.5 * math.cos(k * math.pi / 3), 42.5 * math.sin(k * math.pi / 3)) for k in range(6))]
    ),
}
# fmt: on


def read_description(path: Path) -> Description:
    """JSON (`.json`), Acoular (`.xml`), ODAS (`.cfg`), or else a table."""
    text = read_text(path, MAX_FILE_BYTES)
    parser = {".json": _parse_json, ".xml": _parse_acoular, ".cfg": _parse_odas}.get(path.suffix.lower())
    try:
        return parser(text) if parser else Description(parse_table(text))
    except RecursionError as error:
        raise ValueError("the file is nested too deeply") from error


def _parse_json(text: str) -> Description:
    content = json.loads(text)
    if not isinstance(content, dict):
        return Description(content)
    if "positions" not in content or set(content) - {"positions", "name"}:
        raise ValueError(f'expected rows of metres, alone or under "positions", but got the keys {list(content)}')
    return Description(content["positions"])


def _parse_acoular(text: str) -> Description:
    from xml.etree import ElementTree

    try:
        points = list(ElementTree.fromstring(text.lstrip()).iter("pos"))
        if not points:
            raise KeyError("pos")
        return Description([[float(point.attrib[axis]) for axis in "xyz"] for point in points])
    except ElementTree.ParseError as error:
        raise ValueError(f"the XML is not well formed: {error}") from error
    except KeyError as error:
        raise ValueError('expected Acoular XML, with a <pos x="" y="" z=""/> for each microphone') from error


def _parse_odas(text: str) -> Description:
    import libconf

    if "@include" in text:
        raise ValueError("@include is not supported: put the microphones in this file")
    try:
        config = libconf.loads(text)
        positions = [microphone["mu"] for microphone in config["general"]["mics"]]
        return Description(positions, [channel - 1 for channel in config["mapping"]["map"]], config["raw"]["nChannels"])
    except libconf.ConfigParseError as error:
        raise ValueError(f"the ODAS configuration is not well formed: {error}") from error
    except (KeyError, TypeError) as error:
        raise ValueError("expected an ODAS configuration, with general.mics, mapping.map and raw.nChannels") from error
