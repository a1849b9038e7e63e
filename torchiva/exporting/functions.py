"""A function of tensors as an ONNX model."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import onnx
import torch
from torch import Tensor

from torchiva.core.branches import when
from torchiva.core.replacement import replacing
from torchiva.exporting import arithmetic, complex_numbers, indexing, numerics, products, reductions
from torchiva.exporting.graph import to_model
from torchiva.exporting.tracing import COMPLEX_RULES, REAL_RULES, branched, traced_input, value
from torchiva.primitives import whitening
from torchiva.primitives.packed import solve_packed

REAL_RULES.update(arithmetic.RULES | indexing.RULES | products.RULES | reductions.RULES)
COMPLEX_RULES.update(complex_numbers.RULES | numerics.RULES)
REPLACEMENTS: dict[Callable, Callable] = {
    when: branched,
    whitening: numerics.whitening,
    solve_packed: numerics.solve_packed,
}


def export_function(function: Callable[..., Mapping[str, Tensor]], **examples: Tensor) -> onnx.ModelProto:
    """`function` takes real tensors like `examples`, by name, and returns real tensors by name. No shape may vary."""
    with torch.inference_mode(), replacing(REPLACEMENTS):
        inputs = {name: traced_input(name, example.clone()) for name, example in examples.items()}
        nodes = [value(tensor).node for tensor in inputs.values()]
        return to_model(nodes, {name: value(tensor).plain() for name, tensor in function(**inputs).items()})
