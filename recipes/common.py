"""What the recipes share: speech, and writing up results."""

import argparse
import platform
import re
from pathlib import Path

import numpy as np
import torch

from torchiva.audio import read_audio
from torchiva.cli.demo import CLIP, MICROPHONES

RATE = 16_000


def speech_parser(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("speech", type=Path, help="a folder of 16 kHz FLAC files, one speaker in each")
    return parser


def looped(signal: torch.Tensor, seconds: float) -> torch.Tensor:
    """Repeated to this length, at unit power."""
    return signal[..., torch.arange(int(seconds * RATE)) % signal.shape[-1]] / signal.std(-1, keepdim=True)


def talkers(folder: Path, count: int, seconds: float, rng: np.random.Generator) -> torch.Tensor:
    """Different speakers, (count, time)."""
    files = sorted(folder.rglob("*.flac"))
    return torch.stack([looped(read_audio(files[i])[0][0], seconds) for i in rng.choice(len(files), count, False)])


def demo_talkers(seconds: float) -> torch.Tensor:
    """The demo's two voices, for recipes that need no data."""
    return looped(read_audio(CLIP)[0][MICROPHONES:], seconds)


def machine() -> str:
    info = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return f"{name[1] if name else platform.machine()}, torch {torch.__version__}"


def table(header: list[str], rows: list[list]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def report(script: str, *parts: str, name: str = "results.md") -> None:
    """Print the results, and keep them beside `script`."""
    text = "\n\n".join(parts) + "\n"
    print(text)
    Path(script).with_name(name).write_text(text)
