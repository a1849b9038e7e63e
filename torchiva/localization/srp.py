"""Steered response power with the phase transform (DiBiase, 2000)."""

from __future__ import annotations

import torch
from torch import Tensor

from torchiva.channels.repair import repair
from torchiva.core.checks import Lengths, inside
from torchiva.core.constants import constant
from torchiva.core.precision import full_precision
from torchiva.core.stft import STFT, mask_stft
from torchiva.geometry.array import MicArray
from torchiva.geometry.azimuths import azimuth_grid
from torchiva.geometry.inputs import flatten_waveform
from torchiva.geometry.module import ArrayModule
from torchiva.geometry.steering import angle_between, steering_vectors, unit_vector
from torchiva.localization.peaks import check_source_count, peaks
from torchiva.primitives import covariance, power, to_planes

BAND = (300.0, 7000.0)  # hertz
ELEVATIONS = (0.0, 20.0, 35.0, 50.0, 65.0)  # searched unless the array is a line
SHARPNESS = 12.0  # of the posterior, on responses scaled to a range of 1
SEARCH = 20  # degrees on each side that `refine_azimuth` covers
REFINING_STRIDE = 3  # it reads one bin in so many


class SRPPHAT(ArrayModule):
    """A localizer for any array that needs no training.

    Args:
        stft: The frames of the posterior. Give the separator's, to make pilots. 64 ms by default.
        resolution: Degrees between directions.

    Attributes:
        azimuths: (direction,) in degrees: the full circle or, for a line, the half anticlockwise from its axis.
    """

    def __init__(
        self, array: MicArray, sample_rate: int = 16000, stft: STFT | None = None, resolution: float = 5.0
    ) -> None:
        super().__init__(array, sample_rate)
        hop = round(0.032 * sample_rate)
        self.stft = stft or STFT(2 * hop, hop)
        self.azimuths = azimuth_grid(array, resolution)
        self._grid = tuple(self.azimuths.tolist())

    def forward(self, waveform: Tensor, lengths: Lengths = None) -> Tensor:
        """The posterior (..., direction, frame) of `waveform` (..., channel, time). Each frame sums to 1."""
        response, _ = self._response(waveform, lengths)
        spread = response.amax(1, keepdim=True) - response.amin(1, keepdim=True)
        posterior = (SHARPNESS * response / (spread + 0.02)).softmax(1)
        return posterior.reshape(waveform.shape[:-2] + posterior.shape[1:])

    def locate(self, waveform: Tensor, n_sources: int = 1, lengths: Lengths = None) -> Tensor:
        """The azimuths (..., n_sources) that most frames point to, best first."""
        votes = self.votes(waveform, lengths)
        return peaks(votes, constant(votes, self._grid), check_source_count(n_sources)) % 360

    def votes(self, waveform: Tensor, lengths: Lengths = None) -> Tensor:
        """(..., direction): each frame votes for its best direction, and clearer frames count for more."""
        response, valid = self._response(waveform, lengths)
        clarity = (response.amax(1, keepdim=True) - response.mean(1, keepdim=True)) * valid
        azimuths = constant(response, self._grid)
        winners = ((response == response.amax(1, keepdim=True)) * clarity.square()).sum(-1)
        votes = (winners[:, None] * (-((angle_between(azimuths[:, None], azimuths) / 5) ** 2)).exp()).sum(-1)
        return votes.reshape(*waveform.shape[:-2], len(azimuths))

    def _response(self, waveform: Tensor, lengths: Lengths) -> tuple[Tensor, Tensor]:
        """Mean coherence (batch, direction, frame) at the best elevation, and which frames (batch, 1, frame) count."""
        flat, ends = flatten_waveform(waveform, self.array, self.sample_rate, lengths)
        if flat.numel():
            repaired = repair(flat, self.array.centred(flat), self.sample_rate, ends)
            flat = repaired.waveform.where(repaired.health.usable.sum(1)[:, None, None] > 1, flat)
        with full_precision(flat):
            phases, frequencies = phase_transform(self.stft(flat), self.stft, self.sample_rate)
            steering = _steering(self.array, constant(flat, self._grid)[None], flat.new_zeros(1), frequencies)
            response = power(steering.conj().expand(len(flat), -1, -1, -1), phases)[:, :, 0]
        response = response.unflatten(1, (len(self._grid), -1)).amax(2) / (len(frequencies) * len(self.array) ** 2)
        ends = torch.full((len(flat),), flat.shape[-1], device=flat.device) if ends is None else ends
        return response, inside(self.stft.frame_count(ends), response.shape[-1])[:, None]


def phase_transform(spectrogram: Tensor, stft: STFT, sample_rate: int, stride: int = 1) -> tuple[Tensor, Tensor]:
    """The speech band of (batch, mic, freq, frame) at unit magnitude, as planes, and its frequencies."""
    band = speech_band(stft, sample_rate, stride)
    planes = to_planes(spectrogram[:, :, band]).unflatten(2, (2, -1))
    phases = planes * (planes.square().sum(2, keepdim=True) + 1e-24).rsqrt()
    return phases.flatten(2, 3), stft.frequencies(sample_rate, phases)[band]


def speech_band(stft: STFT, sample_rate: int, stride: int) -> slice:
    low, high = (round(min(edge, 0.47 * sample_rate) * stft.n_fft / sample_rate) for edge in BAND)
    return slice(low, high, stride)


def refine_azimuth(
    array: MicArray, x: Tensor, sample_rate: int, weights: Tensor, azimuth: Tensor, elevation: Tensor
) -> Tensor:
    """The azimuth (batch,) near `azimuth` from which the cells with high `weights` (batch, freq, frame) come.

    `x` is (batch, mic, freq, frame), on the networks' frames.
    """
    stft = mask_stft(sample_rate)
    band = speech_band(stft, sample_rate, REFINING_STRIDE)
    (phases, frequencies), weights = phase_transform(x, stft, sample_rate, REFINING_STRIDE), weights[:, band]
    offsets = torch.arange(-SEARCH, SEARCH + 1, dtype=azimuth.dtype, device=azimuth.device)
    steering = _steering(array, azimuth[:, None] + offsets, elevation, frequencies)
    field = covariance(phases, weights[:, None])[0]
    response = torch.linalg.vecdot(steering, steering @ field.mT).real.sum(1).unflatten(1, (len(offsets), -1)).amax(2)
    nearer = 1 - 2e-6 * offsets.abs()  # settles the tie between a direction and its mirror image about a line
    return (azimuth + offsets[((response + 1e-12) * nearer).argmax(1)]) % 360


def _steering(array: MicArray, azimuths: Tensor, elevation: Tensor, frequencies: Tensor) -> Tensor:
    """(batch, freq, direction * rise, mic) for `azimuths` (batch, direction), from `elevation` (batch,) up."""
    rises = constant(azimuths, ELEVATIONS[:1] if array.is_line else ELEVATIONS)
    directions = unit_vector(azimuths[:, :, None], (elevation[:, None, None] + rises).clamp_max(90)).flatten(1, 2)
    return steering_vectors(array.centred(azimuths)[0], directions, frequencies)
