"""The localizer in a stream: it finds the talker's elevation, or follows them."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from torchiva.core.checks import either, may_hold_any
from torchiva.core.stft import mask_stft
from torchiva.geometry.grid import DirectionGrid
from torchiva.geometry.steering import angles_of, unit_vector
from torchiva.localization.aiming import Follower, best_elevation, elevation_votes
from torchiva.localization.detections import Detections, detect
from torchiva.networks.history import History
from torchiva.networks.steered import BLOCK, Cells, Steering
from torchiva.primitives import to_planes
from torchiva.weights import frozen_network

SETTLED, REST = 12.0, 150  # votes for an elevation, after which the search pauses for so many blocks and halves them
DEAD_BAND = 0.035  # of slowness, by which the talker must have moved before the aim does


class SteererState(NamedTuple):
    """`stated` and `angles` (batch, 2) are the caller's azimuth and elevation, and those in use.

    `resting` (batch,) counts the blocks until the search for an elevation goes on.
    """

    stated: Tensor
    angles: Tensor
    follower: Follower
    resting: Tensor
    usable: Tensor
    steering: Steering
    history: tuple[Tensor, ...] = ()


class Steerer:
    """The step for arrays at `positions` (batch, mic, 3). It holds no state.

    Args:
        searching: Whether the elevation is unknown.
        following: Whether the stated direction is only where the talker starts.
    """

    def __init__(
        self, positions: Tensor, grid: DirectionGrid, sample_rate: int, searching: bool, following: bool
    ) -> None:
        self.positions, self.grid, self.searching, self.following = positions, grid, searching, following
        self.network, self.stft = frozen_network(positions.device), mask_stft(sample_rate)
        self.bin_hertz = sample_rate / self.stft.n_fft

    def start(self, stated: Tensor, usable: Tensor) -> SteererState:
        follower = Follower.start(stated[:, 0], stated[:, 1], self.grid)
        state = SteererState(stated, stated, follower, 0 * stated[:, 0], usable, self._steering(usable))
        silence = stated.new_zeros(*usable.shape, self.stft.hop + 1, BLOCK, dtype=stated.dtype.to_complex())
        return state._replace(history=tuple(map(torch.zeros_like, self._listen(silence, state)[1])))

    @torch.no_grad()
    def step(self, x: Tensor, usable: Tensor, stated: Tensor, state: SteererState) -> tuple[Tensor, SteererState]:
        """From a block's frames `x` (batch, mic, freq, BLOCK), the angles (batch, 2) to aim at, and the new state."""
        if may_hold_any(usable != state.usable):
            state = state._replace(usable=usable, steering=self._steering(usable))
        if may_hold_any(stated != state.stated):
            state = self._turned(stated, state)
        rested = state._replace(resting=(state.resting - 1).relu())
        if not may_hold_any(state.resting == 0):
            return state.angles, rested
        (detections, history), resting = self._listen(x, state), state.resting
        if self.following:
            follower = state.follower.advanced(detections, stated[:, 0], self.searching, self.grid)
            angles = torch.stack(angles_of(self.grid.unit_vector(follower.slowness)), 1)
        else:
            votes = state.follower.votes + elevation_votes(detections, stated[:, 0], self.grid)
            is_settled = votes.amax(1) > SETTLED
            follower, resting = (
                state.follower._replace(votes=votes / (1 + is_settled[:, None])),
                resting + REST * is_settled,
            )
            angles = torch.stack(
                [stated[:, 0], best_elevation(votes, self.grid) if self.searching else stated[:, 1]], 1
            )
        angles = angles.where(self._gap(angles, state.angles) > DEAD_BAND, state.angles)
        listened = state._replace(angles=angles, follower=follower, resting=resting, history=history)
        state = either(state.resting > 0, rested, listened) if may_hold_any(state.resting > 0) else listened
        return state.angles, state

    def _turned(self, stated: Tensor, state: SteererState) -> SteererState:
        """The caller has aimed anew. A small turn keeps the elevation that was found."""
        kept = (-((self._gap(stated, state.stated) / (6 * DEAD_BAND)) ** 4)).exp()
        follower = Follower.start(stated[:, 0], stated[:, 1], self.grid)._replace(votes=state.follower.votes * kept)
        elevation = best_elevation(follower.votes, self.grid) if self.searching else stated[:, 1]
        angles, resting = torch.stack([stated[:, 0], elevation], 1), state.resting * (kept[:, 0] > 0.5)
        turned = state._replace(stated=stated, angles=angles, follower=follower, resting=resting)
        return either((stated != state.stated).any(1), turned, state)

    def _listen(self, x: Tensor, state: SteererState) -> tuple[Detections, tuple[Tensor, ...]]:
        history = History(state.history)
        cells = Cells(to_planes(x), state.steering, history)
        probability = self.network(cells, self.grid.rank, history).live.sigmoid() * cells.audible[..., None]
        return detect(probability, self.grid), tuple(history.kept)

    def _steering(self, usable: Tensor) -> Steering:
        return Steering.of(self.positions, usable, self.grid.points_like(self.positions), self.bin_hertz)

    def _gap(self, first: Tensor, second: Tensor) -> Tensor:
        """(batch, 1), between two pairs of angles."""
        return self.grid.slowness(unit_vector(*first.T) - unit_vector(*second.T)).norm(dim=1, keepdim=True)
