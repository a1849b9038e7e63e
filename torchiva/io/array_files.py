"""Array descriptions as users already have them: boards by name, and geometry files."""

from __future__ import annotations

import json
from pathlib import Path

from torchiva.geometry.steering import SPEED_OF_SOUND
from torchiva.io.array_table import parse_table
from torchiva.io.presets import Description
from torchiva.io.tables import read_text

MAX_FILE_BYTES = 2**20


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
        general, channels = config["general"], [channel - 1 for channel in config["mapping"]["map"]]
        # Only distance over speed matters, so another speed of sound becomes a scale.
        scale = SPEED_OF_SOUND / general.get("speedofsound", {}).get("mu", SPEED_OF_SOUND)
        positions = [[scale * value for value in microphone["mu"]] for microphone in general["mics"]]
        facing, *others = {tuple(microphone.get("direction", ())) for microphone in general["mics"]}
        return Description(
            positions, channels, config["raw"]["nChannels"], facing if any(facing) and not others else None
        )
    except libconf.ConfigParseError as error:
        raise ValueError(f"the ODAS configuration is not well formed: {error}") from error
    except (KeyError, TypeError, AttributeError, ZeroDivisionError) as error:
        raise ValueError("expected an ODAS configuration, with general.mics, mapping.map and raw.nChannels") from error
