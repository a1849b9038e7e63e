"""An array named by one string, as on the command line and in recipes."""

from __future__ import annotations

from pathlib import Path

from torchiva.geometry.array import MicArray
from torchiva.io.presets import PRESETS
from torchiva.io.tables import parse_number


def parse_array(spec: str, folder: Path = Path()) -> MicArray:
    """`linear:COUNT:SPACING`, `circular:COUNT:RADIUS`, `ambix`, a board's name, or a file in `folder`.

    >>> len(parse_array("linear:4:0.08"))
    4
    """
    kind, *numbers = spec.lower().split(":")
    if kind in ("linear", "circular"):
        size = parse_number(numbers[1]) if len(numbers) == 2 and numbers[0].isdecimal() else None
        if size is None:
            raise ValueError(f"expected {kind}:COUNT:METRES, such as {kind}:4:0.05, but got {spec}")
        return getattr(MicArray, kind)(int(numbers[0]), size)
    if spec.lower() == "ambix":
        return MicArray.ambix()
    if spec.lower() in PRESETS:
        return MicArray.preset(spec)
    if (folder / spec).exists():
        return MicArray.from_file(folder / spec)
    raise ValueError(
        f"the array {spec} is not a file, linear:COUNT:SPACING, circular:COUNT:RADIUS, or one of {', '.join(PRESETS)}"
    )
