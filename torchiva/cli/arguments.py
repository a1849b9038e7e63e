"""The options of every subcommand."""

from __future__ import annotations

import argparse
import re
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from torchiva import __version__
from torchiva.io.presets import PRESETS
from torchiva.io.tables import parse_number


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"torchiva: error: {message} (see {self.prog} --help)\n")


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="torchiva", description="Find and extract the talkers in a microphone-array recording.")
    parser.add_argument("--version", action="version", version=f"torchiva {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")

    demo = command("demo", "extract both talkers of a built-in recording")
    demo.add_argument(
        "-o", "--output", type=Path, default=Path("torchiva-demo"), help="a folder (default: %(default)s)"
    )
    _add_plot(demo, "the first talker's extraction")

    extract = command("extract", "extract the talker in one direction, or the clearest one")
    _add_inputs(extract)
    extract.add_argument(
        "-o", "--output", type=Path, required=True, help="a .wav (32-bit float) or .flac (24-bit) file"
    )
    _add_array(extract)
    _add_direction(extract)
    _add_extraction(extract)
    _add_plot(extract, "spectrograms, the masked estimate and the beam pattern")

    separate = command("separate", "write a track for each talker, and who spoke when")
    _add_inputs(separate)
    separate.add_argument("-o", "--output", type=Path, required=True, help="a folder")
    _add_array(separate)
    separate.add_argument("--sources", type=int, metavar="COUNT", help="default: count them")
    separate.add_argument("--azimuth", type=_degrees(360), nargs="+", help="the seats to keep (default: everybody)")
    separate.add_argument("--rttm", type=Path, help="who spoke when, if you know it; each speaker's direction is found")
    _add_extraction(separate)
    _add_plot(separate, "who spoke when, and from where")

    batch = command("batch", "extract every recording of a folder or a manifest")
    batch.add_argument("input", type=Path, help="a folder, or a CSV or JSON Lines file with a path column")
    batch.add_argument("-o", "--output", type=Path, required=True, help="a folder; run again to resume")
    _add_array(batch)
    _add_direction(batch)
    _add_extraction(batch)
    batch.add_argument("--batch-size", type=int, metavar="FILES", help="default: to suit the files and the device")

    stream = command("stream", "extract live, from raw samples on standard input to standard output")
    _add_array(stream, required=True)
    _add_direction(stream, needs_azimuth=True)
    stream.add_argument("--rate", type=int, required=True, help="in hertz, both in and out")
    stream.add_argument(
        "--format",
        choices=("s16", "s24-in-3", "s24-in-4", "s32", "f32"),
        default="s16",
        help="little-endian, both in and out (default: s16)",
    )
    stream.add_argument("--input-channels", type=int, metavar="COUNT", help="default: as many as the array records")
    stream.add_argument("--latency", type=float, default=32.0, metavar="MS", help="4 to 2000 (default: 32)")
    _add_dereverb(stream)
    stream.add_argument("--weights", type=Path, help="a file from torchiva-train stream (default: the shipped weights)")

    locate = command("locate", "find the talkers' directions")
    _add_inputs(locate)
    _add_array(locate)
    locate.add_argument("--sources", type=int, metavar="COUNT", help="default: count them")
    locate.add_argument("--json", action="store_true", help="print JSON in place of a table")
    locate.add_argument("--weights", type=Path, help="a file from torchiva-train directions or localizer")
    _add_plot(locate, "direction over time")

    check = command("check", "test a recording against its array")
    _add_inputs(check)
    _add_array(check, required=True)

    calibrate = command("calibrate", "find where the microphones are, from a recording of people talking")
    _add_inputs(calibrate)
    calibrate.add_argument("-o", "--output", type=Path, required=True, help="a .csv file, for --array")
    _add_channels(calibrate)
    calibrate.add_argument(
        "--talker",
        nargs=2,
        action="append",
        default=[],
        metavar=("FILE", "AZIMUTH"),
        help="a recording of one talker in a known direction; one fixes the array's turn, and two its mirror image too",
    )
    return parser


def _add_inputs(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("inputs", type=Path, nargs="+", metavar="input", help="one file, or one for each microphone")


def _add_array(parser: argparse.ArgumentParser, required: bool = False) -> None:
    parser.add_argument(
        "--array",
        required=required,
        help="linear:COUNT:SPACING or circular:COUNT:RADIUS in metres, a geometry file, ambix, "
        f"or a board: {', '.join(PRESETS)}" + " (default: estimate it from the recording)" * (not required),
    )
    _add_channels(parser)


def _add_channels(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--channels", type=_channels, help="each microphone's channel, from 1, such as 2-5 or 1,3,2,4")


def _add_direction(parser: argparse.ArgumentParser, needs_azimuth: bool = False) -> None:
    parser.add_argument(
        "--azimuth",
        type=_degrees(360),
        required=needs_azimuth,
        help="degrees anticlockwise from +x; a line's broadside is 90"
        + " (default: the clearest talker)" * (not needs_azimuth),
    )
    parser.add_argument("--elevation", type=_degrees(90), help="degrees above the x-y plane (default: search for it)")
    parser.add_argument("--follow", action="store_true", help="follow a talker who walks, from where they start")


def _add_plot(parser: argparse.ArgumentParser, subject: str) -> None:
    parser.add_argument("--plot", type=Path, metavar="IMAGE", help=f"draw {subject}, as .png, .svg or .pdf")


def _add_dereverb(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--dereverb", action="store_true", help="give the direct sound, which suits a recogniser")


def _add_extraction(parser: argparse.ArgumentParser) -> None:
    _add_dereverb(parser)
    parser.add_argument("--weights", type=Path, help="a file from torchiva-train (default: the shipped weights)")
    parser.add_argument("--device", help="such as cpu or cuda:1 (default: a GPU if there is one)")


def _degrees(limit: int) -> Callable[[str], float]:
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
