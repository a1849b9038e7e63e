"""Raw samples, as sound cards give and take them: interleaved and little-endian."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

ENCODINGS = {"s16": ("<i2", 2.0**15), "s32": ("<i4", 2.0**31), "f32": ("<f4", 1.0)}  # with their full scales


class PcmFormat:
    def __init__(self, encoding: str, channels: int) -> None:
        code, self.full_scale = ENCODINGS[encoding]
        self.dtype, self.channels = np.dtype(code), channels

    def decode(self, data: bytes) -> tuple[Tensor, bytes]:
        """The whole samples in `data` as float32 (channel, time), and the bytes that are left over."""
        count = len(data) // (self.dtype.itemsize * self.channels) * self.channels
        samples = np.frombuffer(data, self.dtype, count).astype(np.float32) / np.float32(self.full_scale)
        return torch.from_numpy(samples.reshape(-1, self.channels).T), data[count * self.dtype.itemsize :]

    def would_clip(self, samples: Tensor) -> bool:
        return self.dtype.kind == "i" and bool((samples.abs() > 1).any())

    def encode(self, samples: Tensor) -> bytes:
        """Mono `samples` (time,)."""
        scaled = samples.double() * self.full_scale
        if self.dtype.kind == "i":
            scaled = scaled.round().clamp(-self.full_scale, self.full_scale - 1)
        return scaled.numpy().astype(self.dtype).tobytes()
