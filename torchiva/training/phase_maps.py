"""Frames of white noise from two directions at once (Chakrabarty and Habets, 2017)."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from torchiva.geometry.steering import angle_between, unit_vector
from torchiva.networks.phase_map import PhaseMapCNN
from torchiva.simulation.noise import white_noise
from torchiva.training.bank import Responses, RoomBank
from torchiva.training.sources import smooth_random

SAMPLES = 8192  # of looped noise for each place
FRAMES = 8  # that are kept of it
LEAST_SHARE = 0.05  # of a frame's bins, from which a source is labelled


class Frames(NamedTuple):
    """`phases` (frame, mic, freq), and `labels` (frame, direction) with a 1 for each source in the frame."""

    phases: Tensor
    labels: Tensor


@dataclass
class PhaseMaps(Dataset[Frames]):
    """Batches from `batch_size` rooms. A batch depends only on its seed and index."""

    bank: RoomBank
    network: PhaseMapCNN
    batch_size: int
    seed: int

    def __getitem__(self, index: int) -> Frames:
        rng = np.random.default_rng([self.seed, index, 2])
        rooms = [self._frames(self.bank.draw(int(rng.integers(2**30)), rng), rng) for _ in range(self.batch_size)]
        return Frames(*map(torch.cat, zip(*rooms, strict=True)))

    def _frames(self, room: Responses, rng: np.random.Generator) -> Frames:
        """Pair the room's places, and shuffle each pair's frames separately in each bin.

        The paper's shuffle is even, and its SNR flat. Speech is neither, so here one source often holds most of a
        frame, and the SNR changes with frequency.
        """
        places = [room.places[index] for index in rng.permutation(len(room.places))]
        taps, angles = (
            torch.stack([getattr(place, name)[0].float() for place in places]) for name in ("taps", "angles")
        )
        sources = torch.fft.rfft(white_noise(rng, len(places), 1, SAMPLES))
        heard = torch.fft.irfft(sources * torch.fft.rfft(taps, SAMPLES))
        heard = heard[..., : (FRAMES + 1) * self.network.stft.hop]
        hop = self.network.stft.hop
        x = self.network.stft.analyze(*heard.tensor_split([hop], -1)[::-1])[0]
        snr = rng.uniform(5, 35) + 8 * smooth_random(rng, (len(x), 8), (len(x), hop + 1))[:, None, :, None]
        noise = torch.view_as_complex(white_noise(rng, *x.shape, 2)) * x.real.std((1, 2, 3), keepdim=True)
        phases = (x + noise * 10 ** (-snr / 20)).angle()
        joined = torch.cat([phases[0::2], phases[1::2]], -1)
        lean = (torch.arange(2 * FRAMES) >= FRAMES) * rng.uniform(0, 0.6)
        shuffle = (torch.from_numpy(rng.random(joined[:, :1].shape, np.float32)) + lean).argsort(-1)
        second, labels = (shuffle >= FRAMES).float().mean(2).mT, self._labels(angles)[:, None]
        labels = (labels[0::2] * (1 - second > LEAST_SHARE)).maximum(labels[1::2] * (second > LEAST_SHARE))
        return Frames(joined.take_along_dim(shuffle, -1).permute(0, 3, 1, 2).flatten(0, 1), labels.flatten(0, 1))

    def _labels(self, angles: Tensor) -> Tensor:
        """(place, direction). A line hears only the angle from its axis, so that is its label for a raised source."""
        array, azimuths = self.network.array, angles[:, 0]
        if array.is_line:
            along = unit_vector(azimuths - array.axis_azimuth, angles[:, 1])[:, 0]
            azimuths = array.axis_azimuth + along.acos().rad2deg()
        nearest = angle_between(azimuths[:, None], self.network.azimuths).argmin(1)
        return torch.eye(len(self.network.azimuths))[nearest]
