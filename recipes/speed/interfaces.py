"""The modules, training and the command line, against real time."""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import soundfile
import torch

import torchiva
from recipes.common import ONE_THREAD, RATE, table
from recipes.speed.workload import SHORT, best_time, make_scene
from torchiva.training.clip_task import ClipTraining
from torchiva.training.data import SceneData
from torchiva.training.recipe import read_recipe
from torchiva.weights import load_network

SIZES = [(4, 10, 1), (4, 1, 1), (4, 100, 1), (4, 5, 16), (2, 10, 1), (8, 10, 1), (16, 10, 1)]  # mics, seconds, clips
BATCHES = 24


@torch.inference_mode()
def modules(device: str) -> list[str]:
    rows = []
    for mics, seconds, clips in SIZES + [(4, 10, 64)] * (device != "cpu"):
        array, scene = make_scene(mics, seconds)
        waveform = scene.mixture.repeat(clips, 1, 1).to(device)
        taken = best_time(partial(torchiva.Extractor(array).to(device), waveform, 60), 7 if clips * seconds < 50 else 3)
        rows.append([f"`Extractor`, {mics} mics, {clips} x {seconds} s", f"{clips * seconds / taken:.0f}"])
    array, scene = make_scene(4, 10)
    waveform, localizer = scene.mixture.to(device), torchiva.Localizer(array).to(device)
    x = SHORT(waveform)
    board = torchiva.MicArray.circular(4, 0.05)
    on_board = torchiva.Separator(board).to(device)
    planar = make_scene(4, 10, board)[1].mixture.to(device)
    calls = {
        "`Extractor` on a circle, searching for the elevation": lambda _: on_board.extractor(planar, 60),
        "`Extractor(dereverb=True)`": partial(torchiva.Extractor(array, dereverb=True).to(device), azimuth=60),
        "`Localizer.locate` on a circle, counting": lambda _: on_board.localizer.locate(planar),
        "`MicArray.estimate`": partial(torchiva.MicArray.estimate, sample_rate=RATE),
        "`SRPPHAT.locate`": torchiva.SRPPHAT(array).locate,
        "`Localizer.locate`, counting": localizer.locate,
        "`Separator`": torchiva.Separator(array).to(device),
        "`InformedIVA`": partial(torchiva.InformedIVA(array).to(device), azimuth=60),
        "`dereverberate`": torchiva.dereverberate,
    }
    rows += [[name, f"{10 / best_time(partial(call, waveform), 5):.0f}"] for name, call in calls.items()]
    guides = {"IVA": {}, "CIVA": {"steering": array.steering(SHORT.frequencies(RATE, x), 60)}}
    for name in ("AuxIVE", "IVA", "SIVA", "CIVA", "AuxIVA"):
        guide = guides.get(name, {"pilot": SHORT(scene.images[:1, 0].to(device)).norm(dim=1, keepdim=True)})
        onlines = (torchiva.Online(getattr(torchiva, name)(), block=block) for block in (1, 4, 8))
        factors = " / ".join(f"{10 / best_time(partial(online, x, **guide)):.0f}" for online in onlines)
        rows.append([f"`Online({name})` at 512/256, blocks of 1 / 4 / 8 frames", factors])
    return [
        "## Against real time",
        "Under `torch.inference_mode`, on 10 s of 4 microphones in a line unless the row says otherwise.",
        table(["Job", "Times real time"], rows),
    ]


@torch.inference_mode()
def threads() -> list[str]:
    array, scene = make_scene(4, 5)
    extract, batch = partial(torchiva.Extractor(array), azimuth=60), scene.mixture.repeat(16, 1, 1)
    calls = {
        "`Extractor`, 16 x 5 s": partial(extract, batch),
        "`Extractor`, 1 x 360 s": partial(extract, make_scene(4, 10)[1].mixture.repeat(1, 36)),
        "`AuxIVA`, 16 x 5 s": partial(torchiva.AuxIVA(), SHORT(batch)),
    }
    times, before = {}, torch.get_num_threads()
    for count in (1, 2):
        torch.set_num_threads(count)
        times[count] = [best_time(call, 2) for call in calls.values()]
    torch.set_num_threads(before)
    rows = [[name, f"{one / two:.2f}"] for name, one, two in zip(calls, *times.values(), strict=True)]
    return ["## Two threads", table(["Job", "Times the speed of one"], rows)]


def training(folder: Path, device: str) -> list[str]:
    network = load_network().to(device)
    data = SceneData(read_recipe("noise", [f"cache={folder}", "rooms=48"]), network)
    data.prepare_data()
    scenes, batches = data.training_scenes(), []
    making = best_time(lambda: batches.extend(scenes[index] for index in range(BATCHES)), 1)
    task, batches = ClipTraining(network, 0, 1), [type(b)(*(part.to(device) for part in b)) for b in batches]
    stepping = best_time(lambda: [task(batch)[0].backward() for batch in batches], 2)
    seconds = sum(batch.target.numel() for batch in batches) / RATE
    rows = [["Making scenes", f"{seconds / making:.0f}"], ["Forward and backward", f"{seconds / stepping:.0f}"]]
    return ["## Training", "The `noise` recipe's batches, in 32 bits.", table(["Job", "Times real time"], rows)]


def command_line(folder: Path) -> list[str]:
    soundfile.write(folder / "in.wav", 0.03 * make_scene(4, 10)[1].mixture.T.numpy(), RATE)
    options = {"extract": "-o out.wav --azimuth 60", "locate": "", "separate": "-o out", "check": ""}
    commands = {'`python -c "import torch"`': ["-c", "import torch"], "`torchiva --help`": ["-m", "torchiva", "--help"]}
    for name, words in options.items():
        commands[f"`torchiva {name}`, 10 s"] = f"-m torchiva {name} in.wav --array linear:4:0.08 {words}".split()
    launch = partial(subprocess.run, cwd=folder, check=True, capture_output=True, env=os.environ | ONE_THREAD)
    rows = [
        [name, f"{best_time(partial(launch, [sys.executable, *words]), 3):.2f}"] for name, words in commands.items()
    ]
    return ["## Command line", table(["Whole process", "Seconds"], rows)]
