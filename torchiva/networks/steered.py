"""What the localizer network sees: a recording's spectrum, and its steered response in each band.

Geometry enters only through the steering. Nothing depends on the level, on a microphone's gain, or on the future.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import avg_pool1d

from torchiva.geometry.steering import diffuse_coherence, steering_vectors
from torchiva.networks.bands import band_mean, fit_bins, scaled_log
from torchiva.networks.history import History
from torchiva.primitives import whitening

BLOCK = 3  # frames that the network takes at a time: 96 ms
FIRST_BIN = 8  # 125 Hz
GROUP = 4  # neighbouring bins that share a steering vector
RESPONSE_BANDS, GROUPS_IN_BAND = 28, 4  # of 250 Hz each, up to 7.1 kHz
USED_BINS = slice(FIRST_BIN, FIRST_BIN + RESPONSE_BANDS * GROUPS_IN_BAND * GROUP)
SPECTRUM_FEATURES = 4
LOADING = 0.03  # of the diffuse field; less would sharpen a small array's beam, but magnify its errors
LEVEL_FRAMES = 48  # 1.5 s, over which a band's usual level is taken
RANGE = 1e-5  # of the ratios of powers that are told apart
EVENEST = 3e-3
FAINTEST_GAIN = 1e-4  # of a microphone beside the loudest, below which it is no longer levelled
RATIO, UNEVENNESS = (0.3, 0.5), (0.7, 2)  # (slope, shift) of the logarithms
TINY = 1e-30


class Steering(NamedTuple):
    """What no signal changes.

    Attributes:
        whitening: Real (batch, group, mic, mic), for a diffuse field.
        waves: (batch, group, 2 * mic, direction), the whitened steering vectors of unit length, real parts first.
        table: (batch, band, term, direction), whose product with a band's cross-spectra is its steered response. It
            grows with the square of the microphones.
        mics: (batch,), how many are usable.
    """

    whitening: Tensor
    waves: Tensor
    table: Tensor
    mics: Tensor

    @classmethod
    def of(cls, positions: Tensor, usable: Tensor, points: Tensor, bin_hertz: float, table: bool = True) -> Steering:
        """For `positions` (batch, mic, 3), `usable` (batch, mic), and a grid's `points` (direction, 3).

        It holds either the `table`, which repays its size over many frames, or the waves.
        """
        kept, mics = usable.to(positions.dtype), positions.shape[1]
        groups = torch.arange(RESPONSE_BANDS * GROUPS_IN_BAND, dtype=positions.dtype, device=positions.device)
        frequencies = (FIRST_BIN + (GROUP - 1) / 2 + GROUP * groups) * bin_hertz
        eye = torch.eye(mics, dtype=positions.dtype, device=positions.device)
        field = diffuse_coherence(positions, frequencies) * kept[:, None, :, None] * kept[:, None, None, :]
        white = whitening(torch.complex(field + LOADING * eye, 0 * field)).real * kept[:, None, None, :]
        waves, nothing = steering_vectors(positions, points, frequencies).mT, kept[:, :0]
        real, imag = _unit(white @ waves.real, white @ waves.imag)
        if not table:
            return cls(white, torch.cat([real, imag], 2), nothing, kept.sum(1))
        terms = _outer_terms(real.contiguous(), imag.contiguous())
        terms *= 1 + (torch.arange(mics**2, device=terms.device)[:, None] >= mics)  # a pair stands for its mirror too
        return cls(white, nothing, terms.unflatten(1, (RESPONSE_BANDS, -1)).flatten(2, 3), kept.sum(1))


class Cells:
    """The cells of `planes` (batch, freq, 2 * mic, frame) on the mask network's STFT, in whole blocks.

    Attributes:
        spectrum: (batch, frame, band, SPECTRUM_FEATURES), on the mask network's bands.
        audible: (batch, frame), false for digital silence.
    """

    def __init__(self, planes: Tensor, steering: Steering, history: History) -> None:
        self.steering = steering
        real, imag = fit_bins(planes).chunk(2, 2)
        magnitude = (real.square().addcmul(imag, imag) + TINY).sqrt()
        self.spectrum, self.audible = spectrum_features(magnitude, steering.mics, history)
        # The phase transform, whitening, and unit length again: each cell is then a direction alone.
        phases = ((part[:, USED_BINS] / magnitude[:, USED_BINS]).unflatten(1, (-1, GROUP)) for part in (real, imag))
        self.real, self.imag = _unit(*(steering.whitening[:, :, None] @ part for part in phases))

    def response(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Each band's mean `|a^H u|^2`, for cells `u` and steering vectors `a` of unit length after whitening.

        Args:
            weights: (batch, freq, frame), how much each cell counts.

        Returns:
            The response (batch, band, frame, direction), from 0 to 1, and the bands' mean weights (batch, band, frame).
        """
        weights = weights[:, USED_BINS].unflatten(1, (RESPONSE_BANDS, -1))
        mass = weights.mean(2)
        shares = weights / (weights.shape[2] * mass[:, :, None] + 1e-6)
        shares = shares.view(*self.real.shape[:3], 1, -1)
        if self.steering.table.numel():
            terms = _outer_terms(self.real, self.imag, shares).unflatten(1, (RESPONSE_BANDS, -1)).flatten(2, 3)
            return _product(terms.mT, self.steering.table), mass
        # Two rows for each cell give the real and the imaginary part of `a^H u`.
        real, imag = (part * (shares + TINY).sqrt() for part in (self.real, self.imag))
        rows = torch.cat([torch.cat([real, imag], 3), torch.cat([imag, -real], 3)], 2).mT
        squares = _product(rows.flatten(2, 3), self.steering.waves).square_()
        return squares.view(*mass.shape[:2], -1, mass.shape[2], squares.shape[3]).sum(2), mass


def _product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right` for four axes. A `right` (1, ...) that the whole batch shares is not copied for each item."""
    if len(right) == len(left):
        return left @ right
    rows = left.transpose(0, 1).flatten(1, 2) @ right[0]
    return rows.unflatten(1, (len(left), -1)).transpose(0, 1).contiguous()


def spectrum_features(magnitude: Tensor, count: Tensor, history: History) -> tuple[Tensor, Tensor]:
    """The log of each band's power over its usual one, over the frame's, and over the usual frame's.

    The fourth feature is how unevenly the microphones hear a cell, which tells reverberation from direct sound.
    They are first brought to the same usual level.
    """
    gains = avg_pool1d(history.extend(magnitude[:, USED_BINS].mean(1).mT, LEVEL_FRAMES - 1).mT, LEVEL_FRAMES, 1)
    levelled = magnitude / (gains / gains.amax(1, keepdim=True) + FAINTEST_GAIN)[:, None]
    total = levelled.square().sum(2)
    unevenness = 1 - levelled.sum(2).square() / (count[:, None, None] * total)
    level = band_mean(total).mT
    usual = avg_pool1d(history.extend(level, LEVEL_FRAMES - 1).mT.sqrt(), LEVEL_FRAMES, 1).mT.square()
    scales = usual, level.mean(2, keepdim=True), usual.mean(2, keepdim=True)
    ratios = [scaled_log(level / (scale + TINY) + RANGE, *RATIO) for scale in scales]
    spread = scaled_log(band_mean(unevenness).mT.clamp_min(0) + EVENEST, *UNEVENNESS)
    audible = level.amax(2) > 100 * TINY
    return torch.stack([*ratios, spread], -1) * audible[..., None, None], audible


def _unit(real: Tensor, imag: Tensor) -> tuple[Tensor, Tensor]:
    """Complex vectors (..., mic, any), scaled to unit length."""
    scale = (real.square().addcmul(imag, imag).sum(-2, keepdim=True) + 1e-12).rsqrt()
    return real * scale, imag * scale


def _outer_terms(real: Tensor, imag: Tensor, weights: Tensor | None = None) -> Tensor:
    """The mic * mic real numbers that make up `u u^H`, the diagonal first: (..., mic, any) to (..., term, any).

    With `weights`, they are summed over the third axis from last.
    """
    terms = []
    for shift in range(real.shape[-2]):
        (a, b), (c, d) = (
            (real[..., part, :], imag[..., part, :]) for part in (slice(shift, None), slice(real.shape[-2] - shift))
        )
        products = [(a * c).addcmul_(b, d), *([(b * c).addcmul_(a, d, value=-1)] if shift else [])]
        terms += [product if weights is None else (product * weights).sum(-3) for product in products]
    return torch.cat(terms, -2)
