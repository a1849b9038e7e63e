"""What the verifier sees of each source that the localizer has found: the cells, as heard from its direction.

`x` is a cell's vector of microphones, `a` the source's steering vector, and `W` a whitening.
"""

from __future__ import annotations

import torch
from torch import Tensor

from torchiva.channels.levels import largest_other
from torchiva.geometry.steering import diffuse_coherence, steering_vectors
from torchiva.networks.bands import BANDS, BINS, band_mean, band_of_bin, fit_bins, scaled_log
from torchiva.networks.features import COUNT, FLOOR, RECORDED_LOADING, Probes, chance_shift, stretched
from torchiva.networks.history import History
from torchiva.networks.steered import LOADING, SPECTRUM_FEATURES, TINY, spectrum_features
from torchiva.primitives import covariance, identity, power

CANDIDATE_FEATURES = SPECTRUM_FEATURES + 10
BEAM_LEVEL, BEAM_RANGE = (0.3, 0.5), 1e-5  # the (slope, shift) of a logarithm, and the least ratio that it shows
ACTIVITY = 3.0  # the slope of the localizer's probabilities


def candidate_features(
    planes: Tensor, positions: Tensor, usable: Tensor, slowness: Tensor, activity: Tensor, bin_hertz: float
) -> Tensor:
    """Features (source, frame, band, CANDIDATE_FEATURES), after those of the localizer's spectrum.

    | Of each cell | Formula |
    |---|---|
    | Coherence with the source, and with its best rival | `|(W a)^H W x|^2 / (|W a|^2 |W x|^2)` |
    | The power of a beam that nulls the others, alone and over the cell's | `|(W a)^H W x|^2`, over its mean |
    | The source's activity, and its best rival's | from the localizer |
    | How like that rival it is to the array, and how many microphones there are | `|(W a)^H W b|^2` |

    Coherence is taken with the W of a diffuse field, and with that of the recording, which also gives the beam.

    Args:
        planes: (1, freq, 2 * mic, frame), with unit mean power in each usable channel and zeros in the others.
        positions: (1, mic, 3).
        usable: (1, mic).
        slowness: (source, 3).
        activity: (source, frame), the probability that each one speaks.
    """
    planes, kept, bands = fit_bins(planes), usable.to(planes.dtype), band_of_bin(planes)
    count, frequencies = kept.sum(), torch.arange(BINS, dtype=planes.dtype, device=planes.device) * bin_hertz
    steering = steering_vectors(positions, slowness[None], frequencies) * kept
    real, imag = planes.chunk(2, 2)
    powers = real.square().addcmul(imag, imag)
    level = band_mean(powers.sum(2))[:, None] / count + FLOOR
    weights = level.rsqrt() / level.sqrt().sum(-1, keepdim=True)
    field = (diffuse_coherence(positions, frequencies) * kept * kept.T).to(steering.dtype)
    diffuse = Probes.of(steering, field, LOADING / count)
    recorded = Probes.of(steering, covariance(planes, weights, bands)[0], RECORDED_LOADING / count)

    activity, chance, features = activity[:, None], chance_shift(count), []
    for probes in (diffuse, recorded):
        beams = power(probes.filters, planes, bands, BANDS)[0]
        coherence = beams / (power(probes.whitening, planes, bands, BANDS)[0].sum(0) + FLOOR)
        features += [stretched(each, chance) for each in (coherence, largest_other(coherence * activity.sqrt(), 0, 0))]
    beam = beams / (_usual(beams) + FLOOR)
    features += [
        scaled_log(beam + BEAM_RANGE, *BEAM_LEVEL),
        scaled_log(beam * _usual(level[0]) / level[0] + BEAM_RANGE, *BEAM_LEVEL),
        ACTIVITY * (activity - 0.5),
        ACTIVITY * (largest_other(activity, 0, 0) - 0.5),
        ACTIVITY * (_likest_rival(diffuse, steering, activity[:, 0]) - 0.5),
        scaled_log(count, *COUNT),
    ]
    spectrum, _ = spectrum_features((powers + TINY).sqrt(), count[None], History())
    own = torch.stack(torch.broadcast_tensors(*features), -1).transpose(1, 2)
    return torch.cat([spectrum.expand(len(own), -1, -1, -1), own], -1)


def _usual(powers: Tensor) -> Tensor:
    """The square of the mean magnitude over the frames."""
    return powers.sqrt().mean(-1, keepdim=True).square()


def _likest_rival(probes: Probes, steering: Tensor, activity: Tensor) -> Tensor:
    """(source, band, frame): the greatest squared cosine to another source, times that one's `activity`."""
    lengths = (probes.whitening @ steering.mT).norm(dim=2, keepdim=True)
    cosines = probes.filters @ steering.mT / lengths
    likeness = band_mean(torch.view_as_real(cosines).square().sum(-1))[0]  # (band, source, rival)
    likeness = likeness * (1 - identity(likeness))
    return (likeness.transpose(0, 1)[..., None] * activity).amax(2)
