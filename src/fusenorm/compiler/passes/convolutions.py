"""The pass that runs convolutions channels-last.

A convolution's bias becomes a step of its own, which Inductor fuses with what follows. Whether cuDNN gives eager's
bits on channels-last data is tried when the operator runs, by `ops/convolution`.
"""

from __future__ import annotations

import math
import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from ...dispatch.graph_operators import graph_operator
from ...ops.convolution.functions import convolve_channels_last
from ...ops.convolution.operands import FORMATS, Geometry
from ...runtime.device import DTYPES
from ...runtime.layout import Memory, channels_last
from .allow_list import has_cuda_arithmetic
from .nodes import arguments, aten, call, eager_arguments, replace, sizes, strides, value


def run_channels_last(graph: Graph) -> None:
    for node in list(filter(can_convolve, graph.nodes)):
        a, was_last = arguments(node), was_channels_last(node)
        x, rank = a["input"], value(node).ndim
        if strides(x) != channels_last(sizes(x)):
            x = call(node, aten.clone.default, x, memory_format=FORMATS[rank])
        geometry = [list(a[name]) * (rank - 2 if len(a[name]) == 1 else 1) for name in Geometry._fields]
        both = call(node, _CONVOLVE, x, a["weight"], a["bias"], *geometry, was_last)
        y = call(node, operator.getitem, both, 0)
        replace(node, y if a["bias"] is None else call(node, aten.add.Tensor, y, call(node, operator.getitem, both, 1)))
    graph.eliminate_dead_code()


def can_convolve(node: Node) -> bool:
    """Not in a graph that saves its operands for a backward, which would need eager's layout as well."""
    if node.target is not aten.convolution.default or was_channels_last(node) is None:
        return False
    a = arguments(node)
    saved = any(user.op == "output" for x in (a["input"], a["weight"]) for user in x.users)
    plain = all(isinstance(n, int) for name in Geometry._fields for n in a[name])
    return plain and not saved and not a["transposed"] and a["groups"] == 1


def was_channels_last(node: Node) -> bool | None:
    """Of its first operand in eager. None unless that is a feature map for the kernels, in one of the usual layouts."""
    seen = eager_arguments(node)[0][0]
    if seen.ndim not in FORMATS or seen.dtype not in DTYPES or not has_cuda_arithmetic(seen.device):
        return None
    shape = sizes(seen)
    usual = {tuple(math.prod(shape[d + 1 :]) for d in range(len(shape))): False, channels_last(shape): True}
    return usual.get(strides(seen)) if len(usual) == 2 and 0 not in shape else None


def eager_layout(x: Tensor, was_last: bool) -> Memory:
    shape = tuple(x.shape)
    return Memory(shape, channels_last(shape), x.dtype) if was_last else Memory.dense(shape, x.dtype)


def new_map(like: Tensor, last: bool) -> Tensor:
    return torch.empty_like(like, memory_format=FORMATS[like.ndim] if last else torch.contiguous_format)


def _convolve(x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> tuple[Tensor, Tensor]:
    """The result, and what is still to be added to it: the bias, or -0.0 where eager's own call had to add that."""
    *geometry, was_last = options
    y, left = convolve_channels_last(x, weight, bias, Geometry(*map(tuple, geometry)), eager_layout(x, was_last))
    return y, y.new_full(_per_channel(weight), -0.0) if left is None else left.clone()


def _allocate_convolved(x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> tuple[Tensor, Tensor]:
    y = aten.convolution(x, weight, None, *options[:3], False, [0] * (x.ndim - 2), 1)
    return new_map(y, last=True), y.new_empty(_per_channel(weight))


def _per_channel(weight: Tensor) -> tuple[int, ...]:
    return len(weight), *[1] * (weight.ndim - 2)


_CONVOLVE = graph_operator(
    "convolve(Tensor x, Tensor weight, Tensor? bias, int[] stride, int[] padding, int[] dilation, bool was_last)"
    " -> (Tensor, Tensor)",
    _convolve,
    _allocate_convolved,
)
