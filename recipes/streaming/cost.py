"""What a stream costs: for an hour in torch and as an exported file, and in a batch. The talker is at 60 degrees."""

import os
import re
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch

from recipes.common import RATE, machine, table
from torchiva import Extractor, MicArray
from torchiva.exporting import export_stream
from torchiva.metrics import si_sdr
from torchiva.streaming.batch import StreamBatch

EXAMPLE = Path(__file__).parents[2] / "examples/live_onnx.py"
CHUNK, BLOCK, PEAK = 256, 1536, 16_000
SILENT, SHOWN = range(31, 36), (2, 30, 36, 60)  # minutes
CROWD, CROWD_BLOCKS = 48, 170  # long enough for the search to settle, rest and go on


def usage(process: int | str) -> tuple[float, float]:
    """Its CPU seconds so far, and its peak memory in MB."""
    ticks = Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()[11:13]
    peak = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process}/status").read_text())[1]
    return sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK"), int(peak) / 1024


def exchanged(process: subprocess.Popen, samples: torch.Tensor) -> torch.Tensor:
    """What the example makes of whole numbers (mic, time)."""
    with ThreadPoolExecutor(1) as pool:
        answer = pool.submit(process.stdout.read, 2 * samples.shape[1])
        process.stdin.write(samples.T.numpy().astype("<i2").tobytes())
        process.stdin.flush()
    return torch.tensor(np.frombuffer(answer.result(), "<i2")).float()


def timed(stream, samples: torch.Tensor) -> tuple[torch.Tensor, list[float]]:
    parts, times = [], []
    for chunk in samples.split(CHUNK, -1):
        start = time.thread_time()
        parts.append(stream.push(chunk, same_length=True))
        times.append(time.thread_time() - start)
    return torch.cat(parts), times


def endurance(array: MicArray, mixture: torch.Tensor, target: torch.Tensor, python: str) -> list[str]:
    """`mixture` (mic, time) is repeated. Both streams take each repeat in turn."""
    mixture, stream, rows = (mixture * PEAK / mixture.abs().max()).round(), Extractor(array).stream(60), []
    with tempfile.TemporaryDirectory() as folder:
        export_stream(stream, model := Path(folder, "stream.onnx"))
        command = [python, EXAMPLE, model, "60"]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
            exchanged(process, silence := 0 * mixture[:, :BLOCK])
            starting, gap = usage(process.pid)[0], 0.0
            stream.push(silence)
            for minute in range(1, 61):
                before, times, qualities = usage(process.pid)[0], [], []
                for samples in [mixture * (minute not in SILENT)] * (60 * RATE // mixture.shape[1]):
                    output, seconds = timed(stream, samples)
                    outputs = torch.stack([output, exchanged(process, samples)])[:, stream.latency :]
                    qualities.append(si_sdr(outputs, target[: outputs.shape[1]]))
                    times += seconds
                if minute not in SILENT:
                    gap = max(gap, float(torch.stack(qualities).diff().abs().max()))
                after, memory = usage(process.pid)
                shares = f"{sum(times) / 60:.1%} / {(after - before) / 60:.1%}"
                quality = "{:.2f} / {:.2f}".format(*qualities[0])
                slowest = f"{1000 * np.percentile(times, 99):.1f}"
                rows += [[minute, shares, slowest, f"{usage('self')[1]:.0f} / {memory:.0f}", quality]] * (
                    minute in SHOWN
                )
    header = [
        "Minute",
        "Share of one core",
        "99th-percentile `push` (ms)",
        "Peak memory (MB)",
        "SI-SDR, at its start (dB)",
    ]
    return [
        "## An hour in chunks of 16 ms",
        f"On {machine()}, in CPU time, with the elevation searched for. Minutes {SILENT[0]} to {SILENT[-1]} are zeros. "
        "Pairs are the torch stream / the exported file in `examples/live_onnx.py`, as a process of its own.",
        table(header, rows),
        f"The largest difference in their SI-SDR is {gap:.3f} dB. That process takes {starting:.2f} CPU seconds to "
        "start and give its first block.",
    ]


def carried(array: MicArray, mixture: torch.Tensor, chunk: int, elevation: float | None, follow: bool) -> float:
    """Streams for each core, from a crowd that joins one a push, each at its own place in `mixture`."""
    batch, chunks = StreamBatch(Extractor(array).stream(0, follow=follow)), mixture.split(chunk, -1)[:-1]
    for push in range(CROWD + CROWD_BLOCKS * BLOCK // chunk):
        if push < CROWD:
            batch.join(push, 60, elevation)
            start = time.thread_time()
        batch.push({name: chunks[(push + 7 * name) % len(chunks)] for name in range(len(batch))})
    return CROWD * CROWD_BLOCKS * BLOCK / RATE / (time.thread_time() - start)


def capacity(array: MicArray, mixture: torch.Tensor) -> list[str]:
    ways = {"Elevation given": (0, False), "Elevation searched for": (None, False), "Following": (None, True)}
    rows = [
        [name, *(f"{carried(array, mixture, chunk, *way):.0f}" for chunk in (BLOCK, BLOCK // 3))]
        for name, way in ways.items()
    ]
    return [
        "## Streams on one core",
        f"Audio seconds in a CPU second, for a `StreamBatch` of {CROWD} over {CROWD_BLOCKS * BLOCK / RATE:.0f} s.",
        table(["Streams", "Chunks of 96 ms", "Chunks of 32 ms"], rows),
    ]
