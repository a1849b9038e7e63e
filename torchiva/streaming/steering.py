"""The localizer in a stream: it finds the talker's elevation, or follows them."""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from torchiva.core.branches import when
from torchiva.core.stft import mask_stft
from torchiva.geometry.grid import DirectionGrid
from torchiva.geometry.steering import angles_of, unit_vector
from torchiva.localization.aiming import best_elevation, elevation_votes
from torchiva.localization.detections import Detections, detect
from torchiva.localization.following import Follower
from torchiva.networks.history import History
from torchiva.networks.steered import BLOCK, Cells, Steering
from torchiva.primitives import to_planes
from torchiva.weights import frozen_network

SETTLED, REST = 12.0, 150  # votes for an elevation, after which the search pauses for so many blocks and halves them
DEAD_BAND = 0.035  # of slowness, by which the talker must have moved before the aim does
MOST_TABULATED = 4  # microphones; with more, reading the steering's table takes longer than it saves


class Course(NamedTuple):
    """Where a stream aims.

    Attributes:
        stated: (batch, 3), the caller's direction.
        angles: (batch, 2), the azimuth and elevation in use.
        votes: (batch, elevation), for the elevation of a talker who is not followed.
        resting: (batch,), the blocks until the search for an elevation goes on.
    """

    stated: Tensor
    angles: Tensor
    follower: Follower
    votes: Tensor
    resting: Tensor


class SteererState(NamedTuple):
    """The course, and the localizer's past frames."""

    course: Course
    history: tuple[Tensor, ...]


class Steerer:
    """The step for an array at `positions` (1, mic, 3). It holds no state, and passes no gradient.

    Args:
        following: Whether the stated direction is only where the talker starts.
    """

    def __init__(self, positions: Tensor, grid: DirectionGrid, sample_rate: int, following: bool) -> None:
        self.positions, self.grid, self.following = positions.detach(), grid, following
        self.network, self.stft = frozen_network(positions.device), mask_stft(sample_rate)
        self.bin_hertz = sample_rate / self.stft.n_fft
        self.whole = self._steering(torch.ones_like(positions[..., 0], dtype=torch.bool))

    def start(self, usable: Tensor) -> SteererState:
        """Aimed along +x, until the first step turns it. Listening to silence shows the shapes of the history."""
        stated = self.positions.new_zeros(len(usable), 3)
        follower = Follower.start(stated[:, 0], stated[:, 1], self.grid)
        votes = stated[:, :1] * self.grid.elevations_like(stated)
        course = Course(stated, stated[:, :2], follower, votes, stated[:, 0])
        silence = stated.new_zeros(*usable.shape, self.stft.hop + 1, BLOCK, dtype=stated.dtype.to_complex())
        return SteererState(course, tuple(map(torch.zeros_like, self._detect(silence, usable, ())[1])))

    @torch.no_grad()
    def step(self, x: Tensor, usable: Tensor, stated: Tensor, state: SteererState) -> SteererState:
        """Take in a block's frames `x` (batch, mic, freq, BLOCK), and the caller's direction `stated` (batch, 3)."""
        course, history = state
        course = when((stated != course.stated).any(1), self._turned, (stated.detach(), course), course)
        rested = SteererState(course._replace(resting=(course.resting - 1).relu()), history)
        is_listening = (course.resting == 0) & self.is_finding(stated)
        return when(is_listening, self._listened, (x, usable, course, history), rested)

    def is_finding(self, stated: Tensor) -> Tensor:
        """(batch,): whether the angles in use are found here, and not simply those `stated`."""
        return stated[:, 2] + self.following > 0

    def _turned(self, stated: Tensor, course: Course) -> Course:
        """The caller has aimed anew. A small turn keeps the elevation that was found."""
        azimuth, elevation, searching = stated.unbind(1)
        kept = (-((self._gap(stated[:, :2], course.stated[:, :2]) / (6 * DEAD_BAND)) ** 4)).exp()
        follower, votes = Follower.start(azimuth, elevation, self.grid), course.votes * kept
        elevation = best_elevation(votes, self.grid).where(searching > 0, elevation)
        return Course(
            stated, torch.stack([azimuth, elevation], 1), follower, votes, course.resting * (kept[:, 0] > 0.5)
        )

    def _listened(self, x: Tensor, usable: Tensor, course: Course, history: tuple[Tensor, ...]) -> SteererState:
        detections, history = self._detect(x, usable, history)
        found = self._followed(detections, course) if self.following else self._searched(detections, course)
        angles = found.angles.where(self._gap(found.angles, course.angles) > DEAD_BAND, course.angles)
        return SteererState(found._replace(angles=angles), history)

    def _followed(self, detections: Detections, course: Course) -> Course:
        follower, inputs = course.follower, (course.follower, detections, course.stated[:, 0])
        for searching in (False, True):
            advance = partial(Follower.advanced, searching=searching, grid=self.grid)
            follower = when(course.stated[:, 2] == float(searching), advance, inputs, follower)
        angles = torch.stack(angles_of(self.grid.unit_vector(follower.slowness)), 1)
        return course._replace(angles=angles, follower=follower)

    def _searched(self, detections: Detections, course: Course) -> Course:
        azimuth = course.stated[:, 0]
        votes = course.votes + elevation_votes(detections, azimuth, self.grid)
        is_settled = (votes.amax(1) > SETTLED).to(votes.dtype)
        angles = torch.stack([azimuth, best_elevation(votes, self.grid)], 1)
        return course._replace(angles=angles, votes=votes / (1 + is_settled[:, None]), resting=REST * is_settled)

    def _detect(self, x: Tensor, usable: Tensor, earlier: tuple[Tensor, ...]) -> tuple[Detections, tuple[Tensor, ...]]:
        steering, history = when(~usable.all(1), self._steering, (usable,), self.whole), History(earlier)
        cells = Cells(to_planes(x), steering._replace(mics=steering.mics.expand(len(x))), history)
        probability = self.network(cells, self.grid.rank, history).live.sigmoid() * cells.audible[..., None]
        return detect(probability, self.grid), tuple(history.kept)

    def _steering(self, usable: Tensor) -> Steering:
        points, table = self.grid.points_like(self.positions), usable.shape[1] <= MOST_TABULATED
        return Steering.of(self.positions, usable, points, self.bin_hertz, table)

    def _gap(self, first: Tensor, second: Tensor) -> Tensor:
        """(batch, 1), between two pairs of angles."""
        first, second = unit_vector(*torch.stack([first, second]).unbind(2))
        return self.grid.slowness(first - second).norm(dim=1, keepdim=True)
