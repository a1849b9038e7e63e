"""Impulse responses as sums of arrivals: mirror images first, and then a diffuse tail.

Unlike the plain image method, this knows which way a talker faces, and that microphones may sit on a rigid body.
"""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numba import njit
from scipy import fft, signal, special

from torchiva.geometry.steering import SPEED_OF_SOUND

DELAY = 40  # samples by which every response is late, so that no pulse is cut
PULSE, FRACTIONS, INCIDENCES = 32, 64, 37  # taps in one arrival, and its table's steps in delay and in angle
TAIL_DENSITY = 6000  # arrivals a second
LOWEST = 25  # hertz; below it, reflections that all have one sign would add up without bound
TREBLE = 3000  # hertz, above which a room may die away sooner


class Acoustics(NamedTuple):
    """The ways by which sound from a point `p` arrives. Each seems to come from `mirror * p + shift`, in metres.

    Attributes:
        mirror: (arrival, 3), of signs. The first arrival is the direct sound.
        shift: (arrival, 3), from the array's centre.
        gain: (arrival,), before spreading.
        treble_decay: How much faster high frequencies die, in nepers a second.
    """

    mirror: np.ndarray
    shift: np.ndarray
    gain: np.ndarray
    seconds: float
    treble_decay: float

    def direct_only(self, seconds: float) -> Acoustics:
        return Acoustics(self.mirror[:1], self.shift[:1], self.gain[:1], seconds, 0)


def shoebox(size: np.ndarray, centre: np.ndarray, rt60: float, mixing: float, rng: np.random.Generator) -> Acoustics:
    """Mirror images (Allen and Berkley, 1979) for `mixing` seconds, and random arrivals of equal energy after that.

    The walls follow Eyring's formula on average, but some are much harder than others.
    """
    seconds, decay, volume = 0.8 * rt60 + 0.02, 3 * np.log(10) / rt60, size.prod()
    reach = SPEED_OF_SOUND * min(mixing, seconds)
    ranges = [np.arange(-count, count + 1) for count in (reach // size + 1).astype(int)]
    cells = np.stack(np.meshgrid(*ranges), -1).reshape(-1, 3)
    cells = cells[np.linalg.norm(cells * size, axis=1) < reach]
    cells = cells[abs(cells).sum(1).argsort()]
    free_path = 2 * volume / (size @ np.roll(size, 1))
    softness = rng.uniform(0, 1, (2, 3)) ** rng.choice([0, 0.5, 1.5])
    losses = decay * free_path / SPEED_OF_SOUND * softness / softness.mean()
    hits = (abs(cells) + (cells < 0)) // 2, (abs(cells) + (cells > 0)) // 2
    early = np.exp(-hits[0] @ losses[0] - hits[1] @ losses[1])

    count = int(TAIL_DENSITY * (seconds - reach / SPEED_OF_SOUND))
    distance = rng.uniform(reach, SPEED_OF_SOUND * seconds, count)
    rays = rng.standard_normal((count, 3))
    rays *= (distance / np.linalg.norm(rays, axis=1))[:, None]
    level = np.sqrt(4 * np.pi * SPEED_OF_SOUND / volume / TAIL_DENSITY) * distance
    late = rng.standard_normal(count) * level * np.exp(-decay * distance / SPEED_OF_SOUND)
    signs = np.concatenate([1 - 2 * (cells % 2), rng.choice([-1, 1], (count, 3))])
    shift = np.concatenate([(cells + cells % 2) * size - centre, rays - signs[len(cells) :] * size / 2])
    return Acoustics(signs, shift, np.concatenate([early, late]), seconds, decay * rng.uniform(0, 0.8))


def responses(
    acoustics: Acoustics,
    microphones: np.ndarray,
    points: np.ndarray,
    sample_rate: int,
    *,
    facing: np.ndarray | None = None,
    rigid: bool = False,
    aligned: bool = False,
) -> np.ndarray:
    """The responses (point, mic, tap) of `microphones` (mic, 3), about their centre, to `points` (point, 3).

    Args:
        facing: (3,), where the talker looks. Its length, up to 0.5, is how much less they radiate to the side.
        rigid: Whether the microphones lie on a hard sphere about their centre.
        aligned: Whether to take the direct sound's travel time out, so that responses can be cross-faded.
    """
    pulses = _pulses(round(float(np.linalg.norm(microphones[0])), 4) * rigid, sample_rate)
    taps = fft.next_fast_len(int(acoustics.seconds * sample_rate) + 2 * DELAY, real=True)
    trains, onsets = np.zeros((len(points), len(microphones), taps), np.float32), []
    for train, point in zip(trains, points, strict=True):
        rays = acoustics.mirror * point + acoustics.shift
        distance, gain = np.sqrt((rays * rays).sum(1)), acoustics.gain
        if facing is not None:
            gain = gain * (1 - np.linalg.norm(facing) - (acoustics.mirror * rays) @ facing / distance)
        skipped = (distance[0] - np.linalg.norm(microphones, axis=1).max()) * aligned
        _add_pulses(train, pulses, rays, gain, microphones, skipped, sample_rate / SPEED_OF_SOUND)
        onsets.append(DELAY + (distance[0] - skipped) * sample_rate / SPEED_OF_SOUND)
    trains = signal.sosfilt(signal.butter(1, LOWEST, "high", fs=sample_rate, output="sos").astype(np.float32), trains)
    if len(acoustics.gain) == 1:
        return trains
    frequencies = fft.rfftfreq(taps, 1 / sample_rate).astype(np.float32)
    treble = fft.irfft(fft.rfft(trains) * frequencies**4 / (frequencies**4 + TREBLE**4), taps)
    age = (np.arange(taps) - np.array(onsets)[:, None, None]).clip(0) / sample_rate
    return trains + treble * np.expm1(-acoustics.treble_decay * age).astype(np.float32)


@njit(fastmath=True)
def _add_pulses(
    train: np.ndarray, pulses: np.ndarray, rays: np.ndarray, gain: np.ndarray, microphones: np.ndarray,
    skipped: float, samples_a_metre: float,
) -> None:  # fmt: skip
    """With a table of one incidence, each microphone has its own path. On a sphere, paths end at the centre."""
    for mic, (mx, my, mz) in enumerate(microphones):
        radius = np.sqrt(mx * mx + my * my + mz * mz)
        for arrival in range(len(gain)):
            x, y, z = rays[arrival, 0], rays[arrival, 1], rays[arrival, 2]
            if len(pulses) == 1:
                path, row = np.sqrt((x - mx) ** 2 + (y - my) ** 2 + (z - mz) ** 2), 0
            else:
                path = np.sqrt(x * x + y * y + z * z)
                cosine = min(1.0, max(-1.0, (x * mx + y * my + z * mz) / (path * radius)))
                row = round(np.arccos(cosine) / np.pi * (INCIDENCES - 1))
            start, fraction = divmod(round(((path - skipped) * samples_a_metre + DELAY) * FRACTIONS), FRACTIONS)
            start -= PULSE // 2
            if 0 <= start < train.shape[1] - PULSE:
                level, pulse, span = np.float32(gain[arrival] / path), pulses[row, fraction], train[mic, start:]
                for tap in range(PULSE):
                    span[tap] += level * pulse[tap]


@lru_cache(maxsize=4)
def _pulses(radius: float, sample_rate: int) -> np.ndarray:
    """(incidence, fraction, tap): a delayed impulse, as it is heard on a sphere of this radius, or in free air."""
    frequencies = fft.rfftfreq(4 * PULSE, 1 / sample_rate)
    delays = PULSE // 2 + np.arange(FRACTIONS)[:, None] / FRACTIONS
    spectra = np.exp(-2j * np.pi * frequencies * delays / sample_rate)[None]
    if radius:
        spectra = spectra * _sphere(2 * np.pi * frequencies.clip(1) * radius / SPEED_OF_SOUND)[:, None]
    return (fft.irfft(spectra)[..., :PULSE] * signal.windows.tukey(PULSE, 0.6, sym=False)).astype(np.float32)


def _sphere(ka: np.ndarray) -> np.ndarray:
    """(incidence, freq): `-i / (ka)^2 sum_n i^n (2n + 1) P_n(cos incidence) / h_n'(ka)` (Duda and Martens, 1998)."""
    order = np.arange(int(ka.max()) + 10)
    derivative = special.spherical_jn(order, ka[:, None], True) - 1j * special.spherical_yn(order, ka[:, None], True)
    legendre = special.eval_legendre(order, np.cos(np.linspace(0, np.pi, INCIDENCES))[:, None])
    return -1j / ka**2 * (legendre @ (1j**order * (2 * order + 1) / derivative).T)
