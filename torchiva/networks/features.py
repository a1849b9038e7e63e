"""What the mask network sees. No feature is tied to a geometry, a channel order, a level or a sample rate.

`x` is a cell's vector of microphones, `a` a steering vector, and `W` a whitening. Powers are summed over each band
before any ratio is taken. Each feature is then shifted and scaled to lie about -2 to 2. The weights depend on that.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from torchiva.core.constants import constant
from torchiva.geometry.steering import diffuse_coherence, steering_vectors, unit_vector
from torchiva.networks.bands import BANDS, BINS, WIDTHS, band_mean, band_of_bin, fit_bins, scaled_log, squared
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
DIFFUSE_LOADING, RECORDED_LOADING, CLASS_LOADING = 5e-3, 1e-3, 1e-5  # of the covariances that whiten
LEAST_SHARE = 1e-3  # of a band's cells that either class is taken to hold
COHERENCES = (0.005, 0.99)  # the range into which 0 to 1 is squeezed, to keep the logit finite
BEAM_MARGIN, BEAM_FLOOR = 1e-3, 1e-4  # do the same for the log of what a beam leaves
# (slope, shift) of each logarithm
LEVEL, RELATIVE_LEVEL, COUNT, BEAM_RESIDUE = (0.25, 1), (0.5, 1), (1, -1.4), (0.4, 1)
OUTPUT_SHARE, OUTPUT_LEVEL, LOGIT_SLOPE = (0.4, 0.5), (0.3, 1), 0.6


class Probes(NamedTuple):
    """The probes after whitening.

    Attributes:
        whitening: W (batch, BINS, mic, mic).
        filters: (batch, BINS, probe, mic), which give `(W a)^H W x / |W a|`.
        likeness: (batch, probe, band, 1), the squared cosine between each probe's `W a` and the first one's.
    """

    whitening: Tensor
    filters: Tensor
    likeness: Tensor

    @classmethod
    def of(cls, steering: Tensor, noise: Tensor, loading: Tensor) -> Probes:
        """For a `noise` covariance (batch, BINS, mic, mic)."""
        white = whitening(load_diagonal(noise, loading, FLOOR))
        probes = steering @ white.mT
        rows = (probes * norm(probes, 1).reciprocal()).conj().resolve_conj()
        cosines = (rows @ rows[..., :1, :].mH)[..., 0]
        likeness = band_mean(squared(cosines)).mT[..., None]
        return cls(white, rows @ white.mT.contiguous().mT, likeness)  # a product is quicker by columns


class Aim(NamedTuple):
    """What no signal changes: `steering` (batch, BINS, probe, mic), and those probes whitened by a `diffuse` field."""

    steering: Tensor
    diffuse: Probes

    @classmethod
    def of(cls, positions: Tensor, usable: Tensor, azimuth: Tensor, elevation: Tensor, bin_hertz: float) -> Aim:
        """For `positions` (batch, mic, 3), `usable` (batch, mic), and angles (batch,)."""
        offsets, kept = constant(azimuth, PROBES), usable.to(positions.dtype)
        frequencies = torch.arange(BINS, dtype=positions.dtype, device=positions.device) * bin_hertz
        directions = unit_vector(azimuth[:, None] + offsets[:, 0], elevation[:, None] + offsets[:, 1])
        steering = steering_vectors(positions, directions, frequencies) * kept[:, None, None]
        diffuse = diffuse_coherence(positions, frequencies) * kept[:, None, :, None] * kept[:, None, None, :]
        loading = DIFFUSE_LOADING / kept.sum(-1)[:, None, None]
        return cls(steering, Probes.of(steering, diffuse.to(steering.dtype), loading))


class Features:
    """A clip, or a block of a stream, on the mask network's grid.

    Args:
        planes: (batch, freq, 2 * mic, frame), with unit mean power in each usable channel and zeros in the others.
        usable: (batch, mic).
    """

    def __init__(self, planes: Tensor, usable: Tensor, timeline: Timeline) -> None:
        self.planes, self.timeline, self.bands = fit_bins(planes), timeline, band_of_bin(planes)
        self.count = usable.sum(-1).to(planes.dtype)[:, None, None, None]
        self.chance = chance_shift(self.count)
        mean = band_mean(self.planes.square().sum(2))[:, None]
        self.level, self.total = mean / self.count + FLOOR, mean * constant(mean, WIDTHS)[:, None] + FLOOR
        self.mean_level = timeline.attend(self.level)

    def towards(self, aim: Aim) -> tuple[Tensor, Tensor]:
        """Features (batch, CELL_FEATURES, band, frame) and (batch, BAND_FEATURES, band, 1).

        | Of each cell | Formula |
        |---|---|
        | Level, and level over the band's mean | `|x|^2 / mics` |
        | Each probe's coherence | `|(W a)^H W x|^2 / (|W a|^2 |W x|^2)` |
        | Whitened power, less its mean over time | `log |W x|^2 / |x|^2` |
        | The share in a delay-and-sum beam, and the rest | `|a^H x|^2 / (mics |x|^2)` |

        The middle two are taken twice: with the W of a diffuse field, which sharpens a small array's beam, and with
        that of the recording, which takes out other talkers. The band features are the number of microphones and each
        probe's likeness to the first, which say how well the array can tell directions apart at all.
        """
        (recorded,) = self._covariances(self.timeline.attention)
        both = aim.diffuse, Probes.of(aim.steering, recorded, RECORDED_LOADING / self.count[..., 0])
        totals = self._total_powers(*(probes.whitening for probes in both))
        whitened = (totals / self.level).log()
        changes = whitened - self._mean(whitened)
        cells = [scaled_log(self.level, *LEVEL), scaled_log(self.level / self.mean_level, *RELATIVE_LEVEL)]
        for probes, total, change in zip(both, totals.split(1, 1), changes.split(1, 1), strict=True):
            cells += [stretched(self._power(probes.filters) / total, self.chance), change]
        beam = self._power(aim.steering[..., :1, :].conj()) / (self.count * self.total)
        cells += [
            stretched(beam, self.chance),
            scaled_log((1 + BEAM_MARGIN - beam).clamp_min(BEAM_FLOOR), *BEAM_RESIDUE),
        ]
        count = scaled_log(self.count, *COUNT).expand(-1, -1, BANDS, -1)
        likeness = stretched(torch.cat([probes.likeness for probes in both], 1), self.chance)
        return torch.cat(cells, 1), torch.cat([count, likeness], 1)

    def feedback(self, output: Tensor, estimate: Tensor, mixture: Tensor) -> Tensor:
        """Features (batch, FEEDBACK_FEATURES, band, frame) of the last pass, from spectrograms (batch, freq, frame).

        | Of each cell | Formula |
        |---|---|
        | The powers of the output and of the remainder | each over the mixture's, and over the band's mean |
        | The mask m that the estimate amounts to | `|s|^2 / (|s|^2 + |mixture - s|^2)` |
        | The misfit to the other sounds, over that to the target | `log x^H B^-1 x / x^H A^-1 x` |
        | The log odds of the target, for each microphone | that, plus `log(det B / det A) / mics` |

        A and B are the spatial covariances under the weights `m^2` and `(1 - m)^2`, as in a complex angular central
        Gaussian mixture (Ito, Araki and Nakatani, 2016).
        """
        signals = output, mixture - output, estimate, mixture - estimate, mixture
        parts = torch.stack([signal[:, :BINS] for signal in signals], 2)
        powers = band_mean(fit_bins(squared(parts))).transpose(1, 2) + FLOOR
        outputs, kept, dropped, whole = powers.split([2, 1, 1, 1], 1)
        mask = kept / (kept + dropped)
        whitenings = self._class_whitenings(torch.cat([mask, 1 - mask], 1).square())
        to_target, to_other = self._total_powers(*whitenings).split(1, 1)
        misfit = (to_other / to_target).log()
        half_log_volumes = torch.div(*whitenings.diagonal(dim1=-2, dim2=-1).real).log()
        odds = misfit.add(band_mean(half_log_volumes.sum(-1))[:, None, :, None] / self.count, alpha=2)
        levels = scaled_log(outputs / whole, *OUTPUT_SHARE), scaled_log(outputs / self.mean_level, *OUTPUT_LEVEL)
        return torch.cat([*levels, 2 * mask - 1, misfit, odds], 1)

    def _class_whitenings(self, weights: Tensor) -> Tensor:
        """(class, batch, BINS, mic, mic), for the cells that `weights` (batch, class, band, frame) pick."""
        shares = (self._mean(weights) + LEAST_SHARE).index_select(2, self.bands)
        classes = self._covariances(weights * self.timeline.attention) * shares.movedim(1, 0)[..., None].reciprocal()
        traces = classes.diagonal(dim1=-2, dim2=-1).real.sum((0, -1))[..., None, None]
        return whitening(classes.addcmul(CLASS_LOADING * traces + FLOOR, identity(classes)))

    def _covariances(self, weights: Tensor) -> Tensor:
        """(source, batch, BINS, mic, mic). Each cell is at unit power, so loud frames lead without owning them."""
        return torch.stack([*map(self.timeline.carried, covariance(self.planes, weights / self.level, self.bands))])

    def _mean(self, cells: Tensor) -> Tensor:
        return self.timeline.mean(cells.movedim(1, -1)).movedim(-1, 1)

    def _power(self, filters: Tensor) -> Tensor:
        return power(filters, self.planes, self.bands, BANDS)

    def _total_powers(self, *whitenings: Tensor) -> Tensor:
        """`|W x|^2` (batch, whitening, band, frame)."""
        return self._power(torch.cat(whitenings, 2)).unflatten(1, (len(whitenings), -1)).sum(2) + FLOOR


def chance_shift(count: Tensor) -> Tensor:
    """What brings a chance coherence near 0 in `stretched`, for this `count` of microphones."""
    return LOGIT_SLOPE * (count - 1).clamp_min(1).log()


def stretched(coherence: Tensor, shift: Tensor) -> Tensor:
    """A logit, which stretches both ends of [0, 1]."""
    low, high = COHERENCES
    squeezed = constant(coherence, low).add(coherence, alpha=high - low)
    return shift.add(squeezed.logit(), alpha=LOGIT_SLOPE)
