"""The `torchiva-train` command."""

from __future__ import annotations

import argparse
import os
import sys
import warnings


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="torchiva-train",
        description="Train one of torchiva's networks. Run it again to resume, or with more epochs to extend.",
        epilog="example: torchiva-train speech speech=LibriSpeech out=runs/mine epochs=4",
    )
    parser.add_argument(
        "recipe", help="noise, speech, mixtures, stream, directions, joint, localizer, informed, or a YAML file"
    )
    parser.add_argument("settings", nargs="*", metavar="name=value", help="changes to the recipe")
    args = parser.parse_args(argv)
    try:
        from torchiva.training.recipe import read_recipe

        recipe = read_recipe(args.recipe, args.settings)

        from torchiva.training.run import train

        warnings.filterwarnings("ignore", ".*(does not have many workers|exists and is not empty|sync_dist|LeafSpec)")
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: print(f"{parser.prog}: warning: {message}", file=sys.stderr)
            weights = train(recipe)
    except ModuleNotFoundError as error:
        extra = "recogniser" if error.name == "transformers" else "train"
        parser.exit(1, f'{parser.prog}: error: {error.name} is missing: run pip install ".[{extra}]" in the checkout\n')
    except (ValueError, OSError, FloatingPointError) as error:
        parser.exit(1, f"{parser.prog}: error: {error}\n")
    if os.environ.get("LOCAL_RANK", "0") == "0":
        print(f"Weights: {weights}")
