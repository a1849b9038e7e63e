"""Frames of white noise from two directions at once (Chakrabarty and Habets, 2017)."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from torchiva.geometry import angle_between, unit_vector
from torchiva.localization.cnn import PhaseMapCNN
from torchiva.simulation.noise import white_noise

from .bank import Responses, RoomBank

SAMPLES = 8192  # of looped noise for each place
FRAMES = 8  # that are kept of it


class Frames(NamedTuple):
    """`phases` (frame, mic, freq), and `labels` (frame, direction) with a 1 for each of the two sources."""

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
        """Pair the room's places, and shuffle each pair's frames separately in each bin."""
        order = rng.permutation(len(room.taps))
        sources = torch.fft.rfft(white_noise(rng, len(order), 1, SAMPLES))
        heard = torch.fft.irfft(sources * torch.fft.rfft(room.taps[order], SAMPLES))
        heard = heard[..., : (FRAMES + 1) * self.network.stft.hop]
        noise = white_noise(rng, *heard.shape) * heard.std((1, 2), keepdim=True) * 10 ** (-rng.uniform(0, 30) / 20)
        hop = self.network.stft.hop
        phases = self.network.stft.analyze(*(heard + noise).tensor_split([hop], -1)[::-1])[0].angle()
        joined = torch.cat([phases[0::2], phases[1::2]], -1)
        shuffle = torch.from_numpy(rng.random(joined[:, :1].shape, np.float32)).argsort(-1)
        labels = self._labels(room.angles[order])
        return Frames(
            joined.take_along_dim(shuffle, -1).permute(0, 3, 1, 2).flatten(0, 1),
            labels[0::2].maximum(labels[1::2]).repeat_interleave(2 * FRAMES, 0),
        )

    def _labels(self, angles: Tensor) -> Tensor:
        """(place, direction). A line hears only the angle from its axis, so that is its label for a raised source."""
        array, azimuths = self.network.array, angles[:, 0]
        if array.is_line:
            along = unit_vector(azimuths - array.axis_azimuth, angles[:, 1])[:, 0]
            azimuths = array.axis_azimuth + along.acos().rad2deg()
        nearest = angle_between(azimuths[:, None], self.network.azimuths).argmin(1)
        return torch.eye(len(self.network.azimuths))[nearest]
