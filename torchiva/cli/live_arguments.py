"""The options of the subcommands for live audio."""

from __future__ import annotations

from pathlib import Path

from torchiva.cli.options import (
    NewCommand,
    add_array,
    add_dereverb,
    add_direction,
)


def add_live_commands(command: NewCommand) -> None:
    stream = command("stream", "extract live, from raw samples on standard input to standard output")
    add_array(stream, required=True)
    add_direction(stream, needs_azimuth=True)
    stream.add_argument("--rate", type=int, required=True, help="in hertz, both in and out")
    stream.add_argument(
        "--format",
        choices=("s16", "s24-in-3", "s24-in-4", "s32", "f32"),
        default="s16",
        help="little-endian, both in and out (default: s16)",
    )
    stream.add_argument("--input-channels", type=int, metavar="COUNT", help="default: as many as the array records")
    stream.add_argument("--latency", type=float, default=32.0, metavar="MS", help="4 to 2000 (default: 32)")
    add_dereverb(stream)
    stream.add_argument("--weights", type=Path, help="a file from torchiva-train stream (default: the shipped weights)")
