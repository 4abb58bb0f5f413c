"""Chains on both sides of a concatenation of tokens, as where a text stream joins an image stream before attention."""

from __future__ import annotations

import itertools
import operator
from typing import Any

from torch.fx import Graph, Node, map_arg

from ...ops.chain.functions import OPERATOR
from ...ops.chain.operands import MOST_OPERANDS
from ...ops.chain.program import Chain, Loop, Result, chain_of
from .allow_list import Use, elementwise
from .chains import emit, outputs_of
from .frames import Axis, Frame
from .nodes import (
    arguments,
    aten,
    call,
    calls,
    dependents,
    holds_up_a_draw,
    memory_order,
    replace,
    results,
    size_at,
    sizes,
    sort,
    value,
)
from .reductions import reduction
from .region import Region
from .spellings import is_normalised


def rotate_before_concatenating(graph: Graph) -> None:
    """rope(cat(a, b)) becomes cat(rope(a), rope(b)), so that each RoPE can join the norm that comes before it."""
    for node, parts, dim in _concatenations(graph):
        if not any(map(is_normalised, parts)) or not isinstance(sizes(node)[-1], int):
            continue
        region = Region(node)
        region.add(node, Use("load", ()), region.whole)
        region.grow_down(up=False)
        outputs, tokens = outputs_of(region), region.whole[dim][0]
        steps = [member for member in sorted(region.members) if outputs and node < member <= outputs[0]]
        if region.side is None or len(outputs) > 1 or outputs == [node] or any(map(reduction, steps)):
            continue
        if all((tokens,) in region.frame(member) for member in steps):
            root, bounds = outputs[0], list[Any]([0])
            for part in parts:
                terms = bounds[-1], size_at(root, part, dim)
                known = all(isinstance(term, int) for term in terms)
                bounds.append(sum(terms) if known else call(root, operator.add, *terms))
            spans = zip(parts, itertools.pairwise(bounds), strict=True)
            pieces = [_for_some_tokens(region, steps, {node: part}, tokens, *span) for part, span in spans]
            replace(root, call(root, aten.cat.default, pieces, region.frame(root).index((tokens,))))
    graph.eliminate_dead_code()


def write_into_concatenations(graph: Graph) -> None:
    """cat(chain(a), chain(b)) becomes one chain, whose loops each write their part of the result."""
    for node, parts, dim in _concatenations(graph):
        order = memory_order(node)
        if not any(map(_chain_of, parts)) or len(set(parts)) < len(parts) or not order or order[-1] != len(order) - 1:
            continue
        for part in parts:
            if _chain_of(part) is None:
                node.replace_input_with(part, copy := call(node, aten.clone.default, part))
                if use := elementwise(copy):
                    region = Region(copy)
                    region.add(copy, use, region.whole)
                    emit(region)
        parts = arguments(node)["tensors"]
        sources: list[Any] = [_chain_of(part) for part in parts]
        if None in sources or len(set(sources)) < len(sources) or sum(len(s.args[1]) for s in sources) > MOST_OPERANDS:
            continue
        waiting = dependents(sources) | set(sources)
        if all(waiting.isdisjoint(source.all_input_nodes) for source in sources) and not holds_up_a_draw(waiting, node):
            _merge(node, parts, sources, Result(chain_of(sources[0].args[0]).results[parts[0].args[1]][0], order, dim))
    graph.eliminate_dead_code()


def _concatenations(graph: Graph) -> list[tuple[Node, list[Node], int]]:
    """Those along any dimension but the last, of two or more tensors of the result's dtype and rank."""
    found = []
    for node in calls(graph, aten.cat.default):
        parts, rank = arguments(node)["tensors"], value(node).ndim
        alike = all((value(p).dtype, value(p).ndim) == (value(node).dtype, rank) and 0 not in sizes(p) for p in parts)
        if len(parts) > 1 and alike and (dim := arguments(node)["dim"] % rank) < rank - 1:
            found.append((node, list(parts), dim))
    return found


def _for_some_tokens(
    region: Region, steps: list[Node], copies: dict[Node, Node], tokens: Axis, start: Any, end: Any
) -> Node:
    """Copies of the steps, for the tokens from `start` to `end`. Returns that of the last."""
    root = steps[-1]

    def argument(step: Node, x: Node) -> Node:
        if x in copies or not elementwise(step):
            return copies.get(x, x)
        frame: Frame = region.operand_frame(step, x)
        return call(root, aten.slice.Tensor, x, frame.index((tokens,)), start, end) if (tokens,) in frame else x

    for step in steps:
        args: Any = map_arg(step.args, lambda x, step=step: argument(step, x))  # type: ignore[misc]
        if step.target in (aten.view.default, aten.reshape.default, aten._unsafe_view.default):
            given, frame = args[1], region.frame(step)
            shape = [known if isinstance(known, int) else own for known, own in zip(sizes(step), given, strict=True)]
            shape[frame.index((tokens,))] = -1
            copies[step] = call(root, aten.reshape.default, args[0], shape)
        else:
            copies[step] = call(root, step.target, *args, **step.kwargs)
    return copies[root]


def _chain_of(part: Node) -> Node | None:
    """The chain that writes this whole tensor, for one reader."""
    source: Any = part.args[0] if part.target is operator.getitem else None
    if source is None or source.target is not OPERATOR or len(part.users) > 1:
        return None
    return source if len(chain_of(source.args[0]).loops) == 1 else None


def _merge(node: Node, parts: list[Node], sources: list[Any], whole: Result) -> None:
    loops: list[Loop] = []
    operands: list[Node] = []
    layouts, replaced = [whole], [node]
    for part, source in zip(parts, sources, strict=True):
        (loop,), own = chain_of(source.args[0])
        numbers = {}
        for i, result in results(source).items():
            numbers[i] = 0 if result is part else len(layouts)
            if result is not part:
                layouts.append(own[i])
                replaced.append(result)
        steps = [
            s._replace(detail=(s.detail[0] + len(operands), s.detail[1])) if s.op == "load" else s for s in loop.steps
        ]
        stores = [store._replace(result=numbers[store.result]) for store in loop.stores if store.result in numbers]
        loops.append(loop._replace(steps=tuple(steps), stores=tuple(stores)))
        operands += source.args[1]
    merged = call(node, OPERATOR, Chain(tuple(loops), tuple(layouts)).text, operands)
    for i, old in enumerate(replaced):
        replace(old, call(node, operator.getitem, merged, i))
    sort(node.graph)
