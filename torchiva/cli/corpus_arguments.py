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
    batch = command("batch", "extract every recording of a folder, a manifest, or a Kaldi or Lhotse corpus")
    batch.add_argument(
        "input",
        type=Path,
        help="a folder, a Kaldi data folder, Lhotse cuts, or a CSV or JSON Lines file with a path column",
    )
    batch.add_argument("-o", "--output", type=Path, required=True, help="a folder; run again to resume")
    add_array(batch)
    add_direction(batch)
    batch.add_argument("--separate", action="store_true", help="write a track for each talker, and who spoke when")
    batch.add_argument(
        "--sources", dest="n_sources", type=int, metavar="COUNT", help="with --separate (default: count)"
    )
    add_extraction(batch)
    batch.add_argument("--batch-size", type=int, metavar="FILES", help="default: to suit the files and the device")
