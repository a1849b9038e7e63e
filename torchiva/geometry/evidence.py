"""What a recording says of its microphones' places: their distances, from reverberation, and the talkers' delays."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import avg_pool1d, max_pool1d, pad

from torchiva.channels.drift import dying_away
from torchiva.channels.repair import repair
from torchiva.core.precision import full_precision
from torchiva.core.spans import Audio, even_parts
from torchiva.core.stft import mask_stft
from torchiva.geometry.steering import SPEED_OF_SOUND
from torchiva.primitives import covariance, to_planes

SECTION_SECONDS, SECTIONS = 10, 6  # of a long recording that are read, spread evenly over it
BINS = slice(6, 448)  # 90 Hz to 7 kHz
ABOVE_FLOOR, FLOOR_QUANTILE = 4.0, 0.1  # a cell counts from so many times its bin's noise floor
QUIET_FRAMES = 5  # over which power is smoothed to find that floor
ZONES, LEAST_AMPLITUDES = (18, 37, 73), (0.85, 0.7, 0.6, 0.5)  # wavenumbers of 1, 2 and 4 kHz, and for each zone
FLATNESS = 0.2  # the share of reverberation that travels horizontally
DIRECT_SHARES = (0.1, 0.2, 0.35, 0.5, 0.65)  # of the decays' power, that are tried
ONE_AXIS = 0.15  # the leads' spread across their main axis, over that along it
FEW_CELLS = 10  # at which a bin counts half
CANDIDATES = np.geomspace(0.004, 1.5, 500)  # metres between two microphones
WINDOW, WINDOWS = 8, 100  # frames in which one talker tends to lead, and how many of the clearest such windows are used
ONSET = 1.5  # a cell is direct sound if it has this much more power than the two frames before it
UPSAMPLING = 4
CLOSURE = 0.004  # metres by which a window's delays between pairs may disagree
STEADY = 0.3  # of the most heard talker's windows, from which another's delays are not taken for an echo's
SAME_PLACE = 0.08  # of the array's size, between the delays of two windows


class Evidence(NamedTuple):
    """All lengths are metres. Only the `usable` (channel,) microphones are counted in the other axes.

    Attributes:
        gaps: (mic, mic), the distances that best explain each pair's reverberation.
        explained: (mic, mic), the share of that pair's coherence that they do explain.
        leads: (talker, mic), how much nearer than the mean each microphone is to each talker.
        heard: (talker,), in how many windows.
    """

    usable: np.ndarray
    gaps: np.ndarray
    explained: np.ndarray
    leads: np.ndarray
    heard: np.ndarray

    @property
    def clarity(self) -> float:
        """How well reverberation explains a typical microphone's coherence with its neighbour, from 0 to 1."""
        return float(np.median(self.explained.max(1)))


@torch.no_grad()
def gather_evidence(audio: Audio, sample_rate: int) -> Evidence:
    """From up to a minute of the recording."""
    parts = even_parts(0, audio.samples, SECTION_SECONDS * sample_rate)
    chosen = sorted({round(place) for place in np.linspace(0, len(parts) - 1, SECTIONS)})
    recording = torch.cat([audio.read(*parts[index]).detach().cpu().float() for index in chosen], 1)
    repaired = repair(pad(recording, (0, 1))[None], None, sample_rate)
    usable, stft = repaired.health.usable[0], mask_stft(sample_rate)
    bins = slice(BINS.start, min(BINS.stop, int(0.45 * stft.n_fft)))
    x = repaired.spectrogram[0, usable, bins]
    wavenumbers = 2 * np.pi * np.arange(bins.start, bins.stop) * sample_rate / stft.n_fft / SPEED_OF_SOUND
    with full_precision(x):
        power = torch.view_as_real(x).square().sum((0, -1)) + 1e-30
        smooth = avg_pool1d(power, QUIET_FRAMES, 1, QUIET_FRAMES // 2)
        floor = smooth.kthvalue(1 + int(FLOOR_QUANTILE * power.shape[1]), keepdim=True).values
        loud = power > ABOVE_FLOOR * floor
        decaying = dying_away(x) & loud
        coherence = _coherence(x, decaying / power, smooth <= floor)
        onsets = loud & (power > ONSET * max_pool1d(pad(power, (2, -1)), 2, 1)) if power.shape[1] > 1 else loud
        leads = _window_leads(x.sgn() * onsets, bins.start, stft.n_fft, SPEED_OF_SOUND / sample_rate)
    leads, heard = _group(leads)
    steady = leads[heard >= STEADY * heard.max(initial=0)]
    gaps, explained = _gaps(coherence, decaying.sum(1).numpy(), wavenumbers, steady)
    return Evidence(usable.numpy(), gaps, explained, leads, heard)


def _gaps(
    coherence: np.ndarray, cells: np.ndarray, wavenumbers: np.ndarray, leads: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """`Evidence.gaps` and `explained`, from `cells` (freq,) cells in each bin.

    Direct sound that lingers in the decays makes a pair seem closer than it is. The talkers' `leads` bound that, as no
    delay is longer than its gap. Where they all lie along one axis, the direct sound's share is fitted as well.
    """
    paths, trust = leads[:, :, None] - leads[:, None], cells / (cells + FEW_CELLS) / np.sqrt(wavenumbers) + 1e-9
    fits = [_fit_gaps(coherence.real, 1, trust, wavenumbers)]
    if (
        leads.shape[1] > 2
        and abs(leads).max(initial=0) > CLOSURE
        and np.linalg.matrix_rank(leads, ONE_AXIS * np.linalg.norm(leads)) == 1
    ):
        direct = np.cos(paths[:, None] * wavenumbers[:, None, None]).mean(0)
        fits += [_fit_gaps(coherence.real - share * direct, 1 - share, trust, wavenumbers) for share in DIRECT_SHARES]
    gaps, _ = min(fits, key=lambda fit: fit[1].sum())
    energy, real_energy = (np.tensordot(trust, abs(part) ** 2, 1) for part in (coherence, coherence.real))
    explained = (real_energy - fits[0][1]) / (energy + 1e-20) * (1 - np.eye(len(gaps)))
    return np.maximum(gaps, abs(paths).max(0, initial=0)), explained


def _coherence(x: Tensor, weights: Tensor, quiet: Tensor) -> np.ndarray:
    """(freq, mic, mic), of the cells with these `weights`, less the noise that the `quiet` cells show."""
    shares = torch.stack([part / (part.sum(1, keepdim=True) + 1e-30) for part in (weights, quiet.float())])
    sound, noise = covariance(to_planes(x[None]), shares[None].float())[:, 0].numpy()
    sound = sound - noise
    level = np.sqrt(np.einsum("fmm->fm", sound).real.clip(1e-20))
    coherence = sound / level[:, :, None] / level[:, None]
    return coherence / abs(coherence).clip(1)


def _fit_gaps(
    coherence: np.ndarray, share: float, trust: np.ndarray, wavenumbers: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The gaps (mic, mic) whose reverberation, as this `share` of the sound, best fits `coherence`, and their misfits.

    From all directions alike it is `sinc(k d)`, and from the horizontal alone `J0(k d)`. A room lies between. Each
    octave may be weaker than that, from the microphones' own errors. Each bin counts by its `trust` (freq,).
    """
    pairs = coherence.reshape(len(coherence), -1)
    phases = torch.from_numpy(CANDIDATES[:, None] * wavenumbers).float()
    models, gains = torch.sinc(phases / np.pi).lerp(torch.special.bessel_j0(phases), FLATNESS).numpy(), np.zeros(1)
    zones = np.array_split(np.arange(len(trust)), np.searchsorted(wavenumbers, ZONES))
    for zone, least in zip(zones, LEAST_AMPLITUDES, strict=True):
        weighted = models[:, zone] * trust[zone]
        products, sizes = weighted @ pairs[zone], (weighted * models[:, zone]).sum(1, keepdims=True) + 1e-20
        amplitude = (products / sizes).clip(share * least, share)
        gains = gains + 2 * amplitude * products - amplitude**2 * sizes  # how much of the squared error each removes
    others, misfits = 1 - np.eye(coherence.shape[1]), trust @ pairs**2 - gains.max(0)
    return CANDIDATES[gains.argmax(0)].reshape(others.shape) * others, misfits.reshape(others.shape) * others


def _window_leads(phases: Tensor, first_bin: int, n_fft: int, metres_a_sample: float) -> np.ndarray:
    """(window, mic), by GCC-PHAT (Knapp and Carter, 1976), for the windows in which all pairs' delays agree."""
    windows = pad(phases, (0, -phases.shape[-1] % WINDOW)).unflatten(-1, (-1, WINDOW)).permute(2, 0, 1, 3)
    windows = windows[(windows[:, 0] != 0).sum((1, 2)).argsort(descending=True)[:WINDOWS]]
    first, second = torch.triu_indices(len(phases), len(phases), 1)
    size = 2 ** (UPSAMPLING * 2 * (first_bin + phases.shape[1]) - 1).bit_length()
    found = []
    for window in windows if len(first) else ():
        curves = torch.fft.irfft(pad((window[second] * window[first].conj()).sum(-1), (first_bin, 0)), size)
        peak = curves.argmax(1, keepdim=True)
        before, top, after = curves.gather(1, (peak + torch.arange(-1, 2)) % size).T
        lags = (peak[:, 0] + size // 2) % size - size // 2 + (after - before) / (2 * (2 * top - before - after) + 1e-20)
        paths = np.zeros((len(phases), len(phases)))
        paths[first.numpy(), second.numpy()] = lags.numpy() * n_fft / size * metres_a_sample
        paths -= paths.T
        lead = np.median(paths - paths.mean(0), 1)
        is_clear = float(top.mean()) * size / 2 > 0.3 * max(1, int((window[0] != 0).sum()))
        if is_clear and np.quantile(abs(paths - (lead[:, None] - lead)), 0.9) < CLOSURE + 0.02 * np.ptp(lead):
            found.append(lead - lead.mean())
    return np.array(found).reshape(-1, len(phases))


def _group(leads: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The medians of the groups of alike windows, the largest first, and their sizes. Lone windows are dropped."""
    groups = []
    reach = CLOSURE + SAME_PLACE * (np.median(np.ptp(leads, axis=1)) if len(leads) else 0)
    while len(leads):
        alike = abs(leads[:, None] - leads).max(-1) < reach
        members = alike[alike.sum(1).argmax()]
        if members.sum() < 2:
            break
        groups.append(leads[members])
        leads = leads[~members]
    return np.array([np.median(group, 0) for group in groups]).reshape(-1, leads.shape[1]), np.array(
        [*map(len, groups)]
    )
