"""What a stream works out anew, and what it forgets, when its aim or its channels change."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.utils._pytree import tree_map

from torchiva.beamforming.running import Priors
from torchiva.channels.monitor import ChannelMonitor
from torchiva.core.branches import when
from torchiva.core.stft import mask_stft
from torchiva.geometry.steering import diffuse_coherence, steering_vectors, unit_vector
from torchiva.networks.features import Aim
from torchiva.streaming.steering import Steerer

SLACK, TURN = 5.0, 8.0  # degrees: the aim may wobble by the first, and each of the second costs 63 % of the past


class Target(NamedTuple):
    """What holds for as long as `key` does.

    Attributes:
        key: (batch, 3 + 2 * mic): the two angles, the reference, the signs, and the usable channels.
        anchor: (batch, 3), the direction in which all so far was learned.
    """

    key: Tensor
    anchor: Tensor
    aim: Aim
    priors: Priors

    @property
    def angles(self) -> Tensor:
        """(batch, 2), the azimuth and the elevation."""
        return self.key[:, :2]


class Aiming:
    """Keeps the `Target` of arrays at `positions` (batch or 1, mic, 3), for filters of so many `taps`."""

    def __init__(self, positions: Tensor, sample_rate: int, taps: int, steerer: Steerer | None) -> None:
        stft = mask_stft(sample_rate)
        self.positions, self.taps, self.steerer = positions, taps, steerer
        self.frequencies, self.bin_hertz = stft.frequencies(sample_rate, positions), sample_rate / stft.n_fft

    def start(self, monitor: ChannelMonitor) -> tuple[Target, Tensor]:
        """A target of zeros, which the first block replaces, and filters that pass half the first microphone."""
        usable, reference = monitor.choice.usable, monitor.choice.reference
        positions, zeros = self.positions.expand(len(usable), -1, -1), self.positions.new_zeros(len(usable), 3)
        target = Target(_key(zeros[:, :2], monitor), zeros, *self._towards(zeros[:, :2], positions, usable, reference))
        filters = self._starting_filters(target.priors).repeat(1, 1, len(self.frequencies))
        return tree_map(torch.zeros_like, target), filters.to(zeros.dtype.to_complex())

    def updated(
        self, target: Target, filters: Tensor, angles: Tensor, direction: Tensor, monitor: ChannelMonitor
    ) -> tuple[Target, Tensor, Tensor]:
        """Aim at `angles` (batch, 2), which come from the caller's `direction` (batch, 3).

        Returns:
            The target, what remains of the `filters`, and the share (batch,) of the past that still holds.
        """
        key, filters = _key(angles, monitor), filters.detach()
        inputs = key, target.key, target.anchor, filters, direction, self.positions.expand(len(key), -1, -1)
        unchanged = target, filters, key.new_ones(len(key))
        return when((key != target.key).any(1), self._changed, inputs, unchanged)

    def _changed(
        self, key: Tensor, last_key: Tensor, anchor: Tensor, filters: Tensor, direction: Tensor, positions: Tensor
    ) -> tuple[Target, Tensor, Tensor]:
        mics = positions.shape[1]
        (angles, reference, sign, usable), last = (each.split([2, 1, mics, mics], 1) for each in (key, last_key))
        heard = unit_vector(*angles.detach().T)
        if self.steerer:  # of a direction that was found, only the part that the array hears can be trusted
            heard = self.steerer.grid.slowness(heard).where(self.steerer.is_finding(direction)[:, None], heard)
        anchor, staying = _drag(anchor, heard)
        # What was learned for another reference or another polarity no longer holds.
        staying = staying * (((sign * last[2]).sum(1).abs() == mics) & (reference == last[1])[:, 0])
        target = Target(key, anchor, *self._towards(angles, positions, usable > 0, reference[:, 0].long()))
        start = self._starting_filters(target.priors)
        return target, start + (filters - start) * staying[:, None, None], staying

    def _towards(self, angles: Tensor, positions: Tensor, usable: Tensor, reference: Tensor) -> tuple[Aim, Priors]:
        wave = steering_vectors(positions, unit_vector(*angles.T)[:, None], self.frequencies)
        coherences = torch.stack([wave.mT * wave.conj(), diffuse_coherence(positions, self.frequencies).to(wave)], 1)
        coherences = coherences.movedim(2, -1).contiguous() * (usable[:, None] & usable[..., None])[:, None, ..., None]
        return Aim.of(positions, usable, angles[:, 0], angles[:, 1], self.bin_hertz), Priors.of(coherences, reference)

    def _starting_filters(self, priors: Priors) -> Tensor:
        """Real (batch, tap * mic, 1)."""
        return pad(priors.start, (0, 0, 0, (self.taps - 1) * priors.start.shape[1]))


def _key(angles: Tensor, monitor: ChannelMonitor) -> Tensor:
    return torch.cat([angles, monitor.choice.reference[:, None], monitor.record.sign, monitor.choice.usable], 1)


def _drag(anchor: Tensor, direction: Tensor) -> tuple[Tensor, Tensor]:
    """Drag `anchor` to within SLACK of `direction`. Returns it, and the share (batch,) of the past that still holds."""
    offset = direction - anchor
    gap = offset.norm(dim=1)
    moved = (gap - math.radians(SLACK)).clamp_min(0).where(anchor.any(1), gap)
    return anchor + offset * (moved / gap.clamp_min(1e-9))[:, None], (-moved / math.radians(TURN)).exp()
