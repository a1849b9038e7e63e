"""Raw samples, as sound cards give and take them: interleaved and little-endian."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

# The bytes in a sample, and how many of its low ones count. Floats have none.
ENCODINGS = {"s16": (2, 2), "s24-in-3": (3, 3), "s24-in-4": (4, 3), "s32": (4, 4), "f32": (4, 0)}


class PcmFormat:
    def __init__(self, encoding: str, channels: int) -> None:
        (self.width, self.used), self.channels = ENCODINGS[encoding], channels

    def decode(self, data: bytes) -> tuple[Tensor, bytes]:
        """The whole samples in `data` as float32 (channel, time), and the bytes that are left over."""
        size = len(data) - len(data) % (self.width * self.channels)
        slots = np.frombuffer(data, np.uint8, size).reshape(-1, self.width)
        if self.used:
            samples = np.pad(slots[:, : self.used], ((0, 0), (4 - self.used, 0))).view("<i4").astype(np.float32) / 2**31
        else:
            samples = slots.view("<f4").copy()
        return torch.from_numpy(samples.reshape(-1, self.channels).T), data[size:]

    def encode(self, samples: Tensor) -> bytes:
        """Mono `samples` (time,)."""
        if not self.used:
            return samples.numpy().astype("<f4").tobytes()
        full_scale = 2.0 ** (8 * self.used - 1)
        integers = (samples.double() * full_scale).round().clamp(-full_scale, full_scale - 1).numpy().astype("<i4")
        return integers.view(np.uint8).reshape(-1, 4)[:, : self.width].tobytes()
