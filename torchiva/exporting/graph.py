"""ONNX operators as a graph of nodes. Writing it drops the unused and the repeated ones, and forms the branches."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import count, groupby, takewhile
from typing import Any

import onnx
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import Tensor

OPSET = 18
TYPES = {torch.float32: TensorProto.FLOAT, torch.int64: TensorProto.INT64, torch.bool: TensorProto.BOOL}

Scope = tuple[tuple[int, str], ...]  # the branches around a node, from the outside in: a group of choices, and a side
SIDES = "then_branch", "else_branch"

_serials = count()


@dataclass(eq=False)
class Node:
    """One result of an ONNX operator, or of one of these:

    | `op` | Is |
    |---|---|
    | `Input` | the graph's input of this `name` |
    | `Constant` | the tensor `value` |
    | `Choice` | its second input if the first is true, or else its third. Those of one `group` become one `If` |
    """

    op: str
    inputs: tuple[Node, ...]
    shape: tuple[int, ...]
    dtype: torch.dtype
    attributes: dict[str, Any] = field(default_factory=dict)
    serial: int = field(default_factory=lambda: next(_serials))

    @property
    def name(self) -> str:
        return self.attributes["name"] if self.op == "Input" else f"t{self.serial}"

    def renew(self) -> None:
        """Count it as made just now. Nothing may use it yet."""
        self.serial = next(_serials)


def constant(values: Tensor | Sequence[int]) -> Node:
    tensor = values.detach() if isinstance(values, Tensor) else torch.tensor(values, dtype=torch.int64)
    tensor = tensor.to(stored_type(tensor.dtype))
    return Node("Constant", (), tuple(tensor.shape), tensor.dtype, {"value": tensor})


def stored_type(dtype: torch.dtype) -> torch.dtype:
    """The file holds three types of number."""
    return torch.float32 if dtype.is_floating_point else dtype if dtype == torch.bool else torch.int64


def to_model(inputs: Sequence[Node], outputs: dict[str, Node]) -> onnx.ModelProto:
    nodes, results = _distinct(_needed(outputs.values()), outputs.values())
    bodies = _bodies(nodes, results)
    copies = [helper.make_node("Identity", [node.name], [name]) for name, node in zip(outputs, results, strict=True)]
    graph = helper.make_graph(
        [*_written(bodies, ()), *copies],
        "step",
        [_described(node.name, node) for node in inputs],
        [_described(name, node) for name, node in outputs.items()],
        [
            numpy_helper.from_array(node.attributes["value"].numpy(), node.name)
            for node in nodes
            if node.op == "Constant"
        ],
    )
    return helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", OPSET)])


def _needed(outputs: Iterable[Node]) -> list[Node]:
    """All that the outputs depend on, in the order in which it was made."""
    seen, waiting = set[Node](), list(outputs)
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            waiting += node.inputs
    return sorted(seen, key=lambda node: node.serial)


def _distinct(nodes: list[Node], outputs: Iterable[Node]) -> tuple[list[Node], list[Node]]:
    """The first of each set of like nodes, with its inputs turned to such firsts, and those that are the outputs."""
    firsts: dict[Hashable, Node] = {}
    first_of: dict[Node, Node] = {}
    for node in nodes:
        node.inputs = tuple(first_of[each] for each in node.inputs)
        settings = node.attributes["value"].numpy().tobytes() if node.op == "Constant" else repr(node.attributes)
        first_of[node] = firsts.setdefault((node.op, node.inputs, node.shape, node.dtype, settings), node)
    return list(firsts.values()), [first_of[node] for node in outputs]


def _bodies(nodes: list[Node], outputs: list[Node]) -> dict[Scope, list[list[Node]]]:
    """Put each operator in the innermost branch that holds all its users. A group of choices is one operator."""
    uses: dict[Node, list[Scope]] = defaultdict(list, {node: [()] for node in outputs})
    bodies: dict[Scope, list[list[Node]]] = defaultdict(list)
    computed = (node for node in reversed(nodes) if node.inputs)
    for _, members in groupby(computed, lambda node: node.attributes["group"] if node.op == "Choice" else node):
        group = list(members)
        levels = zip(*(scope for node in group for scope in uses[node]), strict=False)
        scope = tuple(level[0] for level in takewhile(lambda level: len(set(level)) == 1, levels))
        bodies[scope].append(group)
        for node in group:
            for place, source in enumerate(node.inputs):
                is_branch = node.op == "Choice" and place > 0
                uses[source].append((*scope, (node.attributes["group"], SIDES[place - 1])) if is_branch else scope)
    return bodies


def _written(bodies: dict[Scope, list[list[Node]]], scope: Scope) -> list[onnx.NodeProto]:
    written = []
    for group in reversed(bodies[scope]):
        first, names = group[0], [node.name for node in group]
        inputs, attributes = [node.name for node in first.inputs], dict(first.attributes)
        if first.op == "Choice":
            branches: dict[str, Any] = {side: _branch(bodies, scope, group, side) for side in SIDES}
            written.append(helper.make_node("If", inputs[:1], names, **branches))
            continue
        if first.op == "TopK":  # each node is one of its two results
            names.insert(1 - attributes.pop("result"), f"{first.name}_unused")
        written.append(helper.make_node(first.op, inputs, names, **attributes))
    return written


def _branch(bodies: dict[Scope, list[list[Node]]], outer: Scope, choices: list[Node], side: str) -> onnx.GraphProto:
    scope = (*outer, (choices[0].attributes["group"], side))
    nodes, outputs = _written(bodies, scope), []
    made_here = {node for group in bodies[scope] for node in group}
    for choice in choices:
        source = choice.inputs[1 + SIDES.index(side)]
        name = source.name if source in made_here else f"{choice.name}_{side}"
        if source not in made_here:
            nodes.append(helper.make_node("Identity", [source.name], [name]))
        made_here.discard(source)
        outputs.append(_described(name, source))
    return helper.make_graph(nodes, side, [], outputs)


def _described(name: str, node: Node) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, TYPES[node.dtype], node.shape)
