"""What the recipes share: speech, and writing up results."""

import argparse
import os
import platform
import re
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure

from torchiva.cli.demo import CLIP, MICROPHONES
from torchiva.io.audio import read_audio
from torchiva.metrics import si_sdr

RATE = 16_000
ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
TORCHIVA = [sys.executable, "-m", "torchiva"]


def speech_parser(description: str, noise: bool = False) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("speech", type=Path, help="a folder of 16 kHz FLAC files, one speaker in each")
    if noise:
        parser.add_argument("noise", type=Path, help="a folder of recorded noises that hold no speech")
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
    vectors = torch.backends.cpu.get_cpu_capability()
    return f"{name[1] if name else platform.machine()} with {vectors}, torch {torch.__version__}"


def table(header: list[str], rows: list[list]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def report(script: str, *parts: str, name: str = "results.md") -> None:
    """Print the results, and keep them beside `script`."""
    text = "\n\n".join(parts) + "\n"
    print(text)
    Path(script).with_name(name).write_text(text)


def panels(rows: int, columns: int, **shared) -> tuple[Figure, np.ndarray]:
    figure = Figure((4 * columns, 2.8 * rows), dpi=80, layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False, **shared)


def keep(script: str, figure: Figure, name: str, caption: str) -> str:
    """Save the figure beside `script`, and return the Markdown that shows it."""
    figure.savefig(Path(script).with_name(name))
    return f"![{caption}]({name})"


def gain(output: torch.Tensor, mixture: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    """SI-SDR over that of the microphone `mixture`, in dB."""
    return si_sdr(output, target) - si_sdr(mixture, target)


def measure_process(command: list, **options) -> tuple[float, float]:
    """Run a command with one thread, and return its seconds and its peak memory in MB."""
    start = time.perf_counter()
    process = subprocess.Popen([*map(str, command)], env=os.environ | ONE_THREAD, stdout=subprocess.DEVNULL, **options)
    peak = 0
    while process.poll() is None:  # the rusage of a child starts from its parent's size, so ask the kernel instead
        found = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())
        peak = int(found[1]) if found else peak
        time.sleep(0.05)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return time.perf_counter() - start, peak / 1024
