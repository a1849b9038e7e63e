"""Playing sources in a room of the bank. All is summed as one long spectrum, so a microphone costs one transform."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from scipy.fft import next_fast_len
from torch import Tensor
from torch.nn.functional import interpolate, max_pool1d, pad

from torchiva.core.stft import mask_stft
from torchiva.geometry.steering import unit_vector
from torchiva.simulation.noise import make_diffuse, white_noise
from torchiva.training.bank import SAMPLE_RATE, SWAY_POINTS, WALK_STEP, Place, Responses
from torchiva.training.sources import irfft, random_colour, rfft, smooth_random

STFT = mask_stft(SAMPLE_RATE)
VOICED = 0.012  # of a turn's mean power, from which a frame counts as speech
PACING = (15.0, 60.0)  # degrees a second, at the quickest point
HELD_FRAMES = 2  # on each side of those, which bridges the gaps between syllables


class Voice(NamedTuple):
    """One talker: spectra (freq,) at the first microphone, `directions` (frame, 3) and `speaking` (frame,)."""

    heard: Tensor
    direct: Tensor
    directions: Tensor
    speaking: Tensor

    @classmethod
    def silent(cls, samples: int) -> Voice:
        frames = STFT.frame_count(samples)
        return cls(torch.zeros(1), torch.zeros(1), torch.zeros(frames, 3), torch.zeros(frames))


class Mixer:
    """A recording in the making, by the room's microphones in this `order`. Levels are in dB at the first of them."""

    def __init__(self, room: Responses, order: np.ndarray, samples: int, rng: np.random.Generator) -> None:
        self.positions, self.order, self.samples, self.rng = room.positions[order], order, samples, rng
        self.size = next_fast_len(samples + max(place.taps.shape[-1] for place in room.places), real=True)
        self.frequencies = torch.fft.rfftfreq(self.size, 1 / SAMPLE_RATE)
        self.total = torch.zeros(len(order), len(self.frequencies), dtype=torch.complex64)
        self.is_still = rng.random() < 0.4

    def add_talker(self, dry: Tensor, place: Place, decibels: float, paces: bool = False) -> Voice:
        """The level is that of their turn, however short it is. A walker who `paces` goes briskly to and fro."""
        weights = self._movement(len(place.angles), paces)
        spectra = rfft(dry * weights, self.size) * _timbre(self.frequencies, self.rng)
        taps, direct = (part[: len(weights), self.order].float() for part in (place.taps, place.direct))
        transfers = rfft(torch.cat([taps, pad(direct[:, :1], (0, taps.shape[2] - direct.shape[2]))], 1), self.size)
        heard, (direct,) = transfers.mul_(spectra[:, None]).sum(0).split([len(self.order), 1])
        talk_time = float((dry != 0).float().mean().clamp_min(0.01))
        gain = self._add(heard, decibels + 10 * np.log10(talk_time))
        power = STFT(dry).abs().square().sum(0)
        voiced = (power > VOICED * power.mean() / talk_time).float()
        speaking = max_pool1d(voiced[None], 2 * HELD_FRAMES + 1, 1, HELD_FRAMES)[0]
        shares = interpolate(weights[None], len(power))[0]
        path = shares.T @ unit_vector(*place.angles[: len(shares)].T)
        return Voice(heard[0] * gain, direct * gain, path, speaking)

    def add_machine(self, dry: Tensor, place: Place, decibels: float) -> None:
        taps = place.taps[len(place.taps) // 2, self.order].float()
        colour = _timbre(self.frequencies, self.rng) * self.frequencies / (self.frequencies + 30)
        self._add(rfft(dry, self.size) * colour * rfft(taps, self.size), decibels)

    def add_diffuse(self, sound: Tensor, decibels: float) -> None:
        """Shifted copies of `sound` from all around or, at times, steady noise of a random colour."""
        count, colour = len(self.order), _timbre(self.frequencies, self.rng)
        if self.rng.random() < 0.35:
            sources, colour = white_noise(self.rng, count, self.samples), random_colour(self.rng, self.frequencies)
        else:
            shifts = (np.arange(count) + self.rng.uniform(0, 0.7, count)) * self.samples / count
            sources = torch.stack([sound.roll(int(shift)) for shift in shifts])
        self._add(rfft(make_diffuse(sources, self.positions, SAMPLE_RATE), self.size) * colour, decibels)

    def add_sensor_noise(self, decibels: float) -> None:
        noise = rfft(white_noise(self.rng, len(self.order), self.samples), self.size)
        self._add(noise * random_colour(self.rng, self.frequencies) if self.rng.random() < 0.25 else noise, decibels)

    def record(self, parts: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """The mixture (mic, time) through imperfect microphones, and `parts` (part, time) through the first."""
        response = _microphone_responses(len(self.order), self.frequencies, self.rng)
        spectra = torch.cat([self.total * response, torch.stack([part * response[0] for part in parts])])
        signals = irfft(spectra, self.size)[:, : self.samples]
        mixture, heard = (signals / signals[0].std()).split([len(self.order), len(parts)])
        return mixture, heard

    def _add(self, spectrum: Tensor, decibels: float) -> Tensor:
        gain = 10 ** (decibels / 20) / (torch.view_as_real(spectrum[0]).norm() + 1e-20)
        self.total += spectrum * gain
        return gain

    def _movement(self, points: int, paces: bool) -> Tensor:
        """Weights (point, time) that sum to 1: a walk along the points, a sway between them, or the first alone."""
        if points > SWAY_POINTS:
            progress = torch.linspace(0, points - 1, self.samples)
            if paces:
                reach, speed = (points - 1) / 2, self.rng.uniform(*PACING) / WALK_STEP / SAMPLE_RATE
                progress = reach * (1 + (torch.arange(self.samples) * speed / reach + self.rng.uniform(0, 7)).sin())
            return (1 - (progress - torch.arange(points)[:, None]).abs()).relu()
        if points == 1 or self.is_still:
            return torch.ones(1, self.samples)
        turns = 2 + int(self.samples / SAMPLE_RATE * self.rng.uniform(0.4, 1.2))
        offsets = self.rng.uniform(0.15, 0.7) * smooth_random(self.rng, (points, turns), (points, self.samples))
        return offsets - offsets.mean(0) + 1 / points


def _timbre(frequencies: Tensor, rng: np.random.Generator) -> Tensor:
    """(freq,): a ripple that makes a few voices into many, and at times a small loudspeaker's lack of bass."""
    ripple = 10 ** (rng.uniform(0, 0.25) * smooth_random(rng, (1, 10), (1, len(frequencies)))[0])
    corner = rng.uniform(100, 400) if rng.random() < 0.15 else 30
    return ripple * frequencies**2 / (frequencies**2 + corner**2)


def _microphone_responses(count: int, frequencies: Tensor, rng: np.random.Generator) -> Tensor:
    """(mic, freq): each capsule's error in gain and phase, and at times the band limit of a lower sample rate."""
    spread = rng.choice([0, 0.03, 0.08], p=[0.4, 0.38, 0.22])
    gain, phase = spread * smooth_random(rng, (2 * count, 6), (2 * count, len(frequencies))).view(2, count, -1)
    band = frequencies <= rng.choice([8000, 5500, 4000], p=[0.92, 0.03, 0.05])
    phase, magnitude = phase * (0.3 + frequencies / 3000), gain.exp() * band
    return torch.complex(magnitude * phase.cos(), magnitude * phase.sin())
