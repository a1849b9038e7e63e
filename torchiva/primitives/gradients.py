"""The primitives' gradients, made of other primitives from the module `forms`.

Each function takes which of the two inputs are `wanted`, the output's `gradient`, and the primitive's own arguments.
"""

from __future__ import annotations

from types import ModuleType

from torch import Tensor

Wanted = tuple[bool, bool]
Pair = tuple[Tensor | None, Tensor | None]


def power(
    forms: ModuleType, wanted: Wanted, gradient: Tensor, filters: Tensor, planes: Tensor, bands: Tensor | None, _: int
) -> Pair:
    rows = filters.movedim(2, 0)[..., None, :]
    return (
        2 * forms.matmul(rows, forms.covariance(planes, gradient, bands))[..., 0, :].movedim(0, 2)
        if wanted[0]
        else None,
        forms.weighted_product(2 * rows.mH * rows, planes, gradient, bands) if wanted[1] else None,
    )


def covariance(
    forms: ModuleType, wanted: Wanted, gradient: Tensor, planes: Tensor, weights: Tensor, bands: Tensor | None
) -> Pair:
    hermitian = gradient + gradient.mH
    return (
        forms.weighted_product(hermitian, planes, weights, bands) if wanted[0] else None,
        forms.quadratic(hermitian / 2, planes, bands, weights.shape[2]) if wanted[1] else None,
    )


def solve(forms: ModuleType, wanted: Wanted, gradient: Tensor, matrices: Tensor, columns: Tensor) -> Pair:
    adjoint = forms.solve(matrices.mH, gradient)
    return -forms.matmul(adjoint, forms.solve(matrices, columns).mH) if wanted[0] else None, adjoint.sum_to_size(
        columns.shape
    ) if wanted[1] else None


def matmul(forms: ModuleType, wanted: Wanted, gradient: Tensor, left: Tensor, right: Tensor) -> Pair:
    return (
        forms.matmul(gradient, right.mH) if wanted[0] else None,
        forms.matmul(left.mH, gradient) if wanted[1] else None,
    )
