"""Learning microphone positions that are 5 mm wrong, by gradient descent through the frozen extractor."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from recipes.common import RATE, gain, report, speech_parser, table, talkers
from torchiva import Extractor, MicArray
from torchiva.geometry.spec import parse_array
from torchiva.metrics import si_sdr
from torchiva.simulation import Room, render

ARRAYS = ("linear:4:0.015", "linear:3:0.02", "circular:3:0.015", "respeaker-usb")
ERROR, DRAWS = 0.005, 3  # metres, and how many wrong arrays are tried
NOTICEABLE = 0.5  # dB
CLIPS, SECONDS = 16, 3
STEPS, LEARNING_RATE = 96, 6e-4  # metres a step


class Clips(NamedTuple):
    mixture: torch.Tensor
    azimuth: torch.Tensor
    target: torch.Tensor


def record(array: MicArray, speech: Path, rng: np.random.Generator) -> Clips:
    """Two talkers at equal level, 30 to 60 degrees apart, in a new room each time. The first ones go all round."""
    rows = []
    for index in range(CLIPS):
        room = Room(tuple(rng.uniform([5, 5, 2.7], [8, 7, 3.3])), rng.uniform(0.2, 0.4))
        turn = (index + rng.random()) / CLIPS
        azimuth = 20 + 140 * turn if array.is_line else 360 * turn
        other = azimuth + rng.uniform(30, 60) * (1 if azimuth % 180 < 90 else -1)
        responses = room.responses(array, [room.place(each, rng.uniform(1, 2)) for each in (azimuth, other)], RATE)
        scene = render(talkers(speech, 2, SECONDS, rng), responses, array, RATE, rng, sir=0)
        rows.append((scene.mixture, torch.tensor(azimuth), scene.images[0, 0]))
    return Clips(*map(torch.stack, zip(*rows, strict=True)))


def misplaced(array: MicArray, rng: np.random.Generator) -> torch.Tensor:
    """(mic, 2): each microphone moved by ERROR, in a random direction along the table."""
    turns = torch.from_numpy(rng.uniform(0, 2 * np.pi, len(array)))
    return (array.positions[:, :2] + ERROR * torch.stack([turns.cos(), turns.sin()], 1)).float()


def learn(start: torch.Tensor, clips: Clips, rng: np.random.Generator) -> MicArray:
    extractor = Extractor(MicArray(torch.nn.Parameter(start.clone())))
    extractor.network.requires_grad_(False)
    optimizer = torch.optim.Adam([extractor.positions], LEARNING_RATE)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, STEPS)
    for index in rng.permutation(STEPS) % CLIPS:
        optimizer.zero_grad()
        speech = extractor(clips.mixture[index], clips.azimuth[index], elevation=0)
        (-si_sdr(speech, clips.target[index])).backward()
        torch.nn.utils.clip_grad_norm_(extractor.positions, 1)  # so that each clip has an equal say
        optimizer.step()
        schedule.step()
    return MicArray(extractor.array.positions)


@torch.no_grad()
def score(array: MicArray, clips: Clips) -> float:
    speech = Extractor(array)(clips.mixture, clips.azimuth, elevation=0)
    return float(gain(speech, clips.mixture[:, 0], clips.target).mean())


def millimetres(array: MicArray, truth: MicArray) -> float:
    """The microphones' mean error, after any shift of the whole array, which cannot be heard."""
    errors = array.positions - truth.positions
    return 1000 * float((errors - errors.mean(0)).norm(dim=1).mean())


if __name__ == "__main__":
    parser = speech_parser(__doc__)
    parser.add_argument("train_speech", type=Path, help="other speakers, from whom the positions are learned")
    args, rows = parser.parse_args(), []
    for spec in ARRAYS:
        truth, rng = parse_array(spec).microphones_only(), np.random.default_rng(0)
        training, test = record(truth, args.train_speech, rng), record(truth, args.speech, rng)
        starts = [misplaced(truth, rng) for _ in range(DRAWS)]
        groups = [*map(MicArray, starts)], [learn(start, training, rng) for start in starts]
        best, (wrong, learned) = score(truth, test), (np.mean([score(a, test) for a in group]) for group in groups)
        before, after = (np.mean([millimetres(each, truth) for each in group]) for group in groups)
        gains = (f"{each:.1f}" for each in (best, wrong, learned))
        share = f"{(learned - wrong) / (best - wrong):.0%}" if best - wrong > NOTICEABLE else "little is lost"
        rows.append([f"`{spec}`", *gains, share, f"{before:.1f} to {after:.1f}"])
    report(
        __file__,
        "# Learning positions",
        f"`python -m recipes.positions.run SPEECH TRAIN_SPEECH`. Each microphone is stated {1000 * ERROR:g} mm from "
        f"where it is. With the network frozen, Adam then takes {STEPS} steps on SI-SDR, over {CLIPS} clips of "
        f"{SECONDS} s whose azimuths are known. Each holds two talkers, 30 to 60 degrees apart. The figures are SI-SDR "
        f"gains in dB on {CLIPS} other clips, with other rooms and speakers, and are means over {DRAWS} wrong arrays.",
        table(["Array", "True positions", "Wrong", "Learned", "Loss recovered", "Mean error, mm"], rows),
    )
