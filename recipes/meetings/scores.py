"""How far tracks and turns are from the truth of a meeting."""

from typing import NamedTuple

import torch
from pyannote.core import Annotation, Segment, Timeline
from pyannote.metrics.diarization import DiarizationErrorRate
from scipy.optimize import linear_sum_assignment

from recipes.common import RATE
from recipes.meetings.scenes import Meeting
from torchiva.metrics import si_sdr

MATCHED = -5  # dB of SI-SDR, from which a track is a talker's
RINGING = int(0.3 * RATE)  # after a turn


class Score(NamedTuple):
    """Each talker's `si_sdr` (0 with no track) and `leakage` are in dB. `owners` maps talkers to tracks."""

    si_sdr: list[float]
    leakage: list[float]
    missed: int
    invented: int
    lost: int
    diarization_error: float
    owners: dict[int, int]


def annotation(turns: list[tuple[int, int, int]]) -> Annotation:
    result = Annotation()
    for talker, start, stop in turns:
        result[Segment(start / RATE, stop / RATE), talker] = talker
    return result


def score(meeting: Meeting, tracks: torch.Tensor, turns: list[tuple[int, int, int]]) -> Score:
    table = torch.stack([si_sdr(tracks, voice) for voice in meeting.voices])
    owners = {int(a): int(b) for a, b in zip(*linear_sum_assignment(table, True), strict=True) if table[a, b] > MATCHED}
    silent, lost = torch.ones_like(meeting.voices, dtype=torch.bool), 0
    for talker, start, stop in meeting.turns:
        silent[talker, start : stop + RINGING], truth = False, meeting.voices[talker, start:stop]
        lost += talker not in owners or bool(tracks[owners[talker], start:stop] @ truth < 0.3 * truth @ truth)
    leaks = [
        tracks[b, silent[a]].square().mean() / meeting.voices[a, ~silent[a]].square().mean() for a, b in owners.items()
    ]
    whole = Timeline([Segment(0, tracks.shape[1] / RATE)])
    return Score(
        si_sdr=[float(table[talker, owners[talker]]) if talker in owners else 0 for talker in range(len(table))],
        leakage=[float(10 * (leak + 1e-6).log10()) for leak in leaks],
        missed=len(table) - len(owners),
        invented=len(tracks) - len(owners),
        lost=lost,
        diarization_error=DiarizationErrorRate(collar=0.5)(annotation(meeting.turns), annotation(turns), uem=whole),
        owners=owners,
    )
