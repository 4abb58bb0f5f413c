"""The pass that makes many casts in one launch, since the host takes longer over each than the GPU does.

A block may cast many fp32 weights for its matrix products, and cast their gradients back.
"""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from ...dispatch.graph_operators import graph_operator
from ...runtime.device import DTYPES
from .allow_list import elementwise
from .nodes import aten, call, calls, is_view, memory_order, replace, strides, symbolic, value, viewed

_UNFUSED = (
    aten.mm.default, aten.addmm.default, aten.bmm.default, aten.convolution.default, aten.convolution_backward.default,
    aten.sum.dim_IntList,
)  # fmt: skip
_MOST_ELEMENTS = 2**19  # of a cast that would otherwise be freed before the graph's end
_MOST_TOGETHER = 2**26  # elements, whose sources are all in memory at once
_FEWEST = 3  # casts for which one call is quicker


def group_casts(graph: Graph) -> None:
    """Only casts that have nothing to fuse with: from an input to ATen's kernels, or from one to the graph's end."""
    groups, end = defaultdict[tuple[object, ...], list[list[Node]]](lambda: [[]]), graph.output_node()
    for node in filter(_is_plain_cast, calls(graph, aten._to_copy.default)):
        x, readers = node.all_input_nodes[0], set(_readers(node))
        is_early = x.op == "placeholder" and all(reader.target in _UNFUSED for reader in readers - {end})
        is_late = _kernel_of(x) in _UNFUSED and set(node.users) == {end}
        if (is_early or is_late) and (end in readers or _size(node) <= _MOST_ELEMENTS):
            alike = groups[is_early, value(x).device, value(x).dtype, value(node).dtype]
            if sum(map(_size, (*alike[-1], node))) > _MOST_TOGETHER:
                alike.append([])
            alike[-1].append(node)
    for (first, *_, dtype), alike in groups.items():
        for nodes in [nodes for nodes in alike if len(nodes) >= _FEWEST]:
            place = min(nodes) if first else max(nodes)
            together = call(place, OPERATOR, [node.args[0] for node in nodes], dtype)
            for i, node in enumerate(nodes):
                replace(node, call(place, operator.getitem, together, i))
    graph.eliminate_dead_code()


def _is_plain_cast(node: Node) -> bool:
    if not elementwise(node) or value(node).dtype not in DTYPES or not memory_order(node):
        return False
    return isinstance(_size(node), int) and strides(node) == strides(node.all_input_nodes[0])


def _size(node: Node) -> Any:
    return symbolic(value(node).numel())


def _kernel_of(x: Node) -> Any:
    source = viewed(x)
    return (source.all_input_nodes[0] if source.target is operator.getitem else source).target


def _readers(node: Node) -> Iterator[Node]:
    for user in node.users:
        yield from _readers(user) if is_view(user) else [user]


def _allocate(tensors: list[Tensor], dtype: torch.dtype) -> list[Tensor]:
    return [torch.empty_like(t, dtype=dtype) for t in tensors]


def _casts(tensors: list[Tensor], dtype: torch.dtype) -> list[Tensor]:
    aten._foreach_copy_.default(results := _allocate(tensors, dtype), tensors)
    return results


OPERATOR = graph_operator("casts(Tensor[] tensors, ScalarType dtype) -> Tensor[]", _casts, _allocate, direct=True)
