"""The pass that runs convolutions channels-last.

A convolution's bias becomes a step of its own, which Inductor fuses with what follows. Whether cuDNN gives eager's
bits on channels-last data is tried when the operator runs, by `ops/convolution`.
"""

from __future__ import annotations

import functools
import math
import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from ...dispatch.graph_operators import graph_operator
from ...ops.convolution.functions import convolve_channels_last
from ...ops.convolution.operands import FORMATS, Geometry
from ...runtime.cache import MOST_ENTRIES
from ...runtime.device import DTYPES
from ...runtime.layout import Memory, channels_last
from .allow_list import has_cuda_arithmetic
from .nodes import arguments, aten, call, calls, eager_arguments, keep_strides, replace, sizes, strides, value

_ONE_ROW = {"stride": 1, "padding": 0, "dilation": 1, "output_padding": 0}  # each option, across a map of one row


def as_two_dimensional(graph: Graph) -> None:
    """PyTorch runs a 1-D convolution as a 2-D one, on a contiguous map of one row."""
    for node in calls(graph, aten.convolution.default):
        a = arguments(node)
        if value(node).ndim == 3 and has_cuda_arithmetic(value(node).device) and _is_served(node):
            if not value(x := a["input"]).is_contiguous():
                x = call(node, aten.clone.default, x, memory_format=torch.contiguous_format)
            x, weight = (call(node, aten.unsqueeze.default, t, 2) for t in (x, a["weight"]))
            stride, padding, dilation, more = ([first, *a[name]] for name, first in _ONE_ROW.items())
            flat = call(
                node, node.target, x, weight, a["bias"], stride, padding, dilation, a["transposed"], more, a["groups"]
            )
            replace(node, call(node, aten.squeeze.dim, flat, 2))
    graph.eliminate_dead_code()


def run_channels_last(graph: Graph) -> None:
    for node in list(filter(can_convolve, graph.nodes)):
        a, was_last = arguments(node), was_channels_last(node)
        x, weight, rank = a["input"], a["weight"], value(node).ndim
        if strides(x) != channels_last(sizes(x)):
            x = _copy_channels_last(node, x)
        last = weight if value(weight).is_contiguous(memory_format=FORMATS[rank]) else _copy_channels_last(node, weight)
        stride, padding, dilation, more = (list(a[name]) * (rank - 2 if len(a[name]) == 1 else 1) for name in _ONE_ROW)
        geometry = stride, padding, dilation, a["groups"], more if a["transposed"] else None
        both = keep_strides(call(node, _CONVOLVE, x, weight, last, a["bias"], *geometry, was_last))
        y = call(node, operator.getitem, both, 0)
        replace(node, y if a["bias"] is None else call(node, aten.add.Tensor, y, call(node, operator.getitem, both, 1)))
    graph.eliminate_dead_code()


def _copy_channels_last(before: Node, x: Node) -> Node:
    """All convolutions of x share it."""
    made = [user for user in x.users if user.meta.get("channels_last")]
    copy = made[0] if made else call(before, aten.clone.default, x, memory_format=FORMATS[value(x).ndim])
    copy.meta["channels_last"] = True
    return copy


def can_convolve(node: Node) -> bool:
    return node.target is aten.convolution.default and was_channels_last(node) is not None and _is_served(node)


def _is_served(node: Node) -> bool:
    """Not in a graph that saves its input for a backward, which would need eager's layout as well.

    Nor if it is depthwise: PyTorch has a kernel of its own for that, whose bits cuDNN's do not have.
    """
    a = arguments(node)
    saved = any(user.op == "output" for user in a["input"].users)
    plain = all(isinstance(n, int) for n in (a["groups"], *(n for name in _ONE_ROW for n in a[name])))
    return plain and not saved and (a["groups"] == 1 or a["groups"] != sizes(a["input"])[1])


def was_channels_last(node: Node) -> bool | None:
    """Of its first operand in eager. None unless that is a feature map for the kernels, in one of the usual layouts."""
    seen = eager_arguments(node)[0][0]
    if seen.ndim not in FORMATS or seen.dtype not in DTYPES or not has_cuda_arithmetic(seen.device):
        return None
    shape = sizes(seen)
    usual = {tuple(math.prod(shape[d + 1 :]) for d in range(len(shape))): False, channels_last(shape): True}
    return usual.get(strides(seen)) if len(usual) == 2 and 0 not in shape else None


def eager_layout(x: Tensor, was_last: bool) -> Memory:
    return _layout(tuple(x.shape), x.dtype, was_last)


@functools.lru_cache(maxsize=MOST_ENTRIES)
def _layout(shape: tuple[int, ...], dtype: torch.dtype, is_last: bool) -> Memory:
    return Memory(shape, channels_last(shape), dtype) if is_last else Memory.dense(shape, dtype)


def new_map(like: Tensor, last: bool) -> Tensor:
    return torch.empty_like(like, memory_format=FORMATS[like.ndim] if last else torch.contiguous_format)


def _convolve(x: Tensor, weight: Tensor, last: Tensor, bias: Tensor | None, *options: Any) -> tuple[Tensor, Tensor]:
    """The result, and what is still to be added to it: the bias, or -0.0 where eager's own call had to add that."""
    stride, padding, dilation, groups, more, was_last = options
    geometry = Geometry(tuple(stride), tuple(padding), tuple(dilation), groups, more and tuple(more))
    y, left = convolve_channels_last(x, weight, last, bias, geometry, eager_layout(x, was_last))
    if bias is None:
        return y, y.new_empty(_per_channel(y))
    return y, y.new_full(_per_channel(y), -0.0) if left is None else left.clone()


def _allocate_convolved(x: Tensor, weight: Tensor, last: Tensor, bias: Any, *options: Any) -> tuple[Tensor, Tensor]:
    *shapes, groups, more, _ = options
    y = aten.convolution(x, weight, None, *shapes, more is not None, more or [0] * (x.ndim - 2), groups)
    return new_map(y, last=True), y.new_empty(_per_channel(y))


def _per_channel(y: Tensor) -> tuple[int, ...]:
    return y.shape[1], *[1] * (y.ndim - 2)


_CONVOLVE = graph_operator(
    "convolve(Tensor x, Tensor weight, Tensor last_weight, Tensor? bias, int[] stride, int[] padding, int[] dilation,"
    " int groups, int[]? output_padding, bool was_last) -> (Tensor, Tensor)",
    _convolve,
    _allocate_convolved,
    direct=True,
)
