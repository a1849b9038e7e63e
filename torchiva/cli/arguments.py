"""The parser, and the options of the subcommands that take one recording."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import NoReturn

from torchiva import __version__
from torchiva.cli.corpus_arguments import add_corpus_commands
from torchiva.cli.live_arguments import add_live_commands
from torchiva.cli.options import (
    add_array,
    add_channels,
    add_direction,
    add_extraction,
    add_inputs,
    add_plot,
    degrees,
)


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
    add_plot(demo, "the first talker's extraction")

    extract = command("extract", "extract the talker in one direction, or the clearest one")
    add_inputs(extract)
    extract.add_argument(
        "-o", "--output", type=Path, required=True, help="a .wav (32-bit float) or .flac (24-bit) file"
    )
    add_array(extract)
    add_direction(extract)
    add_extraction(extract)
    add_plot(extract, "spectrograms, the masked estimate and the beam pattern")

    separate = command("separate", "write a track for each talker, and who spoke when")
    add_inputs(separate)
    separate.add_argument("-o", "--output", type=Path, required=True, help="a folder")
    add_array(separate)
    separate.add_argument("--sources", type=int, metavar="COUNT", help="default: count them")
    separate.add_argument("--azimuth", type=degrees(360), nargs="+", help="the seats to keep (default: everybody)")
    separate.add_argument("--rttm", type=Path, help="who spoke when, if you know it; each speaker's direction is found")
    add_extraction(separate)
    add_plot(separate, "who spoke when, and from where")

    add_corpus_commands(command)
    add_live_commands(command)

    locate = command("locate", "find the talkers' directions")
    add_inputs(locate)
    add_array(locate)
    locate.add_argument("--sources", type=int, metavar="COUNT", help="default: count them")
    locate.add_argument("--json", action="store_true", help="print JSON in place of a table")
    locate.add_argument("--weights", type=Path, help="a file from torchiva-train directions or localizer")
    add_plot(locate, "direction over time")

    check = command("check", "test a recording against its array")
    add_inputs(check)
    add_array(check, required=True)

    calibrate = command("calibrate", "find where the microphones are, from a recording of people talking")
    add_inputs(calibrate)
    calibrate.add_argument("-o", "--output", type=Path, required=True, help="a .csv file, for --array")
    add_channels(calibrate)
    calibrate.add_argument(
        "--talker",
        nargs=2,
        action="append",
        default=[],
        metavar=("FILE", "AZIMUTH"),
        help="a recording of one talker in a known direction; one fixes the array's turn, and two its mirror image too",
    )
    return parser
