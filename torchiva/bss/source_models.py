"""Source models: how much each frame counts in a source's covariance, given its power `r^2` over all bins."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from torchiva.bss.block import Block
from torchiva.bss.nmf import NMF
from torchiva.primitives import power

GAUSS_FLOOR = 1e-5  # of the mean power; without it, that model's cost falls without end by cancelling one frame

SourceModel = NMF | Callable[[Tensor], Tensor]
"""A callable maps positive power (batch, source, freq, frame) to positive weights (batch, source, freq or 1, frame)."""


def laplace(squared_norm: Tensor) -> Tensor:
    """`1 / r`, from the spherical Laplace prior (thesis 3.17 and 3.18)."""
    return squared_norm.rsqrt()


def gauss(squared_norm: Tensor) -> Tensor:
    """`1 / r^2`, from a Gaussian prior whose variance changes with time (Ono, 2012)."""
    return squared_norm.reciprocal()


def resolve(model: str | SourceModel) -> SourceModel:
    if callable(model) or isinstance(model, NMF):
        return model
    if model not in ("laplace", "gauss"):
        raise ValueError(f"expected source_model to be 'laplace', 'gauss' or a callable, or NMF(), but got {model!r}")
    return laplace if model == "laplace" else gauss


def frame_weights(model: SourceModel, filters: Tensor, block: Block, mix: tuple[float, float], match: bool) -> Tensor:
    """The model's weights for `r^2 = mix[0] sum_k |y|^2 + mix[1] |P|^2` (thesis 3.41 and 5.3).

    This is the one place where a pilot enters. With `match`, each of its bins is first brought to the output's mean
    power, so that only its course in time matters.
    """
    bands = 1 if model in (laplace, gauss) else filters.shape[1]  # these two need only the sum over bins
    squared_norm, eps = power(filters, block.planes, None, bands), torch.finfo(block.planes.dtype).eps
    mean = block.average("output", (squared_norm * block.share).sum(-1, keepdim=True))
    if (pilot := block.pilot) is not None:
        if match:
            pilot_mean = block.average("pilot", (pilot * block.share).sum(-1, keepdim=True))
            pilot = pilot / pilot_mean.where(pilot_mean > 1e-30, 1) * mean
        elif pilot.shape[2] < bands:
            pilot = pilot / bands
        squared_norm = mix[0] * squared_norm + mix[1] * pilot
    if isinstance(model, NMF):
        return model.weights(squared_norm, block)
    floor = GAUSS_FLOOR if model is gauss else 10 * eps
    weights = model(squared_norm.maximum(floor * mean + eps**2))
    if bands > 1 and weights.shape not in (squared_norm.shape, squared_norm[:, :, :1].shape):
        raise ValueError(
            f"the source model must keep the shape {tuple(squared_norm.shape)}, or give one bin, "
            f"but it gave {tuple(weights.shape)}"
        )
    return weights.to(squared_norm.dtype)
