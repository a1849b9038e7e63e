"""Transforms and factorizations in products and element-wise operators, which every ONNX runtime does quickly."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad


def rfft(out: Tensor, x: Tensor, size: int | None = None, dim: int = -1, norm: str | None = None) -> Tensor:
    """Cooley and Tukey's transform in two stages: down the columns of the samples, then along their rows."""
    size = _checked(size or x.shape[-1], x, dim, norm)
    down, twiddles, along = _stages(size)
    samples = pad(x, (0, size - x.shape[-1])).reshape(-1, *twiddles.shape)
    columns = torch.complex(down.real @ samples, down.imag @ samples) * twiddles
    return (columns @ along).mT.flatten(1)[:, : size // 2 + 1].reshape(out.shape)


def irfft(out: Tensor, x: Tensor, size: int | None = None, dim: int = -1, norm: str | None = None) -> Tensor:
    """The stages of `rfft` in reverse. Each bin but the first and the last stands for its mirror image too."""
    size = _checked(out.shape[-1], x, dim, norm)
    down, twiddles, along = (stage.conj().resolve_conj() for stage in _stages(size))
    weights = pad(torch.full((size // 2 - 1,), 2.0), (1, 1), value=1) / size
    bins = pad(x * weights, (0, along.shape[1] * len(down) - x.shape[-1]))
    columns = (bins.reshape(-1, along.shape[1], len(down)).mT @ along.T) * twiddles
    return (down.real @ columns.real - down.imag @ columns.imag).reshape(out.shape)


def _checked(size: int, x: Tensor, dim: int, norm: str | None) -> int:
    if dim % x.ndim != x.ndim - 1 or norm is not None or size % 2:
        raise NotImplementedError("only plain transforms of an even length, along the last axis, can be exported")
    return size


def _stages(size: int) -> tuple[Tensor, Tensor, Tensor]:
    """For `size` samples as (rows, width): the matrices of the two stages, and the factors between them."""
    rows = max(factor for factor in range(1, math.isqrt(size) + 1) if size % factor == 0)
    width = size // rows

    def turns(height: int, length: int, period: int) -> Tensor:
        angles = torch.arange(height, dtype=torch.float64)[:, None] * torch.arange(length) / period
        return (-2j * math.pi * angles).exp().to(torch.complex64)

    return turns(rows, rows, rows), turns(rows, width, size), turns(width, width // 2 + 1, width)


def whitening(covariances: Tensor) -> Tensor:
    """`primitives.whitening`. Gaussian elimination of `C = L D L^H` turns the identity beside it into `L^-1`."""
    size, white = covariances.shape[-1], []
    rows = torch.cat([covariances, torch.eye(size).expand(covariances.shape)], -1)
    for _ in range(size):
        pivot, top = rows[..., :1, :1].real, rows[..., :1, 1:]
        white.append(top[..., -size:] / pivot.abs().sqrt())
        rows = rows[..., 1:, 1:] - rows[..., 1:, :1] / pivot * top
    return torch.cat(white, -2)


def solve_packed(matrices: Tensor, columns: Tensor) -> Tensor:
    """`packed.solve_packed` by Gaussian elimination. What remains after each step is Hermitian, so it stays packed."""
    rows, steps = torch.cat([matrices, columns], 2), []
    for _ in range(matrices.shape[1]):
        pivot, top, side = rows[:, :1, 0], rows[:, 0, 1:], rows[:, 1:, 0]
        across, real, imag = top[:, :-2], top[:, -2:-1], top[:, -1:]
        factors = torch.complex(side + across, side - across) / (2 * pivot)
        turned = torch.cat([side, -imag, real], 1)
        rows = rows[:, 1:, 1:] - factors.real[:, :, None] * top[:, None] - factors.imag[:, :, None] * turned[:, None]
        steps.append((torch.complex(real, imag) / pivot, factors))
    solution = steps.pop()[0]
    for start, factors in reversed(steps):
        solution = torch.cat([start - (factors.conj() * solution).sum(1, keepdim=True), solution], 1)
    return torch.stack([solution.real, solution.imag], 2)


RULES: dict[str, Any] = {"fft_rfft": rfft, "fft_irfft": irfft}
