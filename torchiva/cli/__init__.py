"""The `torchiva` command. Each subcommand's module is imported only when it runs."""

from __future__ import annotations

import os
import sys
from importlib import import_module

from torchiva.cli.arguments import build_parser
from torchiva.io.files import describe_error


def main(argv: list[str] | None = None) -> None:
    args = build_parser().parse_args(argv)
    try:
        status = import_module(f"torchiva.cli.{args.command}").run(args)
        sys.stdout.flush()
    except KeyboardInterrupt:
        status = 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 141
    except (ValueError, OSError, MemoryError) as error:
        print(f"torchiva: error: {describe_error(error)}", file=sys.stderr)
        status = 1
    if status:
        sys.exit(status)
