"""Passes that give one spelling to what models write in many. None changes a bit of any value."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg

from ...ops.rope.spec import COMPLEX_FORMS
from .allow_list import complex_form, elementwise, is_widening
from .nodes import (
    END,
    RESHAPES,
    arguments,
    aten,
    call,
    calls,
    is_view,
    replace,
    results,
    size_at,
    sizes,
    strides,
    symbolic,
    value,
    viewed,
)
from .reductions import reduction


def respell(graph: Graph) -> None:
    for rewrite in (
        _pieces_as_slices, _open_slices, _casts, _idle_copies, _complex_products, _assignments, _greatest, _repeats,
        _shared_casts, _slices_of_norms,
    ):  # fmt: skip
        rewrite(graph)
        graph.eliminate_dead_code()


def is_normalised(node: Node, depth: int = 8) -> bool:
    """Whether a few views and elementwise steps lead to it from a reduction."""
    if reduction(node):
        return True
    passes = node.target in (operator.getitem, aten.permute.default, *RESHAPES) or elementwise(node)
    return bool(depth and passes) and any(is_normalised(source, depth - 1) for source in node.all_input_nodes)


def _pieces_as_slices(graph: Graph) -> None:
    for node in calls(graph, aten.split.Tensor, aten.split_with_sizes.default, aten.unbind.int):
        x, dim = node.args[0], arguments(node)["dim"]
        lengths = [piece.shape[dim] for piece in value(node)] if node.target is not aten.unbind.int else []
        if all(isinstance(n, int) for n in lengths):
            for i, piece in results(node).items():
                bounds = (sum(lengths[:i]), sum(lengths[: i + 1])) if lengths else (i,)
                replace(piece, call(piece, aten.slice.Tensor if lengths else aten.select.int, x, dim, *bounds))


def _open_slices(graph: Graph) -> None:
    """x[:] is x, and assigning to it gives what was assigned."""
    for node in calls(graph, aten.slice.Tensor, aten.slice_scatter.default):
        a = arguments(node)
        if a["start"] in (None, 0) and a["end"] in (None, END) and a["step"] == 1 and not _escapes(node):
            replace(node, a.get("src", a["self"]))


def _casts(graph: Graph) -> None:
    """What is left of `out[...] = y` once the graph is functional: a copy whose destination gives only a dtype."""
    for node in calls(graph, aten.copy.default):
        source: Any = node.args[1]
        if sizes(source) == sizes(node) and value(source).device == value(node).device:
            replace(node, call(node, aten._to_copy.default, source, dtype=value(node).dtype))


def _idle_copies(graph: Graph) -> None:
    for node in graph.nodes:
        if (source := _copied(node)) is None:
            continue
        same = strides(source) == strides(node) and symbolic(value(source).storage_offset()) == 0
        if same and viewed(source).op == "call_function" and not _escapes(node):
            replace(node, source)


def _copied(node: Node) -> Node | None:
    """The tensor whose values it only copies.

    Dropout that is off leaves a clone. A LoRA layer scales by 1, and under autocast widens its input only to narrow it.
    """
    if node.target is aten.clone.default:
        return node.all_input_nodes[0]
    if not (use := elementwise(node)):
        return None
    source: Node = use.operands[0]
    if use.op == "cast" and is_widening(source):
        source = source.all_input_nodes[0]
    elif (use.op, *use.operands[1:]) != ("mul", 1.0):
        return None
    return source if value(source).dtype == value(node).dtype else None


def _complex_products(graph: Graph) -> None:
    """RoPE with complex numbers, in the real arithmetic that PyTorch's CUDA kernel compiles to."""
    for node in calls(graph, aten.view_as_real.default):
        product: Any = node.args[0]
        if product.target is not aten.mul.Tensor or len(product.users) > 1:
            continue
        if all(_is_plain_complex(value(z)) for z in product.args) and (form := complex_form(value(node).device)):
            (a, b), (c, d) = (_parts(node, z) for z in product.args)
            minus_bd = call(node, aten.neg.default, call(node, aten.mul.Tensor, b, d))
            real = call(node, aten.addcmul.default, minus_bd, a, c)
            fused, rounded = ((a, d), (b, c)) if form == COMPLEX_FORMS[0] else ((b, c), (a, d))
            imaginary = call(node, aten.addcmul.default, call(node, aten.mul.Tensor, *rounded), *fused)
            replace(node, _stacked(node, real, imaginary))


def _assignments(graph: Graph) -> None:
    """Assigning to the even and the odd channels is a stack. Assigning to some tokens of a norm is a concatenation."""
    for node in calls(graph, aten.slice_scatter.default):
        a = arguments(node)
        base, dim = a["self"], a["dim"] % value(node).ndim
        if value(a["src"]).dtype != value(node).dtype:
            continue
        if base.target is node.target and (sides := _sides(node) | _sides(base)).keys() == {0, 1}:
            shape = [-1 if d == dim else size_at(node, sides[0], d) for d in range(dim + 1)]
            replace(node, call(node, aten.reshape.default, _stacked(node, sides[0], sides[1]), shape))
        elif a["step"] == 1 and dim < value(node).ndim - 1 and is_normalised(base):
            before = [] if a["start"] in (None, 0) else [call(node, aten.slice.Tensor, base, dim, 0, a["start"])]
            after = [] if a["end"] in (None, END) else [call(node, aten.slice.Tensor, base, dim, a["end"], END)]
            parts = [part for part in (*before, a["src"], *after) if sizes(part)[dim] != 0]
            replace(node, call(node, aten.cat.default, parts, dim))


def _greatest(graph: Graph) -> None:
    """`max` whose indices nobody reads."""
    for node in calls(graph, aten.max.dim):
        a = arguments(node)
        if results(node).keys() == {0} and a["self"].target is aten.abs.default:
            replace(results(node)[0], call(node, aten.amax.default, a["self"], [a["dim"]], a["keepdim"]))


def _repeats(graph: Graph) -> None:
    """Compute once what is computed twice, as when q, k and v each quantise the same input."""
    first: dict[str, Node] = {}
    for node in graph.nodes:
        if (is_view(node) or elementwise(node) or (reduction(node) and not results(node))) and not _escapes(node):
            key = repr((node.target, map_arg((node.args, node.kwargs), lambda source: source.name)))
            if first.setdefault(key, node) is not node:
                replace(node, first[key])


def _shared_casts(graph: Graph) -> None:
    """Give each reader of `x.float()` a cast of its own, so that no chain stores it for another."""
    for node in list(graph.nodes):
        if is_widening(node):
            for user in [user for user in list(node.users)[1:] if elementwise(user) or reduction(user)]:
                user.replace_input_with(node, call(user, node.target, *node.args, **node.kwargs))


def _slices_of_norms(graph: Graph) -> None:
    """If only slices of a fused norm's rows are read, each gets a norm of its own, which can join another chain."""
    for node in calls(graph, aten.native_layer_norm.default, aten._fused_rms_norm.default):
        x: Any = node.args[0]
        if not reduction(node) or results(node).keys() != {0} or elementwise(x):
            continue
        users, last = list(results(node)[0].users), value(x).ndim - 1
        if all(user.target is aten.slice.Tensor and arguments(user)["dim"] % (last + 1) != last for user in users):
            for user in users:
                rows = call(user, aten.slice.Tensor, x, *user.args[1:], **user.kwargs)
                replace(user, call(user, operator.getitem, call(user, node.target, rows, *node.args[1:]), 0))


def _escapes(node: Node) -> bool:
    """Whether the graph returns it or a view of it, so that it must stay a tensor of its own."""
    return any(user.op == "output" or (is_view(user) and _escapes(user)) for user in node.users)


def _is_plain_complex(z: Any) -> bool:
    return isinstance(z, torch.Tensor) and z.dtype == torch.complex64 and z.ndim > 0 and not z.is_conj()


def _parts(before: Node, z: Node) -> list[Node]:
    pairs = z.args[0] if z.target is aten.view_as_complex.default else call(before, aten.view_as_real.default, z)
    return [call(before, aten.select.int, pairs, -1, i) for i in (0, 1)]


def _stacked(before: Node, *parts: Node) -> Node:
    return call(before, aten.cat.default, [call(before, aten.unsqueeze.default, part, -1) for part in parts], -1)


def _sides(scatter: Node) -> dict[int, Node]:
    """{0: source} or {1: source} if it assigns to all even or all odd places of the last dimension."""
    a, width = arguments(scatter), sizes(scatter)[-1]
    last = a["dim"] % value(scatter).ndim == value(scatter).ndim - 1
    every_other = last and a["step"] == 2 and isinstance(width, int) and 2 * sizes(a["src"])[-1] == width
    return {a["start"] or 0: a["src"]} if every_other and a["start"] in (None, 0, 1) else {}
