"""What the pilot network sees. No feature is tied to a geometry, a channel order, a level or a sample rate."""

from __future__ import annotations

import torch
from torch import Tensor

from torchiva.geometry import diffuse_coherence, steering_vectors, unit_vector
from torchiva.pilots.bands import BANDS, BINS, band_mean, band_of_bin, fit_bins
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


class Features:
    """One recording on the pilot's grid.

    Args:
        planes: (batch, freq, 2 * mic, frame), with unit mean power in each usable channel and zeros in the others.
        usable: (batch, mic).
        valid: (batch, 1, 1, frame), 1 inside each item's length.
        positions: (batch, mic, 3) in metres.
        frequencies: (BINS,) in hertz.

    Attributes:
        attention: (batch, 1, band, frame) weights for averages over time. They favour loud frames, and sum to 1.
    """

    def __init__(self, planes: Tensor, usable: Tensor, valid: Tensor, positions: Tensor, frequencies: Tensor) -> None:
        self.planes, self.usable, self.valid = fit_bins(planes), usable.to(planes.dtype), valid
        self.positions, self.frequencies = positions, frequencies
        self.bands = band_of_bin(planes.device)
        self.count = self.usable.sum(-1)[:, None, None, None]
        self.level = band_mean(self.planes.square().sum(2))[:, None] / self.count + FLOOR
        self.mean_level = (self.level * valid).sum(-1, keepdim=True) / valid.sum(-1, keepdim=True)
        loudness = (self.level / self.mean_level).sqrt() * valid
        self.attention = loudness / loudness.sum(-1, keepdim=True)
        self.weights = self.attention / self.level  # so that loud frames lead the covariances without owning them

    def towards(self, azimuth: Tensor, elevation: Tensor) -> tuple[Tensor, Tensor]:
        """Features (batch, CELL_FEATURES, band, frame) and (batch, BAND_FEATURES, band, 1), for angles (batch,).

        Each probe's coherence is taken twice: after whitening by a diffuse field, which sharpens a small array's
        beam, and after whitening by the recording, which takes out other talkers. The band features say how well
        the array can tell each probe from the target at all.
        """
        offsets = azimuth.new_tensor(PROBES)
        directions = unit_vector(azimuth[:, None] + offsets[:, 0], elevation[:, None] + offsets[:, 1])
        steering = steering_vectors(self.positions, directions, self.frequencies) * self.usable[:, None, None]
        pairs = self.usable[:, None, :, None] * self.usable[:, None, None, :]
        diffuse = (diffuse_coherence(self.positions, self.frequencies) * pairs).to(steering.dtype)
        recorded = covariance(self.planes, self.weights, self.bands)[0]

        cells = [0.25 * self.level.log() + 1, 0.5 * (self.level / self.mean_level).log() + 1]
        per_band = [self.count.log().expand(-1, -1, BANDS, -1) - 1.4]
        for field, loading in ((diffuse, 5e-3), (recorded, 1e-3)):
            white = whitening(load_diagonal(field, loading / self.count[..., 0], FLOOR))
            probes = steering @ white.mT
            probes = probes * norm(probes, 1).reciprocal()
            total = self._total_power(white)
            cells += [self._logit(self._power(probes.conj() @ white) / total), self._centred(total / self.level)]
            likeness = torch.view_as_real(probes @ probes[..., :1, :].mH).square().sum(-1)
            per_band.append(self._logit(band_mean(likeness).transpose(1, 2)))
        beam = self._power(steering[..., :1, :].conj()) / self.count
        plain = self._total_power(identity(recorded).expand_as(recorded))
        cells += [self._logit(beam / plain), 0.4 * (1.001 - beam / plain).clamp_min(1e-4).log() + 1]
        return torch.cat(cells, 1), torch.cat(per_band, 1)

    def feedback(self, output: Tensor, pilot: Tensor, mixture: Tensor) -> Tensor:
        """Features (batch, FEEDBACK_FEATURES, band, frame) of the last pass, from spectrograms (batch, freq, frame).

        They hold the powers of its output and of the remainder, and how much better each cell fits the full-rank
        spatial covariance of the cells that its pilot kept than that of the others.
        """
        kept, left, guess, rest, whole = map(_band_power, (output, mixture - output, pilot, mixture - pilot, mixture))
        share = guess / (guess + rest)
        shares = torch.cat([share, 1 - share], 1).square() * self.attention
        fields = covariance(self.planes, shares / (shares.sum(-1, keepdim=True) + 1e-3) / self.level, self.bands)
        loading = 1e-5 * fields.sum(0).diagonal(dim1=-2, dim2=-1).real.sum(-1)[..., None, None] + FLOOR
        target, other = whitening(fields + loading * identity(fields))
        misfit = (self._total_power(other) / self._total_power(target)).log()
        volume = (target.diagonal(dim1=-2, dim2=-1).real / other.diagonal(dim1=-2, dim2=-1).real).log().sum(-1)
        odds = misfit + 2 * band_mean(volume)[:, None, :, None] / self.count
        powers = [0.4 * (part / whole).log() + 0.5 for part in (kept, left)]
        levels = [0.3 * (part / self.mean_level).log() + 1 for part in (kept, left)]
        return torch.cat([*powers, *levels, 2 * share - 1, misfit, odds], 1)

    def _power(self, filters: Tensor) -> Tensor:
        return power(filters, self.planes, self.bands, BANDS)

    def _total_power(self, filters: Tensor) -> Tensor:
        return self._power(filters).sum(1, keepdim=True) + FLOOR

    def _logit(self, coherence: Tensor) -> Tensor:
        """Stretch both ends of [0, 1], with chance near 0 for any number of microphones."""
        return 0.6 * (coherence * 0.985 + 0.005).logit() + 0.6 * (self.count - 1).clamp_min(1).log()

    def _centred(self, ratio: Tensor) -> Tensor:
        logarithm = ratio.log()
        return logarithm - (logarithm * self.attention).sum(-1, keepdim=True)


def _band_power(spectrogram: Tensor) -> Tensor:
    low = spectrogram[:, :BINS]
    return band_mean(fit_bins(low.real.square() + low.imag.square()))[:, None] + FLOOR
