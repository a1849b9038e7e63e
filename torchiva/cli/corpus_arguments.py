"""The options of the subcommand for corpora."""

from __future__ import annotations

from pathlib import Path

from torchiva.cli.options import (
    NewCommand,
    add_array,
    add_direction,
    add_extraction,
)


def add_corpus_commands(command: NewCommand) -> None:
    batch = command("batch", "extract every recording of a folder or a manifest")
    batch.add_argument("input", type=Path, help="a folder, or a CSV or JSON Lines file with a path column")
    batch.add_argument("-o", "--output", type=Path, required=True, help="a folder; run again to resume")
    add_array(batch)
    add_direction(batch)
    add_extraction(batch)
    batch.add_argument("--batch-size", type=int, metavar="FILES", help="default: to suit the files and the device")
