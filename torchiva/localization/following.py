"""Following one talker. Everybody gets a track, so that a detection goes to the person whom it continues best.

Distances are slownesses, and times are blocks. All is of fixed shape, so a stream can run and export it.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from torchiva.core.checks import either
from torchiva.geometry.grid import DirectionGrid
from torchiva.geometry.steering import unit_vector
from torchiva.localization.detections import Detections

TRACKS = 8
# The spread within which a person is expected: that of a still one, and what a stated direction adds to it
SCATTER, STATED, WIDEST = 0.07, 0.05, 0.6
LURCH, DRIFT = 3.5, 1.5  # blocks of their pace that widen it: at once, and for each quiet block
RESUMING, RECENT = 0.25, 0.85  # the odds that somebody long quiet speaks, and what a block keeps of the rest
NEWCOMER = 0.2  # the score under which a detection is somebody new
HEARD, FOUNDING = 0.25, 0.5  # the strength from which a detection moves a track, and starts one
POSITION_GAIN, VELOCITY_GAIN = 0.5, 0.08
FORGOTTEN = 10  # quiet blocks that add 1 to the first of those
FASTEST, COASTING = 0.07, 0.95  # a speed, and what a quiet block keeps of one
FIRST_PACE, PACE_RISE, PACE_FALL = 0.012, 0.4, 0.04  # before any is seen, and how quickly it follows the speed
KNOWN, FADING = 2.0, 0.998  # the evidence from which somebody sits at the start, and what a block keeps of it
NEAR, FURTHEST = 0.45, 0.9  # how far from the talker a track may begin and yet be theirs: at once, and ever
STRIDE = 0.05  # their pace, for that, until they have been heard
WALKED = 0.2  # further than anybody leans


class Tracks(NamedTuple):
    """One alpha-beta filter for each person. Each field is (batch, track), and the first three have a last axis of 3.

    Attributes:
        origin: Where they were first heard.
        pace: Their recent speed, which is kept through a pause.
        quiet: Blocks since they were last heard.
        evidence: How much they have been heard lately. It is 0 for a track that is not in use.
    """

    place: Tensor
    velocity: Tensor
    origin: Tensor
    pace: Tensor
    quiet: Tensor
    evidence: Tensor

    @classmethod
    def at(cls, place: Tensor) -> Tracks:
        zeros = 0 * place[..., 0]
        return cls(place, 0 * place, place, zeros + FIRST_PACE, zeros, zeros)

    def associated(self, distances: Tensor, strength: Tensor, is_waiting: Tensor) -> tuple[Tensor, Tensor]:
        """Each detection picks its likeliest track, and each track takes the best of those that picked it.

        Args:
            distances: (batch, track, peak), from where each is expected.
            strength: (batch, 1, peak).
            is_waiting: (batch, track), true for a stated place from which nobody has spoken yet.

        Returns:
            1 for the pairs (batch, track, peak), and the strength (batch, 1, peak) of detections that fit nobody.
        """
        spread = (SCATTER + self.pace * (LURCH + DRIFT * self.quiet)).clamp_max(WIDEST)
        spread = spread.masked_fill(is_waiting, SCATTER + STATED)[..., None]
        odds = (RESUMING + (1 - RESUMING) * RECENT**self.quiet) * (is_waiting | (self.evidence > 0))
        closeness = (-(distances / spread).square() / 2).exp()
        scores = odds[..., None] * closeness / spread
        best = scores.amax(1, keepdim=True)
        offers = strength * ((scores == best) & (best > NEWCOMER) & (strength > HEARD))
        taken = _largest(offers.square() * closeness.sqrt()) * (offers > 0)
        return taken, strength * ((best <= NEWCOMER) & (strength > FOUNDING))

    def moved(self, error: Tensor, trust: Tensor) -> Tracks:
        """One block on, given each one's `error` from its expected place, and the `trust` in that from 0 to 1."""
        is_new, is_heard = self.evidence == 0, trust > 0
        pull = ((POSITION_GAIN + self.quiet / FORGOTTEN) * trust).clamp_max(1).maximum(is_new * is_heard)
        push = VELOCITY_GAIN * trust * ~is_new / (1 + VELOCITY_GAIN * self.quiet)
        velocity = self.velocity * (COASTING + (1 - COASTING) * trust[..., None]) + push[..., None] * error
        speed = velocity.norm(dim=-1)
        rate = trust * (PACE_FALL + (PACE_RISE - PACE_FALL) * (speed > self.pace))
        return Tracks(
            place=self.place + self.velocity + pull[..., None] * error,
            velocity=velocity * (FASTEST / speed.clamp_min(FASTEST))[..., None],
            origin=self.origin,
            pace=self.pace.lerp(speed.clamp_max(FASTEST), rate),
            quiet=(self.quiet + 1) * ~is_heard,
            evidence=FADING * self.evidence + trust,
        )


class Follower(NamedTuple):
    """Where one talker is. The first track waits where they were said to start.

    Attributes:
        target: (batch, track), 1 for the track that is theirs.
        claims: (batch, track), 1 for those that began within their reach while they were quiet.
    """

    tracks: Tracks
    target: Tensor
    claims: Tensor

    @classmethod
    def start(cls, azimuth: Tensor, elevation: Tensor, grid: DirectionGrid) -> Follower:
        """At these angles (batch,)."""
        tracks = Tracks.at(grid.slowness(unit_vector(azimuth, elevation))[:, None].repeat(1, TRACKS, 1))
        first = (torch.arange(TRACKS, device=azimuth.device) == 0) + tracks.quiet
        return cls(tracks, first, 0 * first)

    @property
    def slowness(self) -> Tensor:
        """(batch, 3)."""
        return (self.target[..., None] * self.tracks.place).sum(1)

    def advanced(self, block: Detections, azimuth: Tensor, searching: bool, grid: DirectionGrid) -> Follower:
        """Take in one `block` (batch, 1, PEAKS, ...). `searching` says that the start's elevation is unknown."""
        tracks, (found, strength) = self.tracks, block
        is_start = torch.arange(TRACKS, device=found.device) == 0
        is_waiting = is_start & (tracks.evidence == 0)
        errors = found - (tracks.place + tracks.velocity)[:, :, None]
        distances = errors.norm(dim=-1)
        if searching:
            meridian = grid.slowness(unit_vector(azimuth[:, None], grid.elevations_like(azimuth)))
            sideways = (found - meridian[:, :, None]).norm(dim=-1).amin(1, keepdim=True)
            distances = sideways.where(is_waiting[..., None], distances)
        taken, strangers = tracks.associated(distances, strength, is_waiting)
        moved = tracks.moved((taken[..., None] * errors).sum(2), (taken * strength).sum(2))

        # The strongest stranger takes over the track that has been heard least.
        newcomer, evidence = (_largest(strangers)[..., None] * found).sum(2), strangers.amax(2)
        is_spare = _largest(-moved.evidence.masked_fill(is_start | (self.target > 0), torch.inf)) > 0
        is_born, born = is_spare & (evidence > 0), Tracks.at(newcomer)._replace(evidence=evidence)
        tracks = either(is_born, born, moved)
        claims = self._claims(moved, newcomer).where(is_born, self.claims)
        has_sat_down = is_start & (self.tracks.evidence < KNOWN) & (tracks.evidence >= KNOWN)
        return self._identified(tracks, claims, has_sat_down)

    def _claims(self, tracks: Tracks, newcomer: Tensor) -> Tensor:
        """(batch, 1): whether the talker could have got to `newcomer` (batch, 1, 3), and is nearer than any walker."""
        gaps = (newcomer - tracks.place).norm(dim=-1)
        pace = tracks.pace.where(tracks.evidence > 0, STRIDE)
        is_reached = gaps < (NEAR + pace * tracks.quiet).clamp_max(FURTHEST)
        is_walking = (tracks.pace > FIRST_PACE) & (tracks.quiet < FORGOTTEN)
        nearest = gaps.masked_fill(~(is_walking | (self.target > 0)), torch.inf).amin(1, keepdim=True)
        return (self.target * (is_reached & (gaps == nearest))).sum(1, keepdim=True)

    def _identified(self, tracks: Tracks, claims: Tensor, has_sat_down: Tensor) -> Follower:
        """A claim lapses when the talker is heard, and succeeds when its track has WALKED on, away from them.

        So somebody who set off in silence is found again, and a neighbour who stays seated is never taken for them.
        """
        claims = claims * (self.target * (tracks.quiet > 0)).sum(1, keepdim=True)
        way = tracks.place - tracks.origin
        is_leaving = (way * (tracks.origin - self.slowness[:, None])).sum(-1) > 0
        wins = claims * (is_leaving & (way.norm(dim=-1) > WALKED))
        target = _largest(self.target + 2 * wins + 4 * has_sat_down)
        return Follower(tracks, target, claims * (1 - target))


def _largest(values: Tensor) -> Tensor:
    """1 at the first maximum along the last axis, and 0 elsewhere."""
    places = torch.arange(values.shape[-1], device=values.device)
    return (places == values.argmax(-1, keepdim=True)).to(values.dtype)
