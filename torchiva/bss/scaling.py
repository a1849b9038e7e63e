"""Mixing vectors, and the scale that they restore."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from torchiva.primitives import identity, matmul, solve


def mixing_vectors(filters: Tensor, mixture: Callable[[], Tensor], source: int | None = None) -> Tensor:
    """The columns (..., mic, source) of the mixing matrix that `filters` (..., source, mic) undo.

    With as many sources as microphones that is the inverse. With fewer, it is `C W^H (W C W^H)^-1`: the orthogonal
    constraint (Janský et al., 7), for which `mixture` gives `C`. With `source`, only that column.
    """
    wanted = identity(filters, source)
    if filters.shape[-2] == filters.shape[-1]:
        return solve(filters, wanted)
    crossed = matmul(mixture(), filters.mH)
    outputs = matmul(filters, crossed)
    if filters.shape[-2] > 1:
        outputs = outputs * (1 + 8 * torch.finfo(filters.dtype).eps * identity(filters))
    return matmul(crossed, solve(outputs, wanted))


def restore_scale(filters: Tensor, mixing: Tensor, reference: Tensor) -> Tensor:
    """Scale each filter so that its output is the source as microphone `reference` (batch,) hears it.

    This is the minimal distortion principle (Matsuoka, 2002; thesis 3.1.3). `filters` are (batch, freq, source, mic).
    """
    return filters * mixing.take_along_dim(reference[:, None, None, None], -2).mT
