"""The options that several subcommands share."""

from __future__ import annotations

import argparse
import re
from collections.abc import Callable
from pathlib import Path

from torchiva.io.presets import PRESETS
from torchiva.io.tables import parse_number

NewCommand = Callable[[str, str], argparse.ArgumentParser]  # from a name and a summary


def add_inputs(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("inputs", type=Path, nargs="+", metavar="input", help="one file, or one for each microphone")


def add_array(parser: argparse.ArgumentParser, required: bool = False) -> None:
    parser.add_argument(
        "--array",
        required=required,
        help="linear:COUNT:SPACING or circular:COUNT:RADIUS in metres, a geometry file, ambix, "
        f"or a board: {', '.join(PRESETS)}" + " (default: estimate it from the recording)" * (not required),
    )
    add_channels(parser)


def add_channels(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--channels", type=_channels, help="each microphone's channel, from 1, such as 2-5 or 1,3,2,4")


def add_direction(parser: argparse.ArgumentParser, needs_azimuth: bool = False) -> None:
    parser.add_argument(
        "--azimuth",
        type=degrees(360),
        required=needs_azimuth,
        help="degrees anticlockwise from +x; a line's broadside is 90"
        + " (default: the clearest talker)" * (not needs_azimuth),
    )
    parser.add_argument("--elevation", type=degrees(90), help="degrees above the x-y plane (default: search for it)")
    parser.add_argument("--follow", action="store_true", help="follow a talker who walks, from where they start")


def add_plot(parser: argparse.ArgumentParser, subject: str) -> None:
    parser.add_argument("--plot", type=Path, metavar="IMAGE", help=f"draw {subject}, as .png, .svg or .pdf")


def add_dereverb(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--dereverb", action="store_true", help="give the direct sound, which suits a recogniser")


def add_extraction(parser: argparse.ArgumentParser) -> None:
    add_dereverb(parser)
    parser.add_argument("--weights", type=Path, help="a file from torchiva-train (default: the shipped weights)")
    parser.add_argument("--device", help="such as cpu or cuda:1 (default: a GPU if there is one)")


def degrees(limit: int) -> Callable[[str], float]:
    def parse(text: str) -> float:
        value = parse_number(text.removesuffix("°"))
        if value is None or abs(value) > limit:
            raise argparse.ArgumentTypeError(f"expected degrees from -{limit} to {limit}, but got {text!r}")
        return value

    return parse


def _channels(text: str) -> list[int]:
    """Counted from 1 as typed, to counted from 0."""
    channels: list[int] = []
    for part in text.replace(" ", "").split(","):
        if not (match := re.fullmatch(r"([1-9]\d{0,3})(?:-([1-9]\d{0,3}))?", part)):
            raise argparse.ArgumentTypeError(
                f"expected channels counted from 1, such as 2-5 or 1,3,2,4, but got {text!r}"
            )
        first, last = int(match[1]) - 1, int(match[2] or match[1]) - 1
        channels += range(first, last + 1) if first <= last else range(first, last - 1, -1)
    return channels
