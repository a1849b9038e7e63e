"""The command line on a large corpus and on long recordings: throughput, memory, and being killed."""

import csv
import resource
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import soundfile
import torch

from recipes.common import RATE, TORCHIVA, gain, machine, measure_process, report, speech_parser, table, talkers
from torchiva import Extractor, MicArray
from torchiva.io.audio import read_audio
from torchiva.simulation import Room, Scene, render

ROOM = Room((6.5, 5.5, 3), 0.3, (3.1, 2.6, 1.2))
KILLS = 10


def minute(array: MicArray, speech: Path, other: float, rng: np.random.Generator) -> Scene:
    responses = ROOM.responses(array, [ROOM.place(60, 1.5), ROOM.place(other, 1.5)], RATE)
    scene = render(talkers(speech, 2, 60, rng), responses, array, RATE, rng, sir=0)
    return Scene(scene.images * (level := 0.03 / scene.mixture.std()), scene.noise * level)


def cost(command: list) -> tuple[float, float]:
    """A command's CPU seconds, which other work on the machine hardly changes, and its peak memory in MB."""
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    _, megabytes = measure_process(command)
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before, megabytes


def many_files(folder: Path, speech: Path, count: int, rng: np.random.Generator) -> list[str]:
    array = MicArray.circular(4, 0.05)
    mixture, lengths = minute(array, speech, 150, rng).mixture, rng.integers(RATE, 30 * RATE, count)
    for index, length in enumerate(lengths):
        for name in ["all"] + ["tenth"] * (index < count // 10):
            (folder / name).mkdir(exist_ok=True)
            soundfile.write(folder / name / f"{index}.wav", mixture[:, index : index + length].T.numpy(), RATE)

    def command(source: str, out: str) -> list:
        return [
            *TORCHIVA,
            "batch",
            folder / source,
            "-o",
            folder / out,
            "--array",
            "circular:4:0.05",
            "--azimuth",
            "60",
        ]

    extractor, start = Extractor(array), time.process_time()
    for length in lengths[: count // 10]:
        extractor(mixture[:, :length], 60)
    bare, rows = lengths[: count // 10].sum() / RATE / (time.process_time() - start), []
    for name, files in (("tenth", count // 10), ("all", count)):
        seconds, megabytes = cost(command(name, f"{name}-out"))
        speed = lengths[:files].sum() / RATE / seconds
        rows.append([files, f"{speed:.0f}", f"{speed / bare:.0%}", f"{megabytes:.0f}"])

    unbroken = seconds / 10  # about, for the smaller corpus
    for _ in range(KILLS):
        with suppress(subprocess.TimeoutExpired):
            subprocess.run(command("tenth", "killed"), capture_output=True, timeout=rng.uniform(0.1, 0.4) * unbroken)
    kept = len(list((folder / "killed").glob("*.wav")))
    measure_process(command("tenth", "killed"))
    with (folder / "killed/report.csv").open() as file:
        names = [row["output"] for row in csv.DictReader(file) if row["status"] != "failed"]
    pairs = ([read_audio(folder / out / name)[0] for out in ("killed", "tenth-out")] for name in names)
    worst = max(float((a - b).norm() / b.norm()) for a, b in pairs)
    strays = {path.name for path in (folder / "killed").iterdir()} - {*names, "report.csv", ".torchiva"}
    return [
        "## Many files",
        f"`torchiva batch` on 16-bit files of 1 to 30 s and 4 channels, start-up included. The bare module runs at "
        f"{bare:.0f} times real time on the same lengths, with no files and no search for the direction.",
        table(["Files", "Times real time", "Of the bare module's", "Peak memory (MB)"], rows),
        f"Killed {KILLS} times at random moments, a run of {count // 10} files had finished {kept}. Run once more, "
        f"it gave {len(names)} outputs and {len(strays)} stray files. "
        f"Their largest relative difference from an unbroken run was {worst:.0e}.",
    ]


def long_recording(folder: Path, speech: Path, mics: int, minutes: int, rng: np.random.Generator) -> list:
    """The other talker changes place every minute."""
    array = MicArray.circular(mics, 0.05)
    scenes = [minute(array, speech, rng.uniform(110, 370), rng) for _ in range(10)]
    with soundfile.SoundFile(folder / "long.wav", "w", RATE, mics) as file:
        for scene in scenes * (minutes // 10):
            file.write(scene.mixture.T.numpy())
    options = "-o", folder / "long-out.wav", "--array", f"circular:{mics}:0.05", "--azimuth", "60"
    seconds, megabytes = cost([*TORCHIVA, "extract", folder / "long.wav", *options])
    mixtures, targets = (
        torch.stack(part) for part in zip(*((s.mixture[0], s.images[0, 0]) for s in scenes), strict=True)
    )
    whole = gain(read_audio(folder / "long-out.wav")[0].view(-1, 10, 60 * RATE), mixtures, targets)
    apart = gain(torch.stack([Extractor(array)(scene.mixture, 60) for scene in scenes]), mixtures, targets)
    gains = f"{whole.mean():.1f} ({whole.min():.1f})", f"{apart.mean():.1f} ({apart.min():.1f})"
    return [minutes, mics, f"{seconds:.0f}", f"{megabytes:.0f}", *gains]


if __name__ == "__main__":
    parser = speech_parser(__doc__)
    parser.add_argument("--files", type=int, default=2000)
    args, rng = parser.parse_args(), np.random.default_rng(0)
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch, torch.inference_mode():
        header = ["Minutes", "Channels", "Seconds", "Peak memory (MB)", "Gain (dB)", "Each minute extracted alone"]
        report(
            __file__,
            "# Corpora and long recordings",
            f"`python -m recipes.corpus.run SPEECH --files {args.files}` on {machine()}, with one torch thread. "
            "Times are CPU seconds, user and system, of all threads. It writes a few GB of scratch.",
            *many_files(Path(scratch), args.speech, args.files, rng),
            "## Long recordings",
            "`torchiva extract`, while the other talker changes place every minute. Gains are the mean (and the worst) "
            "over minutes, in SI-SDR.",
            table(header, [long_recording(Path(scratch), args.speech, *size, rng) for size in ((4, 10), (8, 60))]),
        )
