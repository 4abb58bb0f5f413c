"""Growing a region: the nodes around a reduction that one chain kernel can compute.

A region goes by what the nodes compute, and not by a pattern. It takes every elementwise entry, every further
reduction over the same rows, and every view that keeps the rows whole. RoPE is any way of taking the two sides of a
row's pairs apart, and of joining them again.
"""

from __future__ import annotations

import operator
from typing import Any

from torch.fx import Node

from ...ops.chain.program import BACKWARDS, ROWWISE
from .allow_list import Use, elementwise, is_widening
from .frames import Axis, Frame, flat, frame_for, leaves, of_operand, refined, reshaped, size_of
from .nodes import (
    END,
    RESHAPES,
    arguments,
    aten,
    dependents,
    holds_up_a_draw,
    is_draw,
    is_tensor,
    quotient,
    sizes,
    value,
)
from .reductions import reduction

_MOST_MEMBERS = 96
_CHEAP = ("add", "cast")  # worth repeating for each row, where the operands are smaller than the rows
VIEW = "view"  # a member that is another's value under a new frame


class Region:
    def __init__(self, x: Node) -> None:
        """The rows are those of x."""
        self.whole = frame_for(sizes(x))
        self.members: dict[Node, tuple[Use, Frame]] = {}
        self.side: Axis | None = None
        self._descending = False  # from then on, a source with other users would spoil what is known to wait

    @property
    def leading(self) -> tuple[Axis, ...]:
        return flat(self.whole[:-1])

    @property
    def inner(self) -> tuple[Axis, ...]:
        return leaves(self.whole[-1])

    def frame(self, node: Node) -> Frame:
        return refined(self.members[node][1])

    def operand_frame(self, node: Node, operand: Node) -> Frame:
        """Where a member reads one of its operands, if it is an elementwise step or a reduction."""
        use, frame = self.members[node]
        if use.op in ("mean", "sum", "amax"):
            frame = (*frame[: value(operand).ndim - 1], self.inner)
        return refined(of_operand(frame, sizes(operand)))

    def add(self, node: Node, use: Use, frame: Frame) -> None:
        self.members[node] = use, frame

    def add_reduction(self, node: Node, use: Use, frame: Frame) -> None:
        """`frame` is that of its input."""
        self.add(node, use, frame if use.op in ROWWISE else (*frame[:-1], ())[: value(node).ndim])

    def grow_up(self, node: Node) -> None:
        """Take in what computes a member's operands."""
        for operand in self.members[node][0].operands:
            if is_tensor(operand) and operand not in self.members:
                self._take_source(operand, self.operand_frame(node, operand))

    def grow_down(self, up: bool = True) -> None:
        """Take in the members' users, in the graph's order. With `up`, also what computes their other operands."""
        node, self._descending = min(self.members), True
        outside = set[Node]()  # these wait for the chain's results, so nothing that it reads may wait for them
        reached = {user for member in self.members for user in member.users}
        while reached and node.op != "output":
            if node in reached and node not in self.members:
                if is_draw(node):
                    return  # a later member would hold it up
                if outside.isdisjoint(node.all_input_nodes) and self._take_user(node):
                    if up and (elementwise(node) or self.members[node][0].op in BACKWARDS):
                        self.grow_up(node)
                else:
                    outside.add(node)
                reached.update(node.users)
            reached.discard(node)
            node = node.next

    def trim(self) -> None:
        """Give up last steps that Inductor can fuse into their readers, where that saves a store."""
        for node in sorted(self.members, reverse=True):
            if elementwise(node) and all(user not in self.members and elementwise(user) for user in node.users):
                sources = [source for source in node.all_input_nodes if source in self.members]
                stored = all(any(u is not node and u not in self.members for u in source.users) for source in sources)
                if stored or is_widening(node):
                    del self.members[node]

    def _take_source(self, node: Node, frame: Frame) -> bool:
        if node in self.members or len(self.members) >= _MOST_MEMBERS or not self._keeps_rows(frame):
            return False
        whole = len(flat(frame)) == len(flat(self.whole))
        if len(node.users) > 1 and not (whole and self._is_first_use(node)):
            return False
        if (use := elementwise(node)) and (whole or use.op in _CHEAP) and _has_rows(use):
            self.add(node, use, frame)
            self.grow_up(node)
            return True
        source: Any = node.args[0] if node.args else None
        if node.target in RESHAPES:
            seen = reshaped(frame, sizes(source))
        elif node.target is aten.permute.default:
            order = [d % len(frame) for d in arguments(node)["dims"]]
            seen = tuple(frame[order.index(d)] for d in range(len(frame)))
        else:
            return False
        self.add(node, Use(VIEW, (source,)), frame)
        if seen is None or not self._take_source(source, seen):
            del self.members[node]
        return node in self.members

    def _is_first_use(self, node: Node) -> bool:
        """Whether the region can compute it for its other users too: none of those may lead to an operand."""
        if self._descending:
            return False
        waiting = dependents([*self.members, node])
        if holds_up_a_draw(waiting, max(self.members)):
            return False
        return all(waiting.isdisjoint(member.all_input_nodes) for member in self.members)

    def _take_user(self, node: Node) -> bool:
        source: Any = node.args[0] if node.args else None
        use: Use | None
        frame: Frame | None
        if node.target is operator.getitem:  # of a norm, the only member that has several results
            frame, i = self.frame(source), node.args[1]
            is_mean = i == 1 and self.members[source][0].op == "layer_norm"
            use = Use("statistic", (source,), int(not is_mean)) if i else Use(VIEW, (source,))
            self.add(node, use, (*frame[:-1], ()) if i else frame)
        elif len(self.members) >= _MOST_MEMBERS:
            return False
        elif use := elementwise(node):
            if (frame := self._broadcast(node, use)) and self._keeps_rows(frame) and _has_rows(use):
                self.add(node, use, frame)
        elif use := reduction(node):
            x, *parameters = use.operands
            if x in self.members and self.frame(x)[-1] == self.inner and self.members.keys().isdisjoint(parameters):
                self.add_reduction(node, use, self.frame(x))
        elif node.target is aten.cat.default:
            self._take_join(node)
        elif node.target in (aten.select.int, aten.slice.Tensor):
            if source in self.members:
                self._take_side(node)
        elif node.target is aten.expand.default and source in self.members:
            self._take_expansion(node, source)
        elif node.target in (aten.permute.default, *RESHAPES) and source in self.members:
            frame = self.frame(source)
            permuted = node.target is aten.permute.default
            seen = tuple(frame[d] for d in arguments(node)["dims"]) if permuted else reshaped(frame, sizes(node))
            if seen is not None and self._keeps_rows(seen):
                self.add(node, Use(VIEW, (source,)), seen)
        return node in self.members

    def _take_expansion(self, node: Node, source: Node) -> None:
        """Of a value for each row, as in the backward of a mean. It is only read, so it is never stored."""
        frame = self.frame(source)
        is_along_rows = frame and not frame[-1] and sizes(node) == (*sizes(source)[:-1], size_of(self.inner))
        if is_along_rows and set(flat(frame)).isdisjoint(self.inner) and all(map(elementwise, node.users)):
            self.add(node, Use(VIEW, (source,)), (*frame[:-1], self.inner))

    def _broadcast(self, node: Node, use: Use) -> Frame | None:
        """The frame of an elementwise result. A dimension that only other operands have takes the axes left over."""
        shape = sizes(node)
        frames = [self.frame(t) for t in use.operands if t in self.members]
        choices = [{frame[d] for frame in frames if len(frame) >= -d and frame[d]} for d in range(-len(shape), 0)]
        if any(len(choice) > 1 for choice in choices):
            return None
        result = [next(iter(choice), ()) for choice in choices]
        free = tuple(axis for axis in self.inner if axis not in flat(tuple(result)))
        for d, size in enumerate(shape):
            if size != 1 and not result[d]:
                if quotient(size, size_of(free)) != 1:
                    return None
                result[d], free = free, ()
        return tuple(result) if len(set(axes := flat(tuple(result)))) == len(axes) else None

    def _take_side(self, node: Node) -> None:
        a = arguments(node)
        frame, size = list(self.frame(a["self"])), sizes(a["self"])[a["dim"]]
        axes = frame[a["dim"]]
        if not axes or not set(axes) <= set(self.inner):
            return
        halves: Frame | None
        if node.target is aten.select.int:
            halves, index = (axes, ()) if size == 2 else None, a["index"]
        else:
            start, end = a["start"] or 0, size if a["end"] in (None, END) else a["end"]
            if a["step"] == 1 and (start, end) in ((0, size / 2), (size / 2, size)):
                halves, index = reshaped((axes,), (2, size // 2)), int(start > 0)
            elif a["step"] == 2 and start in (0, 1) and end == size and size % 2 == 0:
                halves, index = (reshaped((axes,), (size // 2, 2)) or ())[::-1], start
            else:
                return
        if not halves or not isinstance(index, int) or self.side not in (None, side := halves[0][0]):
            return
        run = size_of(self.inner[self.inner.index(side) + 1 :])
        if run & (run - 1) == 0 and run <= 256:
            self.side, frame[a["dim"]] = side, halves[1]
            if node.target is aten.select.int:
                del frame[a["dim"]]
            self.add(node, Use("side", (a["self"],), index % 2), tuple(frame))

    def _take_join(self, node: Node) -> None:
        a = arguments(node)
        parts = a["tensors"]
        if self.side is None or len(parts) != 2 or any(part not in self.members for part in parts):
            return
        frame = list(self.frame(parts[0]))
        if frame == list(self.frame(parts[1])) and value(parts[0]).dtype == value(parts[1]).dtype:
            frame[a["dim"]] = (self.side, *frame[a["dim"]])
            if flat(tuple(frame))[-len(self.inner) :] == self.inner and self._keeps_rows(tuple(frame)):
                self.add(node, Use("join", tuple(parts)), tuple(frame))

    def _keeps_rows(self, frame: Frame) -> bool:
        """Whether the inner axes that it has come last, in order, and are all of them, all but the side, or none."""
        axes = flat(frame)
        own = tuple(axis for axis in axes if axis in self.inner)
        allowed = (), self.inner, tuple(axis for axis in self.inner if axis is not self.side)
        return own in allowed and axes[len(axes) - len(own) :] == own


def _has_rows(use: Use) -> bool:
    """A chain takes no operand without dimensions."""
    return all(value(t).ndim for t in use.operands if is_tensor(t))
