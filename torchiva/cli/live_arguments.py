"""The options of the subcommands for live audio."""

from __future__ import annotations

from argparse import ArgumentParser
from pathlib import Path

from torchiva.cli.options import NewCommand, add_array, add_dereverb, add_direction


def add_live_commands(command: NewCommand) -> None:
    stream = command("stream", "extract live, between sound cards or raw samples on standard input and output")
    add_array(stream, required=True)
    add_direction(stream, needs_azimuth=True)
    stream.add_argument("--rate", type=int, required=True, help="in hertz, both in and out")
    for name, place in (("--capture", "standard input"), ("--play", "standard output")):
        stream.add_argument(
            name,
            nargs="?",
            const="",
            metavar="CARD",
            help=f"use a sound card, not {place}: the default one, or one by its number or part of its name",
        )
    stream.add_argument(
        "--format",
        choices=("s16", "s24-in-3", "s24-in-4", "s32", "f32"),
        default="s16",
        help="of raw samples, little-endian, both in and out (default: s16)",
    )
    _add_stream_settings(stream)

    export = command("export", "write a stream as an ONNX file, which runs without torch")
    export.add_argument("-o", "--output", type=Path, required=True, help="an .onnx file")
    add_array(export, required=True)
    export.add_argument("--rate", type=int, default=16_000, help="in hertz, both in and out (default: %(default)s)")
    export.add_argument("--chunk", type=int, metavar="SAMPLES", help="in each call; must divide 96 ms (default: 16 ms)")
    export.add_argument("--follow", action="store_true", help="follow a talker who walks, from the direction given")
    _add_stream_settings(export)


def _add_stream_settings(parser: ArgumentParser) -> None:
    parser.add_argument("--input-channels", type=int, metavar="COUNT", help="default: as many as the array records")
    parser.add_argument("--latency", type=float, default=32.0, metavar="MS", help="4 to 2000 (default: 32)")
    add_dereverb(parser)
    parser.add_argument("--weights", type=Path, help="a file from torchiva-train stream (default: the shipped weights)")
