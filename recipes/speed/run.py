"""torchiva beside pyroomacoustics, ssspy, nara_wpe and PyPI's torchiva, on the same inputs in one run."""

import argparse
import tempfile
from pathlib import Path

import torch

from recipes.common import machine, report
from recipes.speed import interfaces, online, peers


def everything(race: peers.Race, folder: Path, device: str, grid: bool) -> None:
    card = "" if device == "cpu" else f"{torch.cuda.get_device_name(device)}, "
    kind = torch.backends.cpu.get_cpu_capability().lower() if device == "cpu" else "cuda"
    options = f"--device {device}" + " --grid" * grid
    report(
        __file__,
        "# Speed",
        f"`python -m recipes.speed.run {options}` on {card}{machine()}. One thread unless stated, 32-bit, "
        "best of several runs. The input is two synthetic voices in a simulated room. Each rule runs blind, and "
        "its time includes restoring the scale.",
        *peers.rules(race),
        *(peers.grid(race) if grid else peers.short_clips(race)),
        *peers.backward(race),
        *interfaces.modules(device),
        *(interfaces.threads() if device == "cpu" else []),
        *online.frame_by_frame(device),
        *interfaces.training(folder, device),
        *interfaces.command_line(folder),
        name="results.md" if kind == "avx512" else f"results-{kind}.md",
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rules", action="store_true", help="time only the rules, and print rather than save")
    parser.add_argument("--grid", action="store_true", help="add long clips, batches and two threads: 20 minutes more")
    args = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        race = peers.Race(Path(scratch), args.device)
        if args.rules:
            print(*peers.rules(race), *peers.short_clips(race), *online.frame_by_frame(args.device), sep="\n\n")
        else:
            everything(race, Path(scratch), args.device, args.grid)
