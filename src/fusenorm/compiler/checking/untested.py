"""On a GPU that the tests have not run on, a graph is also compared on activations that show a lost rounding.

fusenorm's own kernels are each compared with their twin (`dispatch/twin.py`). Inductor's have no twin but the graph.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.utils._pytree import tree_leaves

from ...dispatch import samples
from ...dispatch.selfcheck import Random
from ...dispatch.twin import is_doubted
from ...runtime.device import DTYPES
from ...runtime.layout import Memory
from ..tracing.graphs import all_nodes, devices_of, example

# On a GPU these assert on their input's range, and a failed assertion ends the process's use of it.
_ASSERTING = ("bernoulli", "binary_cross_entropy", "multinomial", "normal", "poisson")


def revealing_inputs(graph: GraphModule, inputs: Sequence[Any], kept: Collection[int]) -> Iterator[list[Any]]:
    """Inputs with new values in each float tensor but those at `kept`. There are none if that is not safe."""
    for device in filter(is_doubted, devices_of(graph)):
        if all(map(_takes_any_floats, all_nodes(graph))):
            for kind in (samples.few_values, samples.normal):
                draw = kind(Random(device))
                yield [t if i in kept else _redrawn(t, draw, device) for i, t in enumerate(inputs)]


def _takes_any_floats(node: Node) -> bool:
    """An integer that is computed from floats may be an index. Another library's operator may make one inside."""
    if getattr(node.target, "__module__", "").startswith("torch._ops") and not str(node.target).startswith("aten."):
        return False
    given = [t for source in node.all_input_nodes for t in tree_leaves(example(source)) if isinstance(t, Tensor)]
    results = [t for t in tree_leaves(example(node)) if isinstance(t, Tensor)]
    stays_float = not any(map(_is_float, given)) or all(map(_is_float, results))
    return stays_float and not str(getattr(node.target, "__name__", node.target)).startswith(_ASSERTING)


def _is_float(t: Tensor) -> bool:
    return t.is_floating_point() or t.is_complex()


def _redrawn(t: Any, draw: samples.Draw, device: torch.device) -> Any:
    if type(t) is not Tensor or t.device != device or t.dtype not in DTYPES or not t.numel():
        return t
    return samples.drawn(Memory.of(t), draw).requires_grad_(t.requires_grad)
