"""The localizer in a stream: it finds the talker's elevation, or follows them."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from torchiva.core.checks import may_hold_any
from torchiva.core.stft import mask_stft
from torchiva.geometry.grid import DirectionGrid
from torchiva.geometry.steering import angles_of, unit_vector
from torchiva.localization.aiming import Follower, best_elevation, elevation_votes
from torchiva.localization.detections import Detections, detect
from torchiva.networks.history import History
from torchiva.networks.steered import BLOCK, Cells, Steering
from torchiva.primitives import to_planes
from torchiva.weights import frozen_network

VOTE_MEMORY = 0.98  # what a block of the talker's speech leaves of the earlier votes for their elevation
DEAD_BAND = 0.035  # of slowness, by which the talker must have moved before the aim does


class SteererState(NamedTuple):
    """`stated` and `angles` (batch, 2) are the caller's azimuth and elevation, and those in use."""

    stated: Tensor
    angles: Tensor
    follower: Follower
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
        state = SteererState(stated, stated, follower, usable, self._steering(usable))
        silence = stated.new_zeros(*usable.shape, self.stft.hop + 1, BLOCK, dtype=stated.dtype.to_complex())
        return state._replace(history=tuple(map(torch.zeros_like, self._listen(silence, state)[1])))

    @torch.no_grad()
    def step(self, x: Tensor, usable: Tensor, stated: Tensor, state: SteererState) -> tuple[Tensor, SteererState]:
        """From a block's frames `x` (batch, mic, freq, BLOCK), the angles (batch, 2) to aim at, and the new state."""
        if may_hold_any(usable != state.usable):
            state = state._replace(usable=usable, steering=self._steering(usable))
        if may_hold_any(stated != state.stated):
            state = self._turned(stated, state)
        detections, history = self._listen(x, state)
        if self.following:
            follower = state.follower.advanced(detections, stated[:, 0], self.searching, self.grid)
            angles = torch.stack(angles_of(self.grid.unit_vector(follower.slowness)), 1)
        else:
            latest = elevation_votes(detections, stated[:, 0], self.grid)
            follower = state.follower._replace(
                votes=state.follower.votes * VOTE_MEMORY ** latest.amax(1, True) + latest
            )
            elevation = best_elevation(follower.votes, self.grid) if self.searching else stated[:, 1]
            angles = torch.stack([stated[:, 0], elevation], 1)
        angles = angles.where(self._gap(angles, state.angles) > DEAD_BAND, state.angles)
        return angles, state._replace(angles=angles, follower=follower, history=history)

    def _turned(self, stated: Tensor, state: SteererState) -> SteererState:
        """The caller has aimed anew. A small turn keeps the elevation that was found."""
        changed, fresh = (
            (stated != state.stated).any(1, keepdim=True),
            Follower.start(stated[:, 0], stated[:, 1], self.grid),
        )
        votes = state.follower.votes * (-((self._gap(stated, state.stated) / (6 * DEAD_BAND)) ** 4)).exp()
        pairs = zip(fresh._replace(votes=votes), state.follower, strict=True)
        follower = Follower(*(new.where(changed.view(-1, *[1] * (new.ndim - 1)), old) for new, old in pairs))
        elevation = best_elevation(votes, self.grid) if self.searching else stated[:, 1]
        angles = torch.stack([stated[:, 0], elevation], 1).where(changed, state.angles)
        return state._replace(stated=stated, angles=angles, follower=follower)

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
