"""What the pilot network sees. No feature is tied to a geometry, a channel order, a level or a sample rate."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from torchiva.core.constants import constant
from torchiva.geometry.steering import diffuse_coherence, steering_vectors, unit_vector
from torchiva.networks.bands import BANDS, BINS, WIDTHS, band_mean, band_of_bin, fit_bins
from torchiva.networks.timeline import Timeline
from torchiva.primitives import covariance, identity, load_diagonal, norm, power, whitening

# (azimuth, elevation) offsets in degrees from the direction asked for, towards which coherence is measured.
PROBES = (
    *((azimuth, 0) for azimuth in (0, -12, 12, -28, 28, -55, 55, -100, 100, 180)),
    *((azimuth, 38) for azimuth in (0, -40, 40)),
)
CELL_FEATURES = 2 * len(PROBES) + 6
BAND_FEATURES = 2 * len(PROBES) + 1
FEEDBACK_FEATURES = 7
FLOOR = 1e-7  # of the recording's mean power


class View(NamedTuple):
    """The probes after whitening: `white` (batch, BINS, mic, mic), `filters` (batch, BINS, probe, mic) that give
    each probe's share of the whitened power, and its `likeness` (batch, probe, band, 1) to the first."""

    white: Tensor
    filters: Tensor
    likeness: Tensor

    @classmethod
    def of(cls, steering: Tensor, field: Tensor, loading: Tensor) -> View:
        white = whitening(load_diagonal(field, loading, FLOOR))
        probes = steering @ white.mT
        probes = probes * norm(probes, 1).reciprocal()
        likeness = torch.view_as_real(probes @ probes[..., :1, :].mH).square().sum(-1)
        return cls(white, probes.conj() @ white, band_mean(likeness).transpose(1, 2))


class Aim(NamedTuple):
    """The part of the features that no signal changes: `steering` (batch, BINS, probe, mic), and its `diffuse` view."""

    steering: Tensor
    diffuse: View

    @classmethod
    def of(cls, positions: Tensor, usable: Tensor, azimuth: Tensor, elevation: Tensor, bin_hertz: float) -> Aim:
        """For `positions` (batch, mic, 3), `usable` (batch, mic), and angles (batch,)."""
        offsets, kept = constant(azimuth, PROBES), usable.to(positions.dtype)
        frequencies = torch.arange(BINS, dtype=positions.dtype, device=positions.device) * bin_hertz
        directions = unit_vector(azimuth[:, None] + offsets[:, 0], elevation[:, None] + offsets[:, 1])
        steering = steering_vectors(positions, directions, frequencies) * kept[:, None, None]
        diffuse = diffuse_coherence(positions, frequencies) * kept[:, None, :, None] * kept[:, None, None, :]
        return cls(steering, View.of(steering, diffuse.to(steering.dtype), 5e-3 / kept.sum(-1)[:, None, None]))


class Features:
    """A clip, or a block of a stream, on the pilot's grid.

    Args:
        planes: (batch, freq, 2 * mic, frame), with unit mean power in each usable channel and zeros in the others.
        usable: (batch, mic).
    """

    def __init__(self, planes: Tensor, usable: Tensor, timeline: Timeline) -> None:
        self.planes, self.timeline, self.bands = fit_bins(planes), timeline, band_of_bin(planes)
        self.count = usable.sum(-1).to(planes.dtype)[:, None, None, None]
        self.chance = 0.6 * (self.count - 1).clamp_min(1).log()
        mean = band_mean(self.planes.square().sum(2))[:, None]
        self.level, self.total = mean / self.count + FLOOR, mean * constant(mean, WIDTHS)[:, None] + FLOOR
        self.mean_level = timeline.attend(self.level)

    def towards(self, aim: Aim) -> tuple[Tensor, Tensor]:
        """Features (batch, CELL_FEATURES, band, frame) and (batch, BAND_FEATURES, band, 1).

        Each probe's coherence is taken twice: after whitening by a diffuse field, which sharpens a small array's
        beam, and after whitening by the recording, which takes out other talkers. The band features say how well
        the array can tell each probe from the target at all.
        """
        (recorded,) = self._covariances(self.timeline.attention)
        cells = [0.25 * self.level.log() + 1, 0.5 * (self.level / self.mean_level).log() + 1]
        per_band = [self.count.log().expand(-1, -1, BANDS, -1) - 1.4]
        for view in (aim.diffuse, View.of(aim.steering, recorded, 1e-3 / self.count[..., 0])):
            total = self._total_power(view.white)
            logarithm = (total / self.level).log()
            cells += [self._logit(self._power(view.filters) / total), logarithm - self._mean(logarithm)]
            per_band.append(self._logit(view.likeness))
        beam = self._power(aim.steering[..., :1, :].conj()) / self.count / self.total
        cells += [self._logit(beam), 0.4 * (1.001 - beam).clamp_min(1e-4).log() + 1]
        return torch.cat(cells, 1), torch.cat(per_band, 1)

    def feedback(self, output: Tensor, pilot: Tensor, mixture: Tensor) -> Tensor:
        """Features (batch, FEEDBACK_FEATURES, band, frame) of the last pass, from spectrograms (batch, freq, frame).

        They hold the powers of its output and of the remainder, and how much better each cell fits the full-rank
        spatial covariance of the cells that its pilot kept than that of the others.
        """
        parts = torch.stack([part[:, :BINS] for part in (output, mixture - output, pilot, mixture - pilot, mixture)], 2)
        powers = band_mean(fit_bins(parts.real.square() + parts.imag.square())).transpose(1, 2) + FLOOR
        outputs, guess, rest, whole = powers.split([2, 1, 1, 1], 1)
        share = guess / (guess + rest)
        shares = torch.cat([share, 1 - share], 1).square()
        totals = (self._mean(shares) + 1e-3).index_select(2, self.bands).movedim(1, 0)[..., None]
        fields = self._covariances(shares * self.timeline.attention) * totals.reciprocal()
        loading = 1e-5 * fields.diagonal(dim1=-2, dim2=-1).real.sum((0, -1))[..., None, None] + FLOOR
        target, other = whitening(fields + loading * identity(fields))
        misfit = (self._total_power(other) / self._total_power(target)).log()
        volume = (target.diagonal(dim1=-2, dim2=-1).real / other.diagonal(dim1=-2, dim2=-1).real).log().sum(-1)
        odds = misfit + 2 * band_mean(volume)[:, None, :, None] / self.count
        relative = 0.4 * (outputs / whole).log() + 0.5, 0.3 * (outputs / self.mean_level).log() + 1
        return torch.cat([*relative, 2 * share - 1, misfit, odds], 1)

    def _covariances(self, weights: Tensor) -> Tensor:
        """(source, batch, BINS, mic, mic). Each cell is at unit power, so loud frames lead without owning them."""
        return torch.stack([*map(self.timeline.carried, covariance(self.planes, weights / self.level, self.bands))])

    def _mean(self, cells: Tensor) -> Tensor:
        return self.timeline.mean(cells.movedim(1, -1)).movedim(-1, 1)

    def _power(self, filters: Tensor) -> Tensor:
        return power(filters, self.planes, self.bands, BANDS)

    def _total_power(self, filters: Tensor) -> Tensor:
        return self._power(filters).sum(1, keepdim=True) + FLOOR

    def _logit(self, coherence: Tensor) -> Tensor:
        """Stretch both ends of [0, 1], with chance near 0 for any number of microphones."""
        return self.chance.add((coherence * 0.985 + 0.005).logit(), alpha=0.6)
