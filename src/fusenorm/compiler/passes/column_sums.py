"""The pass that sums a product over rows without storing it, as the gradients of weights and modulations need."""

from __future__ import annotations

import math

from torch.fx import Graph, Node

from ...ops.column_sum.functions import OPERATOR
from ...runtime.device import DTYPES
from .allow_list import elementwise, has_cuda_arithmetic, is_overridden, is_widening
from .nodes import (
    arguments,
    aten,
    call,
    calls,
    eager_arguments,
    is_tensor,
    keep_strides,
    memory_order,
    replace,
    sizes,
    value,
)

_NARROWEST = 32


def fuse_column_sums(graph: Graph) -> None:
    for node in calls(graph, aten.sum.dim_IntList):
        if (summed := _summed_rows(node)) is None:
            continue
        terms = arguments(node)["self"]
        factors, scaled = _factors(terms, summed[1])
        if factors != [terms]:
            total = keep_strides(call(node, OPERATOR, factors, *summed, value(scaled).dtype, value(terms).dtype))
            replace(
                node, total if arguments(node)["keepdim"] else call(node, aten.squeeze.dims, total, [*range(*summed)])
            )
    graph.eliminate_dead_code()


def _summed_rows(node: Node) -> tuple[int, int] | None:
    """The first dimension that is summed and the one after the last, if PyTorch's order is known."""
    a, x = arguments(node), eager_arguments(node)[0][0]
    if not a["dim"] or a["dtype"] or x.dtype not in DTYPES or not _is_contiguous(x) or 0 in sizes(x) or not x.ndim:
        return None
    dims = sorted(d % x.ndim for d in a["dim"])
    first, end, shape = dims[0], dims[-1] + 1, sizes(x)
    width = math.prod(shape[end:])
    is_usual = len(dims) == end - first and isinstance(width, int) and width >= _NARROWEST and not width % 4
    is_usual = is_usual and math.prod(shape[first:end]) != 1
    return (first, end) if is_usual and has_cuda_arithmetic(x.device) and not is_overridden(node, x.device) else None


def _factors(terms: Node, end: int) -> tuple[list[Node], Node]:
    """As many of `ColumnOperands` as can be read in place of the terms, and the node of the second factor."""
    shape = sizes(terms)
    whole, column = shape, (*shape[:end], *[1] * len(shape[end:]))
    if len(terms.users) > 1 or not (pair := _operands(terms, "mul", whole, whole)):
        narrow = _narrowest(terms)
        return [narrow if _is_contiguous(narrow) else terms], terms
    for x, y in (pair, pair[::-1]):
        use = elementwise(y)
        rounded = use.operands[0] if use and use.op == "cast" and is_tensor(use.operands[0]) else y
        if (rounded is y or value(rounded).dtype.itemsize == 4) and (inner := _operands(rounded, "mul", whole, column)):
            centred = _operands(inner[0], "sub", whole, column) if value(inner[0]).dtype.itemsize == 4 else None
            return [x, centred[0], inner[1], centred[1]] if centred else [x, *inner], y
    return [*pair], terms


def _operands(node: Node, op: str, first: tuple[int, ...], second: tuple[int, ...]) -> tuple[Node, Node] | None:
    """If it is this entry, and they are contiguous and have these shapes. A product's may come in either order."""
    if (use := elementwise(node)) is None or use.op != op or not all(map(is_tensor, use.operands)):
        return None
    a, b = map(_narrowest, use.operands)
    a, b = (b, a) if op == "mul" and sizes(a) != first else (a, b)
    return (a, b) if (sizes(a), sizes(b)) == (first, second) and _is_contiguous(a) and _is_contiguous(b) else None


def _narrowest(node: Node) -> Node:
    return node.all_input_nodes[0] if is_widening(node) else node


def _is_contiguous(x: Node) -> bool:
    return memory_order(x) == tuple(range(value(x).ndim))
