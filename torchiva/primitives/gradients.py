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
    """With `g` the gradient: `2 w^H sum_t g x x^H` for the filters, and `2 sum_source g w w^H x` for the planes."""
    rows, of_filters, of_planes = filters.movedim(2, 0)[..., None, :], None, None  # (source, batch, freq, 1, mic)
    if wanted[0]:
        weighted = forms.covariance(planes, gradient, bands)
        of_filters = 2 * forms.matmul(rows, weighted)[..., 0, :].movedim(0, 2)
    if wanted[1]:
        of_planes = forms.weighted_product(2 * rows.mH * rows, planes, gradient, bands)
    return of_filters, of_planes


def covariance(
    forms: ModuleType, wanted: Wanted, gradient: Tensor, planes: Tensor, weights: Tensor, bands: Tensor | None
) -> Pair:
    hermitian = gradient + gradient.mH
    return (
        forms.weighted_product(hermitian, planes, weights, bands) if wanted[0] else None,
        forms.quadratic(hermitian / 2, planes, bands, weights.shape[2]) if wanted[1] else None,
    )


def solve(forms: ModuleType, wanted: Wanted, gradient: Tensor, matrices: Tensor, columns: Tensor) -> Pair:
    """For `X = A^-1 B` and its gradient G: `A^-H G` for B, and `-A^-H G X^H` for A."""
    adjoint = forms.solve(matrices.mH, gradient)
    of_matrices = -forms.matmul(adjoint, forms.solve(matrices, columns).mH) if wanted[0] else None
    return of_matrices, adjoint.sum_to_size(columns.shape) if wanted[1] else None


def matmul(forms: ModuleType, wanted: Wanted, gradient: Tensor, left: Tensor, right: Tensor) -> Pair:
    return (
        forms.matmul(gradient, right.mH) if wanted[0] else None,
        forms.matmul(left.mH, gradient) if wanted[1] else None,
    )
