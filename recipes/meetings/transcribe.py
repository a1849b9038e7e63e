"""From a meeting to a transcript with speakers and times. Needs `transformers`."""

import argparse
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch

from recipes.common import RATE, TORCHIVA
from recipes.recogniser.whisper import Whisper
from torchiva.core.spans import even_parts
from torchiva.io.audio import Recording
from torchiva.io.rttm import read_rttm
from torchiva.training.sources import resample

MARGIN, LONGEST = 0.2, 25  # seconds around each turn, and that the recogniser takes at once


def transcript(folder: Path, stem: str, whisper: Whisper) -> Iterator[tuple[float, float, str, str]]:
    """The start, end, speaker and words of each turn that `torchiva separate` left in `folder`, in order."""
    speakers = read_rttm(folder / f"{stem}.rttm", stem)
    for start, end, speaker in sorted((*turn, name) for name, turns in speakers.items() for turn in turns):
        track = Recording([folder / f"{stem}_{speaker}.wav"])
        rate = track.sample_rate
        first, last = max(0, round((start - MARGIN) * rate)), min(track.frames, round((end + MARGIN) * rate))
        parts = [resample(track.read(a, b), (b - a) * RATE // rate) for a, b in even_parts(first, last, LONGEST * rate)]
        yield start, end, speaker, " ".join(whisper.transcribe(part)[0].strip() for part in parts)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to torchiva separate.")
    parser.add_argument("recording", type=Path)
    parser.add_argument("--model", default="openai/whisper-base")
    args, options = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as scratch, torch.inference_mode():
        command = [*TORCHIVA, "separate", args.recording, "-o", scratch, "--dereverb", *options]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        for start, end, speaker, words in transcript(Path(scratch), args.recording.stem, Whisper(args.model)):
            print(f"{start:7.1f} {end:7.1f}  {speaker}: {words}")
