"""Finding dead and copied channels, without moving any value to the host."""

from __future__ import annotations

import torch
from torch import Tensor

DEAD_POWER = 1e-5  # of the loudest channel's: 50 dB down
COPY_MISMATCH = 1e-5  # the share of a channel's power that an earlier channel may leave unexplained


def dead_channels(gram: Tensor) -> Tensor:
    """From the channels' inner products (batch, mic, mic), which are far quieter than the loudest: (batch, mic)."""
    power = gram.diagonal(dim1=-2, dim2=-1).real
    return power < DEAD_POWER * power.amax(-1, keepdim=True)


def copied_channels(gram: Tensor) -> Tensor:
    """(batch, mic, mic): whether channel `i` is a multiple of an earlier live channel `j`."""
    level = gram.diagonal(dim1=-2, dim2=-1).real.sqrt()
    alike = gram.abs() > (1 - COPY_MISMATCH / 2) * level[..., :, None] * level[..., None, :]
    return (alike & ~dead_channels(gram)[..., None, :]).tril(-1)


def usable_channels(gram: Tensor) -> Tensor:
    """(batch, mic): neither dead nor a copy. At least one always is."""
    return ~(dead_channels(gram) | copied_channels(gram).any(-1))


def reference_channel(gram: Tensor, preferred: int = 0) -> Tensor:
    """(batch,): `preferred`, or the channel it copies, or the first usable one if it is dead."""
    usable = usable_channels(gram)
    wanted = copied_channels(gram)[:, preferred] | (torch.arange(gram.shape[-1], device=gram.device) == preferred)
    return (usable.int() * (1 + wanted.int())).argmax(-1)
