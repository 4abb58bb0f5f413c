"""Reading and editing a graph of ATen operators, whose nodes carry fake tensors. Nothing here adds a guard."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node, map_arg

from ...runtime.generators import draws

aten: Any = torch.ops.aten
_EAGER = "fusenorm_eager"
END = 2**63 - 1  # of an open slice
RESHAPES = (
    aten.view.default, aten.reshape.default, aten._unsafe_view.default, aten.unsqueeze.default, aten.squeeze.default,
    aten.squeeze.dim, aten.squeeze.dims, aten.alias.default, aten.detach.default,
)  # fmt: skip


def value(node: Any) -> Any:
    return node.meta.get("val") if isinstance(node, Node) else node


def is_tensor(node: Any) -> bool:
    return isinstance(node, Node) and isinstance(value(node), Tensor)


def is_view(node: Node) -> bool:
    return node.target in RESHAPES or bool(getattr(node.target, "is_view", False))


def viewed(node: Node) -> Node:
    """The node whose memory it shows, through any number of views."""
    while is_view(node):
        node = node.all_input_nodes[0]
    return node


def symbolic(size: Any) -> Any:
    """An int, or a SymPy expression. Comparing two of them asks whether they are the same for every input."""
    expression = size.node.expr if isinstance(size, torch.SymInt) else size
    return int(expression) if getattr(expression, "is_Integer", False) else expression


def sizes(node: Node | Tensor) -> tuple[Any, ...]:
    return tuple(map(symbolic, value(node).shape))


def strides(node: Node | Tensor) -> tuple[Any, ...]:
    return tuple(map(symbolic, value(node).stride()))


def memory_order(node: Node) -> tuple[int, ...] | None:
    """A dense tensor's dimensions from the slowest on, or None if it has gaps or overlaps."""
    shape, steps, span = sizes(node), strides(node), 1
    order, left = [], [d for d, n in enumerate(shape) if n != 1]
    while left:
        if (d := next((d for d in left if quotient(steps[d], span) == 1), None)) is None:
            return None
        order.append(d)
        left.remove(d)
        span *= shape[d]
    moving = iter(reversed(order))
    return tuple(d if n == 1 else next(moving) for d, n in enumerate(shape))


def quotient(a: Any, b: Any) -> Any:
    """a / b, or None unless that is an integer for every input."""
    if isinstance(a, int) and isinstance(b, int):
        return a // b if b and a % b == 0 else None
    result = (a / b).cancel()
    return None if result.as_numer_denom()[1] != 1 else int(result) if result.is_Integer else result


def arguments(node: Node) -> dict[str, Any]:
    """An ATen call's arguments by name, with their defaults."""
    target: Any = node.target
    declared = target._schema.arguments
    return (
        {a.name: a.default_value for a in declared}
        | dict(zip((a.name for a in declared), node.args, strict=False))
        | dict(node.kwargs)
    )


def note_eager_arguments(graph: Graph) -> None:
    for node in graph.nodes:
        keep_strides(node)


def keep_strides(node: Node) -> Node:
    """Its operands will have the strides that they have now, whatever later takes their place."""
    node.meta[_EAGER] = map_arg((node.args, node.kwargs), value)
    return node


def eager_arguments(node: Any) -> tuple[Any, Any]:
    """A node's args and kwargs as fake tensors, with the strides that it must be given.

    They are eager's, since a product or a sum can round differently on others. A new node takes any, as a rule.
    """
    return node.meta.get(_EAGER) or map_arg((node.args, node.kwargs), value)


def calls(graph: Graph, *targets: Any) -> list[Node]:
    return [node for node in graph.nodes if node.op == "call_function" and node.target in targets]


def call(before: Node, target: Any, *args: Any, **kwargs: Any) -> Node:
    """A new node. If none of its arguments is a tensor, the graph's fake mode must be on."""
    with before.graph.inserting_before(before):
        node = before.graph.call_function(target, args, kwargs)
    _evaluate(node)
    return node


def size_at(before: Node, x: Node, dim: int) -> Any:
    """As an argument for a new node: an int, or a node that gives it.

    It asks the first tensor that has this size. Whatever asked x would have to wait for the chain that computes x.
    """
    if isinstance(size := sizes(x)[dim], int):
        return size
    first = next(node for node in before.graph.nodes if is_tensor(node) and size in sizes(node))
    return call(before, aten.sym_size.int, first, sizes(first).index(size))


def results(node: Node) -> dict[int, Node]:
    """The users that pick one result of a call that has several."""
    return {user.args[1]: user for user in node.users if user.target is operator.getitem}  # type: ignore[misc]


def replace(old: Node, new: Node) -> None:
    """The strides may differ: `inductor` gives each of ATen's kernels eager's, whatever is done here."""
    users = old.replace_all_uses_with(new, lambda user: user is not new)
    if is_tensor(old) and strides(old) != strides(new):
        _refresh_views(users)


def sort(graph: Graph) -> None:
    """Put each node after its inputs, and otherwise keep the order."""
    done, waiting = set[Node](), dict[Node, list[Node]]()
    pending, last = list(reversed(graph.nodes)), None
    while pending:
        node = pending.pop()
        if missing := [source for source in node.all_input_nodes if source not in done]:
            waiting.setdefault(missing[-1], []).append(node)
            continue
        if last is not None and last.next is not node:
            last.append(node)
        done.add(last := node)
        pending += reversed(waiting.pop(node, []))
    assert not waiting, "the graph has a cycle"


def dependents(nodes: Iterable[Node]) -> set[Node]:
    """Everything that is computed from these nodes, and is not one of them."""
    given, found = set(nodes), set[Node]()
    pending = list(given)
    while pending:
        fresh = [user for user in pending.pop().users if user not in found and user not in given]
        found.update(fresh)
        pending += fresh
    return found


def is_draw(node: Node) -> bool:
    """Whether it draws random numbers. Such nodes must stay in their order, which no edge of the graph says."""
    return hasattr(node.target, "tags") and draws(node.target, node.args, node.kwargs)


def holds_up_a_draw(waiting: Iterable[Node], place: Node) -> bool:
    """Whether one would have to move, if these nodes waited for a new one at `place`."""
    return any(is_draw(node) and node < place for node in waiting)


def _evaluate(node: Node) -> None:
    target: Any = node.target
    node.meta["val"] = target(*map_arg(node.args, value), **map_arg(node.kwargs, value))


def _refresh_views(nodes: Iterable[Node]) -> None:
    for node in nodes:
        if is_view(node) and is_tensor(node):
            if node.target in (aten.view.default, aten._unsafe_view.default):
                node.target = aten.reshape.default
            _evaluate(node)
            _refresh_views(list(node.users))
