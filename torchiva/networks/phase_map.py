"""The phase-map CNN (Chakrabarty and Habets, 2017; thesis 4.2.1)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torchiva.core.stft import STFT
from torchiva.geometry.array import MicArray
from torchiva.geometry.azimuths import azimuth_grid

POSITION_TOLERANCE = 1e-3  # metres
FRAMES_AT_ONCE = 64  # without gradients, so that the hidden layers stay in the cache


def phase_map_stft(sample_rate: int) -> STFT:
    """The thesis' frames, of 32 ms."""
    hop = sample_rate * 16 // 1000
    return STFT(2 * hop, hop)


class PhaseMapCNN(nn.Module):
    """Gives, for one frame's phases, the probability of a talker in each direction. It fits one array only.

    Each convolution spans two neighbouring microphones and one bin, until one microphone is left.

    Args:
        positions: Those of a `MicArray`.
        widths: Filters in each convolution, and units in each of the two dense layers. The default is the paper's.
        resolution: Degrees between directions.

    Attributes:
        azimuths: (direction,) in degrees.
        stft: The transform that it reads: frames of 32 ms.
    """

    def __init__(
        self,
        positions: Sequence[Sequence[float]] | Tensor,
        sample_rate: int = 16000,
        widths: Sequence[int] = (64, 512),
        resolution: float = 5.0,
        dropout: float = 0.5,
    ) -> None:
        super().__init__()
        self.array, self.sample_rate = MicArray(positions), sample_rate
        self.widths, self.resolution, self.dropout = tuple(widths), resolution, nn.Dropout(dropout)
        self.stft, self.azimuths = phase_map_stft(sample_rate), azimuth_grid(self.array, resolution)
        filters, units = widths
        self.pairs = nn.ModuleList(nn.Linear(2 * n, filters) for n in [1] + [filters] * (len(self.array) - 2))
        self.dense = nn.ModuleList([nn.Linear((self.stft.hop + 1) * filters, units), nn.Linear(units, units)])
        self.head = nn.Linear(units, len(self.azimuths))

    def forward(self, x: Tensor) -> Tensor:
        """A spectrogram (..., mic, freq, frame) to probabilities (..., direction, frame)."""
        if x.shape[-3:-1] != (expected := (len(self.array), self.stft.hop + 1)):
            raise ValueError(
                f"expected a spectrogram of shape (..., {expected[0]}, {expected[1]}, frame), got {x.shape}"
            )
        phases = x.movedim(-1, -3).angle()
        frames = phases.flatten(0, -3)
        logits = torch.cat([*map(self.logits, [frames] if torch.is_grad_enabled() else frames.split(FRAMES_AT_ONCE))])
        return logits.to(phases.dtype).sigmoid().unflatten(0, phases.shape[:-2]).mT

    def logits(self, phases: Tensor) -> Tensor:
        """(frame, mic, freq) in radians to (frame, direction)."""
        hidden = phases.to(self.head.weight.dtype).transpose(0, 1)[..., None]
        for layer in self.pairs:
            hidden = layer(torch.cat([hidden[:-1], hidden[1:]], -1)).relu_()
        hidden = hidden[0].flatten(1)
        for layer in self.dense:
            hidden = self.dropout(layer(hidden).relu())
        return self.head(hidden)

    def require(self, array: MicArray, sample_rate: int) -> None:
        """Refuse any array or rate but the ones that these weights were trained for."""
        if sample_rate != self.sample_rate or not self.is_same_array(self.array, array):
            raise ValueError(
                f"these weights fit only {self.array} at {self.sample_rate} Hz, but got {array} at {sample_rate} Hz: "
                "train your own with torchiva-train localizer"
            )

    @staticmethod
    def is_same_array(first: MicArray, second: MicArray) -> bool:
        ours, theirs = (each.positions - each.positions.mean(0) for each in (first, second))
        return ours.shape == theirs.shape and bool((ours - theirs).abs().max() <= POSITION_TOLERANCE)

    def settings(self) -> dict[str, Any]:
        sizes = {"widths": self.widths, "resolution": self.resolution, "dropout": self.dropout.p}
        return {"positions": self.array.positions.tolist(), "sample_rate": self.sample_rate, **sizes}
