"""Boards by name."""

from __future__ import annotations

import math
from typing import Any, NamedTuple


class Description(NamedTuple):
    """The arguments of `MicArray`."""

    positions: Any
    channels: list[int] | None = None
    channel_count: int | None = None
    front: tuple[float, float, float] | None = None


def _board(millimetres: list[tuple[float, float]], first: int = 0, channel_count: int | None = None) -> Description:
    channels = list(range(first, first + len(millimetres))) if channel_count else None
    return Description([(x / 1000, y / 1000) for x, y in millimetres], channels, channel_count)


_CENTRED_HEXAGON = [
    (0.0, 0.0),
    *((42.5 * math.cos(k * math.pi / 3), 42.5 * math.sin(k * math.pi / 3)) for k in range(6)),
]

# docs/arrays.md names the source of each.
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
    "playstation-eye": _board([(0, -30), (0, 10), (0, -10), (0, 30)])._replace(front=(1, 0, 0)),
    "kinect": _board([(-113, 0), (36, 0), (76, 0), (113, 0)]),
    "libricss": _board(_CENTRED_HEXAGON),
    "notsofar": _board(_CENTRED_HEXAGON),
    "respeaker-xvf3800": _board([(33, -33), (33, 33), (-33, 33), (-33, -33)], first=2, channel_count=6),
    "chime-tablet": _board([(x, y) for y in (95, -95) for x in (-100, 0, 100)]),
    "uma-16": _board([
        (21, -63), (63, -63), (21, -21), (63, -21), (21, 21), (63, 21), (21, 63), (63, 63),
        (-63, 63), (-21, 63), (-63, 21), (-21, 21), (-63, -21), (-21, -21), (-63, -63), (-21, -63),
    ]),
}
# fmt: on
