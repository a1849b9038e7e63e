"""From detections to people: one track for each, through pauses, shifts and walks.

Stretches from one place are one person, and so are those that a walking person could have made. Distances are
slownesses, and times are blocks of 96 ms.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from itertools import combinations, pairwise, product

import numpy as np

from torchiva.localization.stretches import Stretch, link

SEAT, WIDE_SEAT = 0.135, 0.19  # within which stretches come from one person, and may
SURE, SURE_BLOCKS = 0.5, 4  # a strength, and how many of a track's strongest blocks give its own
HINT = 0.3  # the strength from which a word on a walker's own path is theirs
SURE_SHARE = 0.3  # of a longer track
TALKER, POSSIBLE = 0.7, 0.05  # the presence from which a source is a person, and from which it is if a user says so
RESTLESS, WALKED, LEANED = 0.06, 0.13, 0.35  # travel that hints at a walk, that shows one, and that a seat allows
SETTLED = 3  # sure stretches, from which a seat is somebody's own
PACE, LONGEST_STRIDE = 0.03, 1.7  # how far a walker can go in a block, and in any one pause
HANDOVER, LINGERING = 0.4, 6  # a quick walker's peak can jump this far, while the old one lasts so many blocks
NEARBY = 0.6  # within which two brief seats, one of them restless, may be one slow walker
MEETING = 200  # blocks, from which somebody who sits would have had more than a turn or two
SAME_HEIGHT = 0.05  # difference in the length of two slownesses


@dataclass(eq=False)
class Track:
    """One source's stretches."""

    stretches: list[Stretch] = field(default_factory=list)
    weight: float = 0.0
    centre: np.ndarray = field(default_factory=lambda: np.zeros(3))
    walks: bool = False

    def add(self, *stretches: Stretch) -> None:
        for stretch in stretches:
            self.weight += (weight := stretch.weights.sum())
            self.centre = self.centre + (stretch.centre - self.centre) * weight / self.weight
            self.stretches.append(stretch)

    def joined(self, name: str) -> np.ndarray:
        """One of `Stretch`'s four arrays, for all the stretches."""
        return np.concatenate([getattr(stretch, name) for stretch in self.stretches])

    def sure(self) -> list[Stretch]:
        """Its stretches that are surely speech, in order of time."""
        return sorted((each for each in self.stretches if each.strengths.max() > SURE), key=lambda each: each.blocks[0])

    @property
    def strength(self) -> float:
        """The mean strength of its surest blocks. A long track needs more of them, as chance has had longer."""
        strengths = self.joined("strengths")
        count = max(SURE_BLOCKS, round(SURE_SHARE * len(strengths)))
        return float(np.sort(strengths)[-count:].sum() / count)


def find_tracks(slowness: np.ndarray, strength: np.ndarray) -> list[Track]:
    """Every source among detections (block, peak, 3) and (block, peak): strong ones first, then the talkative."""
    stretches = sorted(link(slowness, strength), key=lambda stretch: -stretch.weights.sum())
    seats: list[Track] = []
    for stretch in (stretch for stretch in stretches if stretch.travel <= WALKED):
        if not (seat := _nearest(seats, stretch.centre[None])):
            seats.append(seat := Track())
        seat.add(stretch)
    for seat, other in combinations([seat for seat in seats if seat.sure()], 2):
        if seat in seats and other in seats and _is_one_seat(seat, other):
            seat.add(*other.stretches)
            seats.remove(other)

    walkers: list[Track] = []
    settled = [seat for seat in seats if len(seat.sure()) >= SETTLED]
    for stretch in sorted((stretch for stretch in stretches if stretch.travel > WALKED), key=lambda s: s.blocks[0]):
        owner = _nearest(settled, stretch.ends) if stretch.travel < LEANED else None
        if not (owner := owner or next((each for each in walkers if _stride(each.stretches[-1], stretch) < 1), None)):
            walkers.append(owner := Track(walks=True))
        owner.add(stretch)
    if not walkers and (slow := _slow_walker([seat for seat in seats if seat not in settled], seats, len(strength))):
        slow.walks = True
        walkers.append(seats.pop(seats.index(slow)))
    for walker in walkers:
        while stop := next((seat for seat in seats if _is_a_stop(seat, walker, seats)), None):
            walker.add(*stop.stretches)
            seats.remove(stop)
    return sorted(seats + walkers, key=lambda track: (-min(track.strength, TALKER), -track.weight))


def _nearest(seats: list[Track], places: np.ndarray) -> Track | None:
    """The seat that any of `places` (place, 3) lies in."""
    gaps = [np.linalg.norm(seat.centre - places, axis=1).min() for seat in seats]
    return seats[int(np.argmin(gaps))] if gaps and min(gaps) < SEAT else None


def _is_one_seat(first: Track, second: Track) -> bool:
    """Somebody near the array fills a wide angle. Two close seats are one unless both are heard at once."""
    if math.dist(first.centre, second.centre) > WIDE_SEAT:
        return False
    ours, theirs = (track.joined("blocks")[track.joined("strengths") > SURE] for track in (first, second))
    return len(np.intersect1d(ours, theirs)) < SURE_BLOCKS


def _slow_walker(brief: list[Track], seats: list[Track], blocks: int) -> Track | None:
    """A restless seat among the `brief` ones that another backs up: by being restless too or, in a meeting, near."""
    restless = [seat for seat in brief if any(each.travel > RESTLESS for each in seat.sure())]
    for seat, other in product(restless, brief):
        is_near = blocks > MEETING and np.linalg.norm(seat.centre - other.centre) < NEARBY
        if other is not seat and (other in restless or is_near) and _is_a_stop(other, seat, seats):
            return seat
    return None


def _stride(earlier: Stretch, later: Stretch) -> float:
    """The way between two stretches, over the most that one person could cover."""
    pause = later.blocks[0] - earlier.blocks[-1]
    return float(
        np.linalg.norm(later.ends[0] - earlier.ends[1])
        / min(LONGEST_STRIDE, (HANDOVER + PACE * max(0, pause) if pause > -LINGERING else SEAT))
    )


def _is_a_stop(seat: Track, walker: Track, seats: list[Track]) -> bool:
    """Whether `seat` is only a place where the walker stood.

    They must have had time to get there and away. It must lie on their path or, if it was used only once or twice,
    at their height with nobody sitting in between. The fainter it is, the nearer to the path it must be.
    """
    visits = seat.sure() or [each for each in seat.stretches if each.strengths.max() > HINT]
    path = walker.joined("places")[walker.joined("strengths") > SURE]
    if not visits or not len(path):
        return False
    in_turn = sorted(
        [(each, False) for each in walker.sure()] + [(each, True) for each in visits], key=lambda p: p[0].blocks[0]
    )
    strides = [_stride(a, b) for (a, is_visit), (b, next_is_visit) in pairwise(in_turn) if is_visit != next_is_visit]
    if np.quantile(strides, 0.9) > 1:
        return False
    nearest = path[np.linalg.norm(path - seat.centre, axis=1).argmin()]
    gap = np.linalg.norm(nearest - seat.centre)
    if gap < SEAT:
        return True
    if not seat.sure() or len(visits) >= SETTLED or (seat.strength < TALKER and gap > HANDOVER):
        return False
    others = [
        other.centre
        for other in seats
        if other is not seat and len(other.sure()) >= SETTLED and other.strength >= TALKER
    ]
    is_blocked = any(max(np.linalg.norm(other - end) for end in (nearest, seat.centre)) < gap for other in others)
    is_level = abs(np.linalg.norm(seat.centre) - np.median(np.linalg.norm(path, axis=1))) < SAME_HEIGHT
    return not is_blocked and bool(
        max(visit.travel for visit in visits) > RESTLESS or (is_level and gap < LONGEST_STRIDE * 0.7)
    )
