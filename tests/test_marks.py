"""Pairing marked speakers with sources, and cutting their utterances from a track."""

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from torchiva.corpus.meetings import cut_out
from torchiva.localization.talkers import Talker
from torchiva.separation.selection import by_marks


def source(azimuth, *turns, strength=0.8, presence=0.95):
    direction, activity = torch.tensor([np.cos(azimuth), np.sin(azimuth), 0.0]), torch.zeros(300)
    for start, stop in turns:
        activity[start:stop] = strength
    return Talker(direction, direction.expand(300, 3), activity, presence)


def test_nobody_gets_the_voice_that_talks_over_them():
    loud, faint, fan = source(0, (0, 100)), source(1, (45, 50), strength=0.3), source(2, (0, 300), presence=0.4)
    found = by_marks([fan, loud, faint], {"faint": [(40, 55)], "unheard": [(70, 80)], "loud": [(0, 100)]}, 1)
    assert found["loud"] is loud and found["faint"] is faint and found["unheard"] is None


def test_speakers_may_share_a_seat_and_change_seats():
    lectern, chair = source(0, (0, 50), (100, 200)), source(1, (220, 260))
    found = by_marks([lectern, chair], {"first": [(0, 50), (220, 260)], "second": [(100, 200)]}, 1)
    assert found["second"] is lectern
    assert found["first"].path[[25, 240]].equal(torch.stack([lectern.direction, chair.direction]))


@given(st.integers(1, 40), st.lists(st.tuples(st.integers(0, 69), st.integers(1, 30)), max_size=6))
def test_utterances_are_cut_from_any_parts(size, layout):
    track, spans = torch.arange(100), sorted((start, start + length) for start, length in layout)
    assert [part.tolist() for part in cut_out(track.split(size), spans)] == [list(range(*span)) for span in spans]
