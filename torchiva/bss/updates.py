"""The ways to lower AuxIVA's auxiliary function.

Each takes `filters` (batch, freq, source, mic), the weighted `covariances` (source, batch, freq, mic, mic) and the
block, and returns new filters.
"""

from __future__ import annotations

from itertools import combinations

import torch
from torch import Tensor

from torchiva.bss.block import Block
from torchiva.bss.scaling import mixing_vectors
from torchiva.primitives import matmul, solve
from torchiva.primitives.composites import normalize


def iterative_projection(filters: Tensor, covariances: Tensor, block: Block) -> Tensor:
    """For each source, `w = V^-1 a` with `w^H V w = 1`, where `a` is its column of the mixing matrix (Ono, 2011)."""
    each, mixing, filters = covariances.unbind(), {}, filters.clone()
    for source in _order(len(each), block):
        mixing[source] = mixing_vectors(filters, block.mixture, source)
        filters = filters.clone() if torch.is_grad_enabled() else filters  # the backward pass needs the old ones
        filters.narrow(-2, source, 1).copy_(solve(each[source], mixing[source]).mH)
    # No filter's scale changes the others' updates, so all are scaled at once, by w^H V w = w^H a.
    columns = torch.stack([mixing[source] for source in sorted(mixing)], -3)
    return normalize(filters.unsqueeze(-2), columns, True).squeeze(-2)


def pairwise_projection(filters: Tensor, covariances: Tensor, block: Block) -> Tensor:
    """Every two sources at once, from a 2 x 2 generalized eigenproblem (Ono, 2012 and 2018)."""
    if block.rate is not None:
        raise ValueError("ip2 may exchange outputs at any step, so it cannot run online: use ip or iss")
    for pair in combinations(_order(len(covariances), block), 2):
        mixing = mixing_vectors(filters, block.mixture)
        columns = torch.stack([mixing[..., source] for source in pair], -1).expand(2, -1, -1, -1, -1)
        bases = solve(torch.stack([covariances[source] for source in pair]), columns)
        reduced = matmul(bases.mH, columns)
        first = _principal_vector(solve(reduced[1], reduced[0]))
        upper, lower = matmul(reduced[1], first).conj().unbind(-2)
        second = torch.stack([-lower, upper], -2)
        vectors = torch.stack([first, second * second.detach().abs().amax(-2, keepdim=True).reciprocal()])
        rows = matmul(bases, vectors).mH * matmul(vectors.mH, matmul(reduced, vectors)).real.abs().rsqrt()
        filters = filters.clone()
        filters[..., pair[0], :], filters[..., pair[1], :] = rows[..., 0, :]
    return filters


def source_steering(filters: Tensor, covariances: Tensor, block: Block) -> Tensor:
    """Take a multiple of each output in turn from all of them, with no inverse (Scheibler and Ono, 2020)."""
    rows = filters.movedim(2, 0)[..., None, :].contiguous()
    for source in range(len(rows)):
        column = rows[source].mH.resolve_conj().expand(len(rows), -1, -1, -1, -1).contiguous()
        weighted = matmul(covariances, column)
        power = matmul(column.mH, weighted).real.abs()
        steps = matmul(rows, weighted) * power.reciprocal()
        steps[source] = 1 - power[source].rsqrt()
        rows = rows - matmul(steps, column.mH)
    return rows[..., 0, :].movedim(0, 2)


def _order(count: int, block: Block) -> range:
    """The filters updated first take the weakest directions, so with a pilot, source 0 goes last."""
    return range(count)[:: 1 if block.pilot is None else -1]


def _principal_vector(matrices: Tensor) -> Tensor:
    """The eigenvector (..., 2, 1) for the larger real eigenvalue of (..., 2, 2).

    A tie, as from a lone source, or a diagonal matrix, as from a dead channel, gives the first axis.
    """
    (a, b), (c, d) = (row.unbind(-1) for row in matrices.unbind(-2))
    scale = (a + d).real.abs().reciprocal()
    half, b, c, tie = (a - d) * (scale / 2), b * scale, c * scale, 3 * torch.finfo(a.dtype).eps ** 0.5
    upright = (half.real >= -tie) | (c == 0)  # of its two forms, the one in which nothing cancels
    one = torch.ones_like(c)
    shrink = (((half * half + b * c).real.abs() + tie**2).sqrt() + half.where(half.real >= 0, -half)).reciprocal()
    return torch.stack([one.where(upright, b * shrink), (c * shrink).where(upright, one)], -1)[..., None]


UPDATES = {"ip": iterative_projection, "ip2": pairwise_projection, "iss": source_steering}
