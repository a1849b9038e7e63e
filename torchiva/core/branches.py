"""Work that only some items of a batch need, and only now and then."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from torch import Tensor
from torch.utils._pytree import tree_map

from torchiva.core.checks import either, is_readable
from torchiva.core.replacement import replaceable

Tree = TypeVar("Tree")


@replaceable
def when(flags: Tensor, compute: Callable[..., Tree], inputs: tuple, otherwise: Tree) -> Tree:
    """`compute(*inputs)` for the items whose `flags` (batch,) are set, and `otherwise` for the rest.

    On a CPU, where looking is free, only those items are computed. So all that `compute` knows of an item must be in
    `inputs`. Those and the results are trees of tensors with the batch first. In `otherwise`, the batch may be 1.
    """
    if not (flags.is_cpu and is_readable(flags)):
        return without_looking(flags, compute, inputs, otherwise)
    chosen = flags.tolist()
    if not any(chosen):
        return otherwise
    if all(chosen):
        return compute(*inputs)
    rows = flags.nonzero()[:, 0]

    def merged(rest: Tensor, computed: Tensor) -> Tensor:
        return rest.to(computed.dtype).expand(len(flags), *rest.shape[1:]).index_copy(0, rows, computed)

    return tree_map(merged, otherwise, compute(*items(inputs, rows)))


def without_looking(flags: Tensor, compute: Callable[..., Tree], inputs: tuple, otherwise: Tree) -> Tree:
    """`when` on a GPU, which would have to stop to show its flags."""
    return either(flags, compute(*inputs), otherwise)


def items(tree: Tree, rows: Tensor) -> Tree:
    """The `rows` (count,) of the batch, from each tensor in `tree`."""
    return tree_map(lambda part: part.index_select(0, rows), tree)
