"""A card's first run, in under ten minutes: the CUDA tests, and the speed of the kernels, of graphs and of the peer.

Each stage has a process and a time limit of its own, so one that fails or hangs costs nothing but its own rows.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from recipes.common import RATE, machine, report, table
from recipes.speed import peers
from recipes.speed.workload import SHORT, best_time, make_scene
from torchiva import WPE, AuxIVA, AuxIVE, Extractor, MicArray
from torchiva.primitives import unfused
from torchiva.primitives.dispatch import TRITON_SWITCH
from torchiva.streaming.flat import FlatStep

BOARD = MicArray.circular(4, 0.05)
BATCHES = {"cuda": (1, 16, 128), "cpu": (1, 2)}
SECONDS, BLOCK_SAMPLES = 10, 1536
TESTS = {"cuda": "cuda or test_triton_kernels", "cpu": "test_a_waveform_loss_reaches_every_parameter"}


def replayed(call: Callable[[], object]) -> Callable[[], object]:
    """`call` as a CUDA graph, where there is a card."""
    call()
    if not torch.cuda.is_initialized():
        return call
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        call()
    return graph.replay


def row(name: str, call: Callable[[], object], seconds: float) -> list[str]:
    """Times real time in plain torch, with the fused kernels, and with those in a graph."""
    with unfused():
        plain = best_time(call, 3)
    times = plain, best_time(call, 3), best_time(replayed(call), 3)
    return [name, *(f"{seconds / time:,.0f}" for time in times)]


def rules(device: str) -> str:
    x, rows = SHORT(make_scene(4, SECONDS)[1].mixture.to(device)), []
    for rule in (AuxIVA(20), AuxIVE(20), WPE()):
        for clips in BATCHES[device]:
            call = partial(rule.to(device), x.repeat(clips, 1, 1, 1))
            rows.append(row(f"`{type(rule).__name__}`, {clips} x {SECONDS} s", call, clips * SECONDS))
    return table(["Job", "Plain", "Fused", "Fused, as a graph"], rows)


def modules(device: str) -> str:
    mixture, rows = make_scene(4, SECONDS, BOARD)[1].mixture.to(device), []
    for clips in BATCHES[device]:
        waveform, angles = mixture.repeat(clips, 1, 1), mixture.new_tensor([[60, 0]] * clips)
        for dereverb in (False, True):
            call = partial(Extractor(BOARD, dereverb=dereverb).to(device), waveform, angles[:, 0], None, angles[:, 1])
            rows.append(row(f"`Extractor({dereverb=})`, {clips} x {SECONDS} s", call, clips * SECONDS))
        step = FlatStep(Extractor(BOARD).to(device).stream(0), BLOCK_SAMPLES)
        state = [mixture.new_zeros(clips, size) for size in step.state_sizes]
        call = partial(step, waveform[..., :BLOCK_SAMPLES], angles, *state)
        rows.append(row(f"A block of {clips} streams", call, clips * BLOCK_SAMPLES / RATE))
    return table(["Job", "Plain", "Fused", "Fused, as a graph"], rows)


def peer(device: str) -> str:
    jobs = [peers.Job(task, clips=clips) for task in ("AuxIVA", "AuxIVE") for clips in BATCHES[device][:2]]
    with tempfile.TemporaryDirectory() as scratch:
        found = peers.Race(Path(scratch), device).fastest(jobs, thorough=False)
    rows = [
        [job.task, job.clips, f"{1000 * ours.seconds:.1f}", theirs.method, f"{theirs.seconds / ours.seconds:.1f}"]
        for job, (ours, theirs) in zip(jobs, found, strict=True)
    ]
    return table(["Rule", "Clips", "Ours (ms)", "Fastest peer", "Ratio"], rows)


TIMINGS = {stage.__name__: stage for stage in (rules, modules, peer)}


def stage(title: str, arguments: list[str], limit: int, fused: bool = True) -> tuple[str, bool]:
    """A section of the page, from what Python prints for these `arguments` within `limit` seconds, and its success."""
    command, environment = [sys.executable, *arguments], os.environ | {TRITON_SWITCH: str(int(fused))}
    try:
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=limit)
    except subprocess.TimeoutExpired:
        return f"## {title}\n\n**Stopped** after {limit} s.", False
    if done.returncode:
        print(done.stdout, done.stderr, file=sys.stderr)
        return f"## {title}\n\n**Failed:** {(done.stdout or done.stderr).strip().splitlines()[-1]}", False
    return f"## {title}\n\n{done.stdout.strip()}", True


def first_run(device: str) -> bool:
    files = [str(path) for path in sorted(Path("tests").glob("test_*.py")) if "device" in path.read_text()]
    tests = [
        "-m",
        "pytest",
        *files,
        "--quiet",
        "--tb=short",
        "--numprocesses=auto",
        "--maxprocesses=6",
        "-k",
        TESTS[device],
    ]
    timing = ["-m", __spec__.name, "--device", device, "--stage"]
    sections, passed = zip(
        stage("Tests, in plain torch", tests, 130, fused=False),
        stage("Tests, with the kernels", tests, 160),
        stage("The rules, in times real time", [*timing, "rules"], 80),
        stage("The modules, in times real time", [*timing, "modules"], 110),
        stage("Against the peer", [*timing, "peer"], 100),
        strict=True,
    )
    card = torch.cuda.get_device_name() if device == "cuda" else "no card"
    method = f"`python -m recipes.speed.gpu` on {card}, {machine()}. Clips are {SECONDS} s of 4 microphones."
    report(__file__, "# On a GPU", method, *sections, name=f"first-run-{device}.md")
    return all(passed)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=BATCHES, default="cuda", help="cpu rehearses the run, without graphs")
    parser.add_argument("--stage", choices=TIMINGS, help="only print this one table")
    args = parser.parse_args()
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no GPU")
    if args.stage:
        with torch.no_grad():
            print(TIMINGS[args.stage](args.device))
    else:
        sys.exit(not first_run(args.device))
