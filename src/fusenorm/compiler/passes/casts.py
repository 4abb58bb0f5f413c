"""The pass that makes many small casts in one launch, since the host takes longer over each than the GPU does.

Under autocast, a block casts each of its fp32 adapters for a matrix product, and its backward casts each gradient back.
"""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.fx import Graph, Node

from ...dispatch.graph_operators import graph_operator
from ...runtime.device import DTYPES
from .allow_list import elementwise
from .nodes import aten, call, calls, is_view, memory_order, replace, strides, symbolic, value, viewed

_PRODUCTS = (aten.mm.default, aten.addmm.default, aten.bmm.default)
_MOST_ELEMENTS = 2**19
_FEWEST = 3  # casts for which one call is quicker


def group_casts(graph: Graph) -> None:
    """Only casts that have nothing to fuse with: from an input to products, or from a product to the graph's end."""
    groups = defaultdict[tuple[object, ...], list[Node]](list)
    for node in filter(_is_small_cast, calls(graph, aten._to_copy.default)):
        x, readers = node.all_input_nodes[0], set(_readers(node)) - {graph.output_node()}
        early = x.op == "placeholder" and all(reader.target in _PRODUCTS for reader in readers)
        if early or (viewed(x).target in _PRODUCTS and set(node.users) == {graph.output_node()}):
            groups[early, value(x).device, value(x).dtype, value(node).dtype].append(node)
    for (is_early, *_, dtype), nodes in groups.items():
        if len(nodes) >= _FEWEST:
            place = min(nodes) if is_early else max(nodes)
            together = call(place, OPERATOR, [node.args[0] for node in nodes], dtype)
            for i, node in enumerate(nodes):
                replace(node, call(place, operator.getitem, together, i))
    graph.eliminate_dead_code()


def _is_small_cast(node: Node) -> bool:
    if not elementwise(node) or value(node).dtype not in DTYPES or not memory_order(node):
        return False
    size = symbolic(value(node).numel())
    return isinstance(size, int) and size <= _MOST_ELEMENTS and strides(node) == strides(node.all_input_nodes[0])


def _readers(node: Node) -> Iterator[Node]:
    for user in node.users:
        yield from _readers(user) if is_view(user) else [user]


def _allocate(tensors: list[Tensor], dtype: torch.dtype) -> list[Tensor]:
    return [torch.empty_like(t, dtype=dtype) for t in tensors]


def _casts(tensors: list[Tensor], dtype: torch.dtype) -> list[Tensor]:
    aten._foreach_copy_.default(results := _allocate(tensors, dtype), tensors)
    return results


OPERATOR = graph_operator("casts(Tensor[] tensors, ScalarType dtype) -> Tensor[]", _casts, _allocate, direct=True)
