"""Tracks and turns of simulated meetings, with the array given and estimated, and an hour-long one."""

import tempfile
from pathlib import Path

import numpy as np
import soundfile
import torch
from scipy.linalg import orthogonal_procrustes

from recipes.common import RATE, TORCHIVA, machine, measure_process, report, speech_parser, table
from recipes.meetings.scenes import Meeting, meeting
from recipes.meetings.scores import score
from torchiva import MicArray, Separator
from torchiva.core.spans import runs
from torchiva.io.audio import Recording
from torchiva.metrics import si_sdr

SEEDS = range(100, 110)


def separated(each: Meeting, array: MicArray | None, **settings) -> tuple[torch.Tensor, list[tuple[int, int, int]]]:
    """The tracks, and each turn's track, start and stop."""
    separator = Separator(array, **settings)
    result, hop = separator.analyze(each.mixture), separator.stft.hop
    return result.speech, [(track, a * hop, b * hop) for track, row in enumerate(result.speaking) for a, b in runs(row)]


def summary(meetings: list[Meeting], geometry: bool) -> list:
    scores = [score(each, *separated(each, each.array if geometry else None)) for each in meetings]
    missed, invented, lost = (sum(getattr(each, name) for each in scores) for name in ("missed", "invented", "lost"))
    sdr, leakage = (np.concatenate([getattr(each, name) for each in scores]).mean() for name in ("si_sdr", "leakage"))
    return [
        f"{missed} / {invented}",
        lost,
        f"{sdr:.1f}",
        f"{leakage:.0f}",
        f"{np.mean([s.diarization_error for s in scores]):.1%}",
    ]


def misplacement(array: MicArray, waveform: torch.Tensor) -> float:
    """Millimetres, as a root mean square over the microphones, after the best turn and mirror image."""
    found, true = ((a.positions - a.positions.mean(0)).numpy() for a in (MicArray.estimate(waveform, RATE), array))
    return 1000 * np.sqrt(((found @ orthogonal_procrustes(found, true)[0] - true) ** 2).sum(1).mean())


def an_hour(each: Meeting) -> str:
    """The same meeting over and over, so that each repeat can be scored."""
    samples = each.mixture.shape[1]
    repeats = -(-3600 * RATE // samples)
    with tempfile.TemporaryDirectory() as scratch:
        with soundfile.SoundFile(source := Path(scratch) / "hour.wav", "w", RATE, len(each.array)) as file:
            for _ in range(repeats):
                file.write(each.mixture.T.numpy())
        seconds, megabytes = measure_process([*TORCHIVA, "separate", source, "-o", scratch, "--array", "libricss"])
        tracks = [Recording([path]) for path in Path(scratch).glob("hour_*.wav")]
        parts = (torch.cat([track.read(k * samples, (k + 1) * samples) for track in tracks]) for k in range(repeats))
        owners = {tuple(si_sdr(part[:, None], each.voices).argmax(0).tolist()) for part in parts}
    return (
        f"An hour of {len(each.voices)} people on {len(each.array)} microphones, made by repeating one meeting, takes "
        f"`torchiva separate` {seconds:.0f} s on one core of {machine()}. That is "
        f"{repeats * samples / RATE / seconds:.0f} times real time, in {megabytes:.0f} MB. It gives {len(tracks)} "
        f"tracks, and {'nobody changes' if len(owners) == 1 else 'somebody changes'} track."
    )


if __name__ == "__main__":
    args = speech_parser(__doc__, noise=True).parse_args()
    torch.set_grad_enabled(False)
    meetings = [meeting(args.speech, args.noise, seed) for seed in SEEDS]
    errors = [misplacement(each.array, each.mixture[:, : 30 * RATE]) for each in meetings]
    header = ["Array", "Talkers missed / invented", "Turns lost", "SI-SDR (dB)", "Leakage (dB)", "Diarization error"]
    report(
        __file__,
        "# Meetings",
        f"`python -m recipes.meetings.run SPEECH NOISE`, which needs `pyannote.metrics`. The {len(meetings)} simulated "
        f"meetings have {sum(len(each.voices) for each in meetings)} people and "
        f"{sum(len(each.turns) for each in meetings)} turns, half of which overlap, on boards of 4 to 8 microphones. "
        "There are two each of: a table, seats from 17 degrees apart, a board on the ceiling, somebody who walks, "
        "and a loud machine. One person in each is 9 dB quieter than the rest. SI-SDR covers a whole track, and is 0 "
        "for a talker who has none. A turn is lost if it is 10 dB down. Leakage is a track's power between its "
        "owner's turns, over their own. The diarization error counts overlaps, with a collar of 0.25 s on each side.",
        table(header, [["Given", *summary(meetings, True)], ["Estimated", *summary(meetings, False)]]),
        f"From 30 s of each, the estimated positions are {np.mean(errors):.1f} mm off on average, and "
        f"{max(errors):.1f} mm at worst, after the best turn and mirror image.",
        an_hour(meeting(args.speech, args.noise, SEEDS.stop, talkers=6, board="libricss")),
    )
