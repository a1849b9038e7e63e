"""Picking, among all that the localizer heard, the talkers whom a user has named: by seat, or by their time marks."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from torchiva.geometry.array import MicArray
from torchiva.geometry.steering import angle_between, angles_of
from torchiva.localization.talkers import SPEAKING, Talker
from torchiva.separation.turns import Spans

NEAREST = 18.0  # degrees, within which a talker sits in a seat that was named


def at_seats(sources: Sequence[Talker], azimuths: Sequence[float], array: MicArray) -> list[Talker | None]:
    """For each of `azimuths`, the likeliest talker there, if any. Nobody gets two seats."""
    seats = array.in_front(torch.tensor(azimuths))
    costs = []
    for index, source in enumerate(sources):
        places = angles_of(source.path[source.activity > SPEAKING] if source.walks else source.direction[None])[0]
        gaps = angle_between(places.cpu()[:, None], seats).amin(0).tolist()
        costs += [
            (gap / NEAREST + 2 * (1 - source.presence), seat, index) for seat, gap in enumerate(gaps) if gap < NEAREST
        ]
    chosen: dict[int, int] = {}
    for _, seat, index in sorted(costs):
        if seat not in chosen and index not in chosen.values():
            chosen[seat] = index
    return [sources[chosen[seat]] if seat in chosen else None for seat in range(len(azimuths))]


def by_marks(sources: Sequence[Talker], marks: Spans, block: int) -> Talker | None:
    """The one whose activity is most like these turns, in samples, if any was heard during them."""
    if not sources:
        return None
    marked = torch.zeros_like(sources[0].activity)
    for start, stop in marks:
        marked[start // block : -(-stop // block)] = 1
    likeness = [float(source.activity @ marked / source.activity.norm()) for source in sources]
    return sources[likeness.index(max(likeness))] if max(likeness) > 0 else None
