"""The pass that replaces each region by a call of the chain operator."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch.fx import Graph, Node

from ...ops.chain.functions import OPERATOR
from ...ops.chain.launch import WIDEST_TRANSPOSED, is_transposed
from ...ops.chain.operands import MOST_OPERANDS, strides_by_axis
from ...ops.chain.program import Chain, Loop, Result, Step, Store, name_of
from ...ops.chain.program import Frame as NumberedFrame
from .frames import Frame, flat, size_of
from .nodes import arguments, aten, call, is_tensor, memory_order, replace, sort, strides, value
from .reductions import reduction
from .region import VIEW, Region


class Unfit(Exception):
    """The chain operator cannot compute this region."""


def fuse_chains(graph: Graph) -> None:
    for node in list(graph.nodes):
        if node.users and (use := reduction(node)):
            region = Region(use.operands[0])
            region.add_reduction(node, use, region.whole)
            region.grow_up(node)
            region.grow_down()
            region.trim()
            emit(region)
    graph.eliminate_dead_code()


def emit(region: Region) -> list[Node]:
    """Replace the region, if the operator can take it. Returns the nodes of its results."""
    try:
        program = _Program(region, outputs := outputs_of(region))
    except Unfit:
        return []
    last = max(region.members)
    operands = [_with_contiguous_rows(last, x) if strided else x for x, strided in program.operands]
    node = call(last, OPERATOR, program.chain.text, operands)
    results = [call(last, operator.getitem, node, i) for i in range(len(outputs))]
    for output, result in zip(outputs, results, strict=True):
        replace(output, result)
    for member in sorted(region.members, reverse=True):
        if not member.users:
            last.graph.erase_node(member)
    sort(node.graph)
    return results


def outputs_of(region: Region) -> list[Node]:
    """The members that other nodes read. A view stays in the graph, unless it is written into a concatenation."""

    def is_view(node: Node) -> bool:
        return region.members[node][0].op in (VIEW, "side") and node.target is not operator.getitem

    read: dict[Node, list[Node]] = {}
    for node in sorted(region.members):
        if any(user not in region.members for user in node.users):
            base = node
            while is_view(base):
                base = region.members[base][0].operands[0]
            read.setdefault(base, []).append(node)
    return [
        views[0] if len(views) == 1 and region.members[views[0]][0].op == VIEW and _is_concatenated(views[0]) else base
        for base, views in read.items()
    ]


class _Program:
    """A region as a `Chain` of one loop. Each operand comes with whether its rows must be made contiguous first."""

    def __init__(self, region: Region, outputs: list[Node]) -> None:
        self._region, self._axes = region, flat(region.whole)
        self._steps: dict[Step, int] = {}
        self._values: dict[Node, int] = {}
        self.operands: list[tuple[Node, bool]] = []
        stores = tuple(Store(self._step(x), i, self._numbered(region.frame(x))) for i, x in enumerate(outputs))
        known = tuple(axis.size if isinstance(axis.size, int) else None for axis in self._axes)
        side = None if region.side is None else self._axes.index(region.side)
        loop = Loop(known, len(region.leading), side, tuple(self._steps), stores)
        shapes = [[2] * value(x).ndim for x, _ in self.operands]  # any sizes will do, to see which axes they tell
        if not outputs or len(self.operands) > MOST_OPERANDS or None in loop.resolved(shapes):
            raise Unfit
        if any(not set(region.leading) <= set(flat(region.frame(x))) for x in outputs):
            raise Unfit
        self.chain = Chain((loop,), tuple(Result(name_of(value(x).dtype), self._order(x)) for x in outputs))

    def _step(self, node: Node) -> int:
        if node not in self._values:
            use, _ = self._region.members[node]
            if use.op == VIEW:
                self._values[node] = self._step(use.operands[0])
            else:
                dtype = (value(node) if is_tensor(node) else value(node)[0]).dtype
                args = tuple(self._operand(node, x, dtype) for x in use.operands)
                self._values[node] = self._number_of(use.op, args, dtype, use.detail)
        return self._values[node]

    def _operand(self, node: Node, x: Any, dtype: torch.dtype) -> int:
        if not isinstance(x, Node):
            return self._number_of("number", (), dtype if x in (0, 1) else torch.float32, x.hex())
        if self._region.members[node][0].op in ("side", "join", "statistic"):
            return self._step(x)
        frame = self._region.operand_frame(node, x)
        if x in self._region.members:
            if self._region.frame(x) != frame:
                raise Unfit
            return self._step(x)
        steps = self._strides(x, frame)
        own = [steps[self._axes.index(axis)] for axis in self._region.inner if axis in flat(frame)]
        is_narrow = size_of(self._region.inner) <= WIDEST_TRANSPOSED and len(own) == len(self._region.inner)
        is_read_across = is_narrow and is_transposed(steps, len(self._region.leading))
        is_strided = bool(own) and own[-1] not in (0, 1) and not is_read_across
        operand = x, is_strided or not all(isinstance(step, int) for step in own)
        if operand not in self.operands:
            self.operands.append(operand)
        return self._number_of("load", (), value(x).dtype, (self.operands.index(operand), self._numbered(frame)))

    def _number_of(self, op: str, args: tuple[int, ...], dtype: torch.dtype, detail: Any) -> int:
        return self._steps.setdefault(Step(op, args, name_of(dtype), detail), len(self._steps))

    def _numbered(self, frame: Frame) -> NumberedFrame:
        return tuple(tuple(map(self._axes.index, axes)) for axes in frame)

    def _strides(self, x: Node, frame: Frame) -> list[Any]:
        return strides_by_axis(self._numbered(frame), strides(x), [axis.size for axis in self._axes])

    def _order(self, x: Node) -> tuple[int, ...]:
        """Eager's layout if its rows are contiguous, so that its reader needs no copy."""
        frame, order = self._region.frame(x), memory_order(x)
        inner = tuple(axis for axis in flat(frame) if axis in self._region.inner)
        in_memory = flat(tuple(frame[d] for d in order or ()))
        return order if order and in_memory[len(in_memory) - len(inner) :] == inner else tuple(range(len(frame)))


def _with_contiguous_rows(before: Node, x: Node) -> Node:
    """Inductor makes the copy, in the pass that computes x if there is one. All chains share it."""
    made = [user for user in x.users if user.meta.get("contiguous_rows")]
    copy = made[0] if made else call(before, aten.clone.default, x, memory_format=torch.contiguous_format)
    copy.meta["contiguous_rows"] = True
    return copy


def _is_concatenated(node: Node) -> bool:
    user = next(iter(node.users))
    along_rows = user.target is aten.cat.default and arguments(user)["dim"] % value(user).ndim < value(user).ndim - 1
    return len(node.users) == 1 and along_rows
