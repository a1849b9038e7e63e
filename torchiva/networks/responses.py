"""What the equalizer sees: the room's response, as far as an estimate of the talker's direct sound reveals it.

If the estimate is `y = g s` for a direct sound `s`, then the regression of the microphones on it gives `h / g`, where
`h` is the room's response. That begins with a plane wave from the talker, has nothing before it, and is nearly flat
when averaged over all directions. Whatever breaks those rules is due to `g`, the early reflections left in `y`.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import avg_pool1d, pad

from torchiva.channels.judge import Judgement
from torchiva.geometry.steering import diffuse_coherence, steering_vectors
from torchiva.networks.bands import fit_bins, squared
from torchiva.primitives import correlation, identity, norm, to_planes, whitening

BINS, SHARED = 2048, 8  # of the filters' transform: those up to 4 kHz, and the neighbours that share their beams
LOADINGS = (5e-2, 2e-3)  # of the diffuse field, for a robust and a sharp superdirective beam
BEAMS, LOGS, TRAITS = 2 + len(LOADINGS), 4 + 2 * len(LOADINGS), 3 + len(LOADINGS)
NEAR, WIDE = 17, 257  # bins over which a power is smoothed: a harmonic's width, and a formant's
QUIET, NOTCH = 0.1, 0.03  # floors: of a cell under its bin's mean power, and of a power under the one expected
LARGEST = 4.0  # the magnitude at which a response is limited
TINY = 1e-6


class Responses(NamedTuple):
    """Functions of frequency, each (batch, any, BINS). Where `g` is 1, the first two hold only later arrivals.

    Attributes:
        beams: Complex, `h / g - 1` at the reference microphone and in each beam towards the talker.
        logs: Log magnitudes that each fall as `|g|` rises: of those beams, of `h / g` in all directions, and of the
            inverse of the ripple in the estimate's long-term spectrum.
        traits: Positive values that say how far all this can be trusted.
    """

    beams: Tensor
    logs: Tensor
    traits: Tensor


class Regression:
    """The part of that work which all passes over a clip share.

    Args:
        x: (batch, mic, freq, frame) on the filters' transform, of about unit power.
        valid: (batch, 1, frame), 1 inside each item's length.
        positions: (batch, mic, 3) in metres.
        direction: (batch, 3), towards the talker.
    """

    def __init__(
        self, x: Tensor, valid: Tensor, channels: Judgement, positions: Tensor, direction: Tensor, bin_hertz: float
    ) -> None:
        self.planes = planes = fit_bins(to_planes(x[:, :, :BINS]), BINS)
        self.frames = valid.sum(-1)
        usable = channels.usable.to(planes.dtype)
        self.count = usable.sum(-1, keepdim=True)
        power = self.planes.square().sum(2) / self.count[..., None]
        local = _smoothed(power, NEAR)
        self.weights = (local + QUIET * local.sum(-1, keepdim=True) / self.frames[..., None] + TINY).reciprocal()
        self.energy = (power * self.weights).sum(-1)

        centres = torch.arange(0, BINS, SHARED, dtype=planes.dtype, device=planes.device) + (SHARED - 1) / 2
        steering = steering_vectors(positions, direction[:, None], centres * bin_hertz)[:, :, 0] * usable[:, None]
        steering = (steering * channels.of_reference(steering.mT).conj()[..., None])[..., None]
        diffuse = diffuse_coherence(positions, centres * bin_hertz) * usable[:, None, :, None] * usable[:, None, None]
        eye = identity(diffuse)
        white = whitening(torch.stack([diffuse + loading * eye for loading in LOADINGS]).to(steering.dtype))
        directivity = norm(white @ steering, 2)
        white = white / directivity
        reference = channels.of_reference(eye.expand(len(planes), -1, -1))[:, None, None].expand_as(steering.mT)
        beams = reference, steering.mH / self.count[..., None, None], *((white @ steering).mH @ white)
        self.rows = torch.cat([*beams, *white], 2)
        self.directivity = directivity[..., 0, 0].transpose(0, 1).square().repeat_interleave(SHARED, -1)

    def on(self, output: Tensor) -> Responses:
        """For an estimate `output` (batch, freq, frame). Cells count for less where the mixture is loud."""
        y = fit_bins(output, BINS)
        power = squared(y)
        energy = (power * self.weights).sum(-1)
        loaded = energy + NOTCH * _smoothed(energy[..., None], NEAR)[..., 0] + TINY
        response = correlation(self.planes, to_planes((y * self.weights)[:, None]))[..., 0] / loaded[..., None]
        heard = (self.rows @ response.unflatten(1, (-1, SHARED)).mT).transpose(1, 2).flatten(2)
        powers = squared(heard)
        beams, totals = powers[:, :BEAMS], powers[:, BEAMS:].unflatten(1, (len(LOADINGS), -1)).sum(2)
        logs = torch.cat([(torch.cat([beams, totals], 1) + NOTCH).log(), -_ripples(power, energy)], 1) / 2

        explained = squared(response).sum(-1) * energy / self.count
        error = (self.energy - explained).relu() / (loaded * self.frames)
        spectrum = power.sum(-1) / (power.sum((1, 2))[:, None] / BINS + TINY)
        traits = torch.cat([torch.stack([error, spectrum, self.count.expand_as(error)], 1), self.directivity], 1)
        return Responses(heard[:, :BEAMS] * (1 + beams / LARGEST**2).rsqrt() - 1, logs, traits)


def _ripples(power: Tensor, energy: Tensor) -> Tensor:
    """(batch, 2, BINS): the fine structure of the mean log `power` (Stockham et al., 1975), and of the `energy`."""
    both = torch.cat([power, energy[..., None]], -1)
    envelope = _smoothed(both, WIDE) + TINY
    ripple, loudness = (both / envelope + NOTCH).log(), envelope[..., :-1].sqrt() * (power > 0)
    mean = (ripple[..., :-1] * loudness).sum(-1) / (loudness.sum(-1) + TINY)
    return torch.stack([mean, ripple[..., -1]], 1)


def _smoothed(power: Tensor, bins: int) -> Tensor:
    """(batch, BINS, frame), averaged over about so many `bins`, in steps of SHARED."""
    coarse, steps = power.unflatten(1, (-1, SHARED)).mean(2).mT, bins // SHARED | 1
    smooth = avg_pool1d(pad(coarse, (steps // 2,) * 2, mode="replicate"), steps, 1)
    return smooth.mT.repeat_interleave(SHARED, 1)
