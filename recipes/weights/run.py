"""Train a shipped weights file again, from its start in the git history and with the settings that it records."""

import argparse
import json
import subprocess
from pathlib import Path

from safetensors import safe_open

from torchiva.training.recipe import Recipe
from torchiva.training.run import train
from torchiva.weights import KEY, shipped_weights

STARTS = {  # as `git show` takes them
    "stream-direct": "2362872:checkpoints/stream-direct.safetensors",
    "directions": "38df91a:checkpoints/directions.safetensors",
    "localizer": "eec70f9:checkpoints/localizer.safetensors",
    "informed": "eec70f9:checkpoints/localizer.safetensors",
}


def recorded_recipe(name: str, data: Path, out: Path) -> Recipe:
    """A file records only the last part of each path, so its folders are looked for under `data`."""
    with safe_open(shipped_weights(name), "pt") as file:
        settings = json.loads(file.metadata()[KEY])["recipe"]
    for source in ("speech", "noise"):
        if settings[source]:
            settings[source] = [str(data / source / folder) for folder in settings[source].split(", ")]
    if settings.get("recogniser"):
        settings["recogniser"] = f"openai/{settings['recogniser']}"
    paths = {"out": out / name, "cache": out / "rooms", "init": out / f"{name}-start.safetensors"}
    return Recipe(**settings | {setting: str(path) for setting, path in paths.items()})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=STARTS)
    parser.add_argument("data", type=Path, help="holds speech/ and noise/, with the folders that the model card names")
    parser.add_argument("--out", type=Path, default=Path("runs"))
    args = parser.parse_args()
    recipe = recorded_recipe(args.name, args.data, args.out)
    args.out.mkdir(parents=True, exist_ok=True)
    Path(recipe.init).write_bytes(subprocess.check_output(["git", "show", STARTS[args.name]]))
    print(f"Weights: {train(recipe)}")
