"""Floats that change between calls, as a LoRA's strength does.

Dynamo makes such a float an input once it has seen a second value. PyTorch would then compute with it in its own way.
So only a product with a tensor is kept, which eager computes in fp32. For any other use, the frame is traced again with
its floats as constants.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._guards import TracingContext
from torch.fx import GraphModule, Node

from ..runtime.device import DTYPES
from .tracing.graphs import example, inputs_of

_PRODUCTS = (operator.mul, torch.mul, "mul")


def are_only_factors(graph: GraphModule, traced: Sequence[Node]) -> bool:
    """Whether that holds for each float among its inputs. `traced` also has the nodes that only a branch has used."""
    floats, numbers = _floats(graph), [node for node in traced if isinstance(example(node), torch.SymFloat)]
    if any(node.target == "item" for node in numbers) and any(node.target != "item" for node in numbers):
        return False  # SymPy would simplify a guard on its arithmetic, and round differently
    return all(
        all(_other_factor(user, item) is not None for user in item.users)
        and len({example(_other_factor(user, item)).device for user in item.users}) <= 1  # type: ignore[arg-type]
        for _, item in floats
    )


def make_tensors(graph: GraphModule, inputs: list[Any]) -> dict[int, torch.device]:
    """Give the graph and its example inputs each float as an fp32 tensor. Returns their positions and devices."""
    found, placeholders = {}, inputs_of(graph)
    for given, item in _floats(graph):
        for product in list(item.users):
            x = _other_factor(product, item)
            assert x is not None
            with example(x).fake_mode, graph.graph.inserting_before(product):
                given.meta["example_value"] = torch.empty((), dtype=torch.float32, device=example(x).device)
                wide = _added(graph, "float", x)
                narrow = _added(graph, "to", _added(graph, "mul", wide, given), example(product).dtype)
            product.replace_all_uses_with(narrow)
            graph.graph.erase_node(product)
            found[position := placeholders.index(given)] = example(x).device
            inputs[position] = TracingContext.get().fake_mode.from_tensor(example(given))  # type: ignore[union-attr]
        graph.graph.erase_node(item)
    graph.recompile()
    return found


def as_tensors(inputs: Sequence[Any], strengths: dict[int, torch.device]) -> tuple[Any, ...]:
    """Dynamo hands each over as a tensor on the CPU. Most layers have the same, and then share one on the device."""
    given, made = list(inputs), dict[tuple[str, torch.device], Tensor]()
    for i, device in strengths.items():
        if (key := (given[i].item().hex(), device)) not in made:
            made[key] = torch.full((), given[i].float().item(), dtype=torch.float32, device=device)
        given[i] = made[key]
    return tuple(given)


def _floats(graph: GraphModule) -> list[tuple[Node, Node]]:
    """Each input that stands for one, with the node that reads it."""
    given = [node for node in inputs_of(graph) if getattr(node.meta.get("grapharg"), "pass_arg_as_tensor", False)]
    return [(node, user) for node in given for user in node.users if isinstance(example(user), (torch.SymFloat, float))]


def _other_factor(product: Node, item: Node) -> Node | None:
    others = [x for x in product.args if x is not item]
    if product.target not in _PRODUCTS or product.kwargs or len(others) != 1 or not isinstance(x := others[0], Node):
        return None
    return x if hasattr(t := example(x), "fake_mode") and t.dtype in DTYPES else None


def _added(graph: GraphModule, method: str, x: Node, *args: Any) -> Node:
    node = graph.graph.call_method(method, (x, *args))
    values = [example(a) if isinstance(a, Node) else a for a in args]
    node.meta.update(stack_trace=x.meta.get("stack_trace"), example_value=getattr(example(x), method)(*values))
    return node
