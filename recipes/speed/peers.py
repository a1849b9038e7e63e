"""The update rules beside other libraries', on the same inputs."""

import json
import os
import subprocess
import sys
from functools import cache
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import torch

from recipes.common import ONE_THREAD, RATE, table
from recipes.speed.workload import LONG, SHORT, best_time, make_scene
from torchiva import STFT
from torchiva.metrics import si_sdr

PEER_FOLDER = Path(".peers").resolve()
MICS, SIZES, GRID_ITERATIONS = (2, 3, 4, 6, 8, 16), ((1, 1), (1, 10), (1, 100), (16, 5)), 5


class Job(NamedTuple):
    task: str
    mics: int = 4
    clips: int = 1
    seconds: int = 10
    stft: STFT = SHORT
    n_iter: int = 20


class Run(NamedTuple):
    seconds: float
    method: str
    megabytes: float
    output: str


class Race:
    """Runs each library in a process of its own, with inputs and outputs in `folder`."""

    def __init__(self, folder: Path, device: str) -> None:
        self.folder, self.device = folder, device
        self.peers = ["pypi_torchiva", *(["pyroomacoustics", "ssspy", "nara_wpe"] if device == "cpu" else [])]
        if not PEER_FOLDER.exists():
            install = ["pip", "install", "--quiet", "--no-deps", "--target", str(PEER_FOLDER), "torchiva==0.1.1"]
            subprocess.run([sys.executable, "-m", *install], check=True)

    def fastest(self, jobs: list[Job], threads: int = 1, thorough: bool = True) -> list[tuple[Run, Run]]:
        """Our best run and the peers' best, for each job."""
        settings = {"threads": threads, "keep": thorough, "patience": 1 if thorough else 0.3}
        asked = [{"task": job.task, "input": self._input(job), "n_iter": job.n_iter, **settings} for job in jobs]
        rounds = [self._ask(library, asked) for library in ["ours", *self.peers, "ours"]]
        return [(min(found[0] + found[-1]), min(chain(*found[1:-1]))) for found in zip(*rounds, strict=True)]

    def _input(self, job: Job) -> str:
        path = self.folder / f"{job.mics}-{job.clips}-{job.seconds}-{job.stft.n_fft}-{job.stft.hop}"
        if not path.exists():
            torch.save(job.stft(make_scene(job.mics, job.seconds)[1].mixture).repeat(job.clips, 1, 1, 1), path)
        return str(path)

    def _ask(self, library: str, jobs: list[dict]) -> list[list[Run]]:
        path = {"PYTHONPATH": str(PEER_FOLDER)} if library == "pypi_torchiva" else {}
        command = [sys.executable, str(Path(__file__).with_name("worker.py")), library, self.device]
        environment = os.environ | dict.fromkeys(ONE_THREAD, str(jobs[0]["threads"])) | path
        found = json.loads(subprocess.check_output(command, input=json.dumps(jobs), env=environment, text=True))
        name = library.replace("pypi_", "PyPI ")
        return [[Run(method=f"{name} ({method})", **run) for method, run in runs.items()] for runs in found]


@cache
def operations_a_second(device: str) -> float:
    square = torch.randn(*[1024 if device == "cpu" else 8192] * 2, device=device)
    return 2 * len(square) ** 3 / best_time(lambda: square @ square)


def floor(job: Job, device: str) -> float:
    """Seconds for the output powers and weighted covariances alone, at the speed of a large matrix product."""
    sources, mics = 1 if job.task == "AuxIVE" else job.mics, job.mics
    cells = job.clips * (job.stft.n_fft // 2 + 1) * job.seconds * RATE / job.stft.hop
    return job.n_iter * cells * (8 * sources * mics + (3 + 2 * sources) * mics**2) / operations_a_second(device)


def rules(race: Race) -> list[str]:
    core = [Job(task, stft=stft) for task in ("AuxIVA", "AuxIVE") for stft in (SHORT, LONG)]
    core += [] if race.device == "cpu" else [Job("AuxIVA", clips=64)]
    jobs = [*core, *map(Job, ("ISS", "OverIVA", "FIVE")), Job("IP2", 2), Job("ILRMA", stft=LONG)]
    jobs += [Job("WPE", stft=STFT(512, 128), n_iter=3), *([Job("IP2")] if race.device == "cpu" else [])]
    rows = []
    for job, (ours, peer) in zip(jobs, race.fastest(jobs), strict=True):
        images = make_scene(job.mics, job.seconds)[1].images[:, 0]
        outputs = (
            job.stft.inverse(torch.load(run.output).to(torch.complex64), images.shape[1]) for run in (ours, peer)
        )
        quality = " / ".join(f"{si_sdr(y[:, None], images).max():.1f}" for y in outputs) if job.task != "WPE" else ""
        size = f"{job.mics} x {job.clips}", f"{job.stft.n_fft}/{job.stft.hop}", job.n_iter
        timing = f"{1000 * ours.seconds:.1f}", peer.method, f"{1000 * peer.seconds:.0f}"
        above = f"{ours.seconds / floor(job, race.device):.1f}" if job in core else ""
        rows.append([job.task, *size, *timing, f"**{peer.seconds / ours.seconds:.1f}**", above, quality])
    header = ["Rule", "Mics x clips", "STFT", "Iterations", "Ours (ms)", "Fastest peer", "Peer (ms)", "Ratio"]
    return [
        "## Against peers",
        "Clips of 10 s. The floor is the arithmetic of the output powers and weighted covariances, at the speed of a "
        "large matrix product on this machine. The last column is the best output's SI-SDR.",
        table([*header, "Times the floor", "Ours / peer (dB)"], rows),
    ]


def grid(race: Race) -> list[str]:
    jobs = [Job("AuxIVA", mics, *size, n_iter=GRID_ITERATIONS) for mics in MICS for size in SIZES]
    ratios = ([peer.seconds / ours.seconds for ours, peer in race.fastest(jobs, threads, False)] for threads in (1, 2))
    cells = iter(f"{one:.1f} / {two:.1f}" for one, two in zip(*ratios, strict=True))
    return [
        "## By size",
        f"AuxIVA's ratio to the fastest peer with one thread / two, for {GRID_ITERATIONS} iterations at 512/256.",
        table(
            ["Microphones", *(f"{clips} x {seconds} s" for clips, seconds in SIZES)],
            [[mics, *(next(cells) for _ in SIZES)] for mics in MICS],
        ),
    ]


def short_clips(race: Race) -> list[str]:
    """The first column of `grid`, with one thread."""
    found = race.fastest([Job("AuxIVA", mics, seconds=1, n_iter=GRID_ITERATIONS) for mics in MICS], thorough=False)
    rows = [[mics, f"{peer.seconds / ours.seconds:.1f}"] for mics, (ours, peer) in zip(MICS, found, strict=True)]
    return [
        "## Short clips",
        f"AuxIVA's ratio to the fastest peer on 1 s, for {GRID_ITERATIONS} iterations at 512/256. `--grid` measures "
        "other lengths, batches and two threads too.",
        table(["Microphones", "Ratio"], rows),
    ]


def backward(race: Race) -> list[str]:
    rows = []
    for n_iter in (20, 40):
        ((ours, peer),) = race.fastest([Job("backward", n_iter=n_iter)])
        figures = [f"{run.seconds:.2f} s, {run.megabytes:.0f} MB" for run in (ours, peer)]
        rows.append([n_iter, *figures, f"**{peer.seconds / ours.seconds:.1f}**"])
    return [
        "## Forward and backward",
        "AuxIVA on 10 s of 4 microphones at 512/256. Memory is the rise in the host's peak.",
        table(["Iterations", "Ours", "PyPI torchiva, `T_ISS(use_dmc=True)`", "Ratio of times"], rows),
    ]
