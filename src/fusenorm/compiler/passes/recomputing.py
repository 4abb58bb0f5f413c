"""The pass over a joint graph, ahead of its partition into a forward and a backward.

The backward computes again what is cheaper so than saved. PyTorch's partitioner would not, since it takes the norms for
kernels that nothing can fuse with.
"""

from __future__ import annotations

import torch
from torch.fx import Graph, Node

from .allow_list import is_widening
from .nodes import arguments, aten, call, calls, dependents, results, sizes, value, viewed
from .reductions import reduction


def recompute(graph: Graph) -> None:
    backward = dependents(node for node in graph.find_nodes(op="placeholder") if "tangents" in str(node.target))
    backward.discard(graph.output_node())
    for norm in filter(reduction, calls(graph, aten.native_layer_norm.default)):
        if norm not in backward:
            _recompute_normalised(norm, backward)
            _recompute_widened(arguments(norm)["input"], backward)


def _recompute_normalised(norm: Node, backward: set[Node]) -> None:
    """The gradient of a modulation's scale reads it. The backward has the input and its statistics anyway."""
    y, mean, rstd = map(results(norm).get, range(3))
    if y is None or mean is None or rstd is None or arguments(norm)["weight"] is not None:
        return
    for product in [user for user in y.users if user in backward and _is_summed_product(user)]:
        backward.add(centred := call(product, aten.sub.Tensor, arguments(norm)["input"], mean))
        again = call(product, aten.mul.Tensor, centred, rstd)
        if value(y).dtype != torch.float32:
            again = call(product, aten._to_copy.default, again, dtype=value(y).dtype)
        product.replace_input_with(y, again)


def _recompute_widened(x: Node, backward: set[Node]) -> None:
    """Not an input of the graph, which would have to be copied in case the user writes to it."""
    readers = backward.intersection(x.users)
    if readers and is_widening(x) and viewed(narrow := x.all_input_nodes[0]).op != "placeholder":
        # Under another name, or the partitioner would merge it with the forward's.
        again = call(min(readers), torch.ops.prims.convert_element_type.default, narrow, value(x).dtype)
        for reader in readers:
            reader.replace_input_with(x, again)


def _is_summed_product(node: Node) -> bool:
    """A sum hides the sign of a zero, in which PyTorch's kernels for a norm differ."""
    is_summed = all(user.target is aten.sum.dim_IntList for user in node.users)
    return node.target is aten.mul.Tensor and is_summed and len({sizes(x) for x in node.all_input_nodes}) == 1
