"""Picking, among all that the localizer heard, the talkers whom a user has named: by seat, or by their time marks."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchiva.geometry.array import MicArray
from torchiva.geometry.steering import angle_between, angles_of
from torchiva.localization.talkers import SPEAKING, Talker
from torchiva.separation.turns import Spans

NEAREST = 18.0  # degrees, within which a talker sits in a seat that was named
FAINT = 0.05  # the mean activity from which a source is heard at all in a turn
ANOTHER_SEAT = 10  # blocks of turns, from which a speaker who was not heard in their seat may be found in another
SPILL = 2  # blocks by which a source's activity may outlast a mark
QUIET_PRIOR = 10  # blocks of silence that are assumed outside the turns, for marks that leave little else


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


def by_marks(sources: Sequence[Talker], marks: Mapping[str, Spans], block: int) -> dict[str, Talker | None]:
    """For each speaker, the source that is heard in their turns, if any. `marks` and `block` are in samples.

    This is matching pursuit. The speaker and source that fit best are paired, what that explains is taken from both,
    and so on. So nobody gets the voice that talks over them, two may use one seat in turn, and one may change seats.
    """
    if not sources:
        return dict.fromkeys(marks)
    pursuit = _Pursuit(sources, [in_blocks(turns, block) for turns in marks.values()])
    seats: list[list[Talker]] = [[] for _ in marks]
    while pair := pursuit.take_best():
        seats[pair[0]].append(sources[pair[1]])
    return {
        name: _in_turn(theirs, in_blocks(turns, block)) if theirs else None
        for (name, turns), theirs in zip(marks.items(), seats, strict=True)
    }


def in_blocks(turns: Spans, block: int) -> Spans:
    return [(start // block, -(-stop // block)) for start, stop in turns]


class _Pursuit:
    """The sources' activity and the speakers' turns, in blocks, that no pair explains yet."""

    def __init__(self, sources: Sequence[Talker], marks: Sequence[Spans]) -> None:
        self.activity = torch.stack([source.activity for source in sources]).cpu().double()
        self.presence = torch.tensor([source.presence for source in sources])
        turns = torch.tensor([(speaker, *turn) for speaker, turns in enumerate(marks) for turn in turns])
        self.speakers, self.edges = turns[:, 0], turns[:, 1:].clamp_max(self.activity.shape[1])
        self.lengths = self.edges.diff()[:, 0].double()
        self.heard = torch.stack([self._in_turns(activity) for activity in self.activity], 1)  # (turn, source)
        self.totals = self.activity.sum(1)
        self.is_open = torch.ones(len(turns), dtype=torch.bool)
        self.is_paired = torch.zeros(len(marks), len(sources), dtype=torch.bool)

    def take_best(self) -> tuple[int, int] | None:
        """The speaker and the source whose pairing explains most, as a least-squares fit would gain."""
        contrast, blocks = self._contrast()
        is_seated = self.is_paired.any(1, keepdim=True)
        is_enough = torch.where(is_seated, (contrast > SPEAKING) & (blocks >= ANOTHER_SEAT), contrast > FAINT)
        gain = contrast.square() * blocks * self.presence * (is_enough & ~self.is_paired)
        if not gain.any():
            return None
        speaker, source = divmod(int(gain.argmax()), gain.shape[1])
        explained = self.is_open & (self.speakers == speaker) & (self.heard[:, source] > FAINT * self.lengths)
        for start, stop in self.edges[explained].tolist():
            self.activity[source, max(0, start - SPILL) : stop + SPILL] = 0
        self.heard[:, source], self.totals[source] = self._in_turns(self.activity[source]), self.activity[source].sum()
        self.is_open &= ~explained
        self.is_paired[speaker, source] = True
        return speaker, source

    def _contrast(self) -> tuple[Tensor, Tensor]:
        """(speaker, source), the mean activity in open turns less that outside them, and (speaker, 1), their blocks."""
        zeros, speakers = torch.zeros_like(self.is_paired, dtype=torch.double), self.speakers[self.is_open]
        inside = zeros.index_add(0, speakers, self.heard[self.is_open])
        blocks = zeros[:, :1].index_add(0, speakers, self.lengths[self.is_open, None])
        outside = (self.totals - inside) / ((self.activity.shape[1] - blocks).relu() + QUIET_PRIOR)
        return inside / blocks.clamp_min(1) - outside, blocks

    def _in_turns(self, activity: Tensor) -> Tensor:
        return pad(activity.cumsum(0), (1, 0))[self.edges].diff()[:, 0]


def _in_turn(seats: Sequence[Talker], turns: Spans) -> Talker:
    """One talker who is, for each of `turns`, in the seat that is most active. They move halfway through a pause."""
    first, *others = seats
    if not others:
        return first
    activity, path = torch.stack([seat.activity for seat in seats]), first.path.clone()
    pause = 0
    for start, stop in turns:
        strengths, middle = activity[:, start:stop].sum(1), (pause + start) // 2
        if strengths.max() > FAINT * (stop - start):
            path[middle:] = seats[int(strengths.argmax())].path[middle:]
        pause = stop
    return first._replace(path=path, activity=activity.amax(0), walks=True)
