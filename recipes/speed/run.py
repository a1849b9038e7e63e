"""torchiva beside pyroomacoustics, ssspy and PyPI's torchiva, on the same inputs in one run, with one thread."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import soundfile
import torch

import torchiva
from recipes.common import ONE_THREAD, RATE, demo_talkers, machine, report, table
from torchiva.metrics import si_sdr
from torchiva.simulation import Room, Scene, render

PEER_FOLDER = Path(".peers").resolve()
LIBRARIES = ("ours", "pyroomacoustics", "ssspy", "PyPI torchiva")
SHORT, LONG = torchiva.STFT(512, 256), torchiva.STFT(2048, 512)
# task, microphones, seconds, transform, iterations
JOBS = [(task, 4, 10, stft, 20) for task in ("AuxIVA", "AuxIVE") for stft in (SHORT, LONG)]
JOBS += [("AuxIVA", mics, seconds, SHORT, 10) for mics, seconds in ((2, 10), (8, 10), (16, 3), (4, 1), (4, 60))]


def make_scene(mics: int, seconds: float) -> tuple[torchiva.MicArray, Scene]:
    array, room = torchiva.MicArray.linear(mics, 0.08), Room((7.5, 5.5, 3), 0.15)
    responses = room.responses(array, [room.place(60, 1.5), room.place(130, 1.5)], RATE)
    return array, render(0.03 * demo_talkers(seconds), responses, array, RATE, np.random.default_rng(0), sir=0)


def ask(library: str, jobs: list[dict], device: str) -> list[dict]:
    path = {"PYTHONPATH": str(PEER_FOLDER)} if library == "PyPI torchiva" else {}
    command = [sys.executable, str(Path(__file__).with_name("worker.py")), library, device]
    environment = os.environ | ONE_THREAD | path
    return json.loads(subprocess.check_output(command, input=json.dumps(jobs), env=environment, text=True))


def against_peers(folder: Path, device: str) -> list[str]:
    scenes, jobs, rows = [make_scene(job[1], job[2])[1] for job in JOBS], [], []
    for index, ((task, _, _, stft, n_iter), scene) in enumerate(zip(JOBS, scenes, strict=True)):
        torch.save(stft(scene.mixture).contiguous(), folder / str(index))
        jobs.append({"task": task, "input": str(folder / str(index)), "n_iter": n_iter})
    rounds = [(library, ask(library, jobs, device)) for _ in range(2) for library in LIBRARIES]
    for index, ((task, mics, seconds, stft, n_iter), scene) in enumerate(zip(JOBS, scenes, strict=True)):
        runs = [(r["seconds"], lib, name, r["output"]) for lib, found in rounds for name, r in found[index].items()]
        ours, peer = (min(run for run in runs if (run[1] == "ours") == wanted) for wanted in (True, False))
        outputs = (stft.inverse(torch.load(run[3]).to(torch.complex64), seconds * RATE) for run in (ours, peer))
        quality = " / ".join(f"{si_sdr(y[:, None], scene.images[:, 0]).max():.1f}" for y in outputs)
        timing = f"{ours[0]:.3f}", f"{peer[1]} ({peer[2]})", f"{peer[0]:.3f}", f"**{peer[0] / ours[0]:.1f}**"
        rows.append([task, mics, seconds, f"{stft.n_fft}/{stft.hop}", n_iter, *timing, quality])
    header = ["Rule", "Mics", "Seconds", "STFT", "Iterations", "Ours (s)", "Fastest peer", "Peer (s)", "Ratio"]

    backward = []
    for n_iter in (20, 40):
        job = jobs[0] | {"task": "backward", "n_iter": n_iter}
        (ours,), (peer,) = (ask(library, [job], device)[0].values() for library in ("ours", "PyPI torchiva"))
        figures = [f"{run['seconds']:.2f} s, {run['megabytes']:.0f} MB" for run in (ours, peer)]
        backward.append([n_iter, *figures, f"**{peer['seconds'] / ours['seconds']:.1f}**"])
    return [
        table([*header, "Best output's SI-SDR, ours / peer (dB)"], rows),
        "## Forward and backward\n\nAuxIVA on the first row's input. Memory is the rise in the host's peak.",
        table(["Iterations", "Ours", "PyPI torchiva, `T_ISS(use_dmc=True)`", "Ratio of times"], backward),
    ]


def best_time(call, repeats: int = 7) -> float:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        call()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return min(times)


@torch.inference_mode()
def against_real_time(device: str) -> str:
    rows = []
    for mics, seconds, batch in ((4, 10, 1), (4, 1, 1), (4, 100, 1), (4, 5, 16), (2, 10, 1), (8, 10, 1), (16, 10, 1)):
        array, scene = make_scene(mics, seconds)
        waveform = scene.mixture.repeat(batch, 1, 1).to(device)
        taken = best_time(partial(torchiva.Extractor(array).to(device), waveform, 60), 7 if batch * seconds < 50 else 2)
        rows.append([f"`Extractor`, {mics} mics, {batch} x {seconds} s", f"{batch * seconds / taken:.0f}"])
    array, scene = make_scene(4, 10)
    waveform = scene.mixture.to(device)
    rows.append(
        ["`SRPPHAT.locate`, 4 mics", f"{10 / best_time(partial(torchiva.SRPPHAT(array).locate, waveform)):.0f}"]
    )
    x = SHORT(waveform)
    guides = {"IVA": {}, "CIVA": {"steering": array.steering(SHORT.frequencies(RATE, x), 60)}}
    for name in ("AuxIVE", "IVA", "SIVA", "CIVA", "AuxIVA"):
        guide = guides.get(name, {"pilot": SHORT(scene.images[:1, 0].to(device)).norm(dim=1, keepdim=True)})
        onlines = (torchiva.Online(getattr(torchiva, name)(), block=block) for block in (1, 8))
        factors = " / ".join(f"{10 / best_time(partial(online, x, **guide)):.0f}" for online in onlines)
        rows.append([f"`Online({name})`, 4 mics, 512/256, blocks of 1 / 8 frames", factors])
    return table(["Job", "Times real time"], rows)


def command_line(folder: Path) -> str:
    soundfile.write(folder / "in.wav", make_scene(4, 10)[1].mixture.T.numpy(), RATE)
    commands = {
        '`python -c "import torch"`': ["-c", "import torch"],
        "`torchiva --help`": ["-m", "torchiva", "--help"],
        "`torchiva extract`, 10 s": "-m torchiva extract in.wav -o out.wav --array linear:4:0.08 --azimuth 60".split(),  # noqa: SIM905
    }
    launch = partial(subprocess.run, cwd=folder, check=True, capture_output=True, env=os.environ | ONE_THREAD)
    rows = [
        [name, f"{best_time(partial(launch, [sys.executable, *words]), 3):.2f}"] for name, words in commands.items()
    ]
    return table(["Whole process", "Seconds"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    device = parser.parse_args().device
    if not PEER_FOLDER.exists():
        install = ["pip", "install", "--quiet", "--no-deps", "--target", str(PEER_FOLDER), "torchiva==0.1.1"]
        subprocess.run([sys.executable, "-m", *install], check=True)
    torch.set_num_threads(1)
    card = "" if device == "cpu" else f"{torch.cuda.get_device_name(device)}, "
    with tempfile.TemporaryDirectory() as scratch:
        report(
            __file__,
            "# Speed",
            f"`make benchmark` on {card}{machine()}. One thread, 32-bit, best of several runs. The input is two "
            "synthetic voices in a simulated room. Each rule runs blind, and its time includes restoring the scale.",
            "## Against peers",
            *against_peers(Path(scratch), device),
            "## Against real time\n\nUnder `torch.inference_mode`.",
            against_real_time(device),
            "## Command line",
            command_line(Path(scratch)),
            name="results.md" if device == "cpu" else "results-cuda.md",
        )
