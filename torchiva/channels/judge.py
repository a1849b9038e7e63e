"""The one judge of levels, of dead and copied channels, and of the reference. It moves no value to the host."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

DEAD_POWER = 1e-5  # of the loudest channel's: 50 dB down
COPY_MISMATCH = 1e-5  # the share of a channel's power that an earlier channel may leave unexplained
SILENT_POWER = 1e-30


class Judgement(NamedTuple):
    """What to do with the channels.

    Attributes:
        usable: (..., mic), neither dead, nor a copy, nor set aside. At least one always is.
        reference: (...), the preferred microphone, or the one that it copies, or else the first usable one.
        power: (..., mic), or 1 where there is none, so that it can be divided by.
    """

    usable: Tensor
    reference: Tensor
    power: Tensor

    def of_reference(self, values: Tensor) -> Tensor:
        """Pick the reference microphone's from `values` (batch, mic, ...)."""
        return values[torch.arange(len(values), device=values.device), self.reference]


def judge(gram: Tensor, preferred: int = 0, faulty: Tensor | None = None, avoided: Tensor | None = None) -> Judgement:
    """Judge by the channels' inner products `gram` (..., mic, mic).

    Args:
        faulty: (..., mic), channels to set aside, unless that would leave none.
        avoided: (..., mic), channels that are the reference only if no other can be.
    """
    power = channel_power(gram)
    if faulty is not None:
        kept = ~faulty | faulty.all(-1, keepdim=True)
        gram = gram * (kept[..., None] & kept[..., None, :])
    copied = copied_channels(gram)
    usable = ~(dead_channels(channel_power(gram)) | copied.any(-1))
    wanted = copied[..., preferred, :] | (torch.arange(gram.shape[-1], device=gram.device) == preferred)
    merit = 1 + wanted.int() if avoided is None else 1 + wanted.int() + 2 * (~avoided).int()
    return Judgement(usable, (usable * merit).argmax(-1), power.where(power > SILENT_POWER, 1))


def inner_products(samples: Tensor) -> Tensor:
    """The mean products (..., mic, mic) of `samples` (..., mic, time), without their constant offsets."""
    centred = samples - samples.mean(-1, keepdim=True)
    return centred @ centred.mT / samples.shape[-1]


def channel_power(gram: Tensor) -> Tensor:
    return gram.diagonal(dim1=-2, dim2=-1).real


def dead_channels(power: Tensor) -> Tensor:
    """Which of `power` (..., mic) are far quieter than the loudest."""
    return power < DEAD_POWER * power.amax(-1, keepdim=True)


def copied_channels(gram: Tensor) -> Tensor:
    """(..., mic, mic): whether channel `i` is a multiple of an earlier live channel `j`."""
    power = channel_power(gram)
    level = power.sqrt()
    alike = gram.abs() > (1 - COPY_MISMATCH / 2) * level[..., :, None] * level[..., None, :]
    return (alike & ~dead_channels(power)[..., None, :]).tril(-1)
