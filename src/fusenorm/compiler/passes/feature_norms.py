"""The passes that give GroupNorm and the norms over channels to fusenorm's kernels, each with what follows it."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node

from ...dispatch.graph_operators import graph_operator
from ...ops.channel.functions import channel_norm_into
from ...ops.convolution.operands import FORMATS
from ...ops.group.functions import group_norm_into
from ...runtime.device import DTYPES
from .allow_list import elementwise, has_cuda_arithmetic, is_widening
from .convolutions import can_convolve, eager_layout, new_map, was_channels_last
from .nodes import (
    arguments,
    aten,
    call,
    calls,
    eager_arguments,
    is_tensor,
    keep_strides,
    replace,
    results,
    sizes,
    symbolic,
    value,
)

_MOST_TERMS = 2


class _Epilogue(NamedTuple):
    last: Node
    steps: list[str]  # see `ops/pointwise/operands.py`
    terms: list[Node]


def fuse_feature_norms(graph: Graph) -> None:
    for node in calls(graph, aten.native_group_norm.default):
        _group_norm(node)
    for node in calls(graph, aten.linalg_vector_norm.default, aten.mean.dim):
        _channel_norm(node)
    graph.eliminate_dead_code()


def _group_norm(node: Node) -> None:
    a = arguments(node)
    x, parameters = a["input"], [t for t in (a["weight"], a["bias"]) if t is not None]
    if results(node).keys() != {0} or value(x).dtype not in DTYPES or not has_cuda_arithmetic(value(x).device):
        return
    seen = eager_arguments(node)[0][0]  # its layout and its alignment can each decide the order
    if any(value(t).dtype != value(x).dtype for t in parameters) or symbolic(seen.storage_offset()) != 0:
        return
    if not (seen.is_contiguous() or was_channels_last(node)):
        return
    last, steps, terms = _epilogue(results(node)[0])
    layout = torch.contiguous_format if seen.is_contiguous() else FORMATS[seen.ndim]
    if not value(x).is_contiguous(memory_format=layout):
        x = call(last, aten.clone.default, x, memory_format=layout)
    ends_last = all(map(can_convolve, last.users)) or (seen.ndim in FORMATS and not value(last).is_contiguous())
    options = ";".join(steps), ends_last, a["weight"], a["bias"], a["group"], a["eps"]
    replace(last, keep_strides(call(last, _GROUPS, x, terms, *options)))


def _channel_norm(node: Node) -> None:
    """x / max(|x|, eps), or x * rsqrt(mean(x * x) + eps), over dimension 1. The second must be in fp32."""
    a = arguments(node)
    if a["dim"] != [1] or not a["keepdim"] or a["dtype"]:
        return
    if (rounded := value(node).dtype != torch.float32) and node.target is aten.mean.dim:
        return
    after: tuple[str, ...]
    if node.target is aten.mean.dim:
        kind, source, after = "rms", _operand_of(a["self"], "square"), ("add", "rsqrt", "mul")
    else:
        kind, source, after = "l2_rounded" if rounded else "l2", a["self"] if a["ord"] == 2 else None, ("clamp", "div")
    if source is None or (was_last := was_channels_last(node)) is None:
        return
    uses = []
    end: Node | None = node
    for op in after:
        end = _only_user(end)
        end = _only_user(end) if end is not None and end.target is aten.expand.default else end
        if end is None or (use := elementwise(end)) is None or use.op != op:
            return
        uses.append(use)
    x, (eps, *bounds) = _narrow(source), uses[0].operands[1:]
    if _narrow(uses[-1].operands[0]) is not x or not isinstance(eps, float) or bounds not in ([], [float("inf")]):
        return
    if value(x).dtype != value(node).dtype:
        end = _only_user(end)
        if end is None or not _operand_of(end, "cast") or value(end).dtype != value(x).dtype:
            return
    assert end is not None
    last, steps, terms = _epilogue(end)
    replace(last, call(last, _CHANNELS, x, terms, ";".join(steps), True, kind, eps, was_last))


def _epilogue(node: Node) -> _Epilogue:
    """The steps after a norm that its kernel can take: SiLU, and adding or multiplying by numbers or per channel."""
    steps, terms, shape = list[str](), list[Node](), sizes(node)
    while (user := _only_user(node)) and (use := elementwise(user)) and use.operands[0] is node:
        other = use.operands[-1]
        if (value(user).dtype, sizes(user)) != (value(node).dtype, shape) or use.op not in ("silu", "add", "mul"):
            break
        if use.op != "silu" and is_tensor(other):
            per_channel = sizes(other)[::-1] in ((*[1] * (len(shape) - 2), shape[1], *ones) for ones in ((), (1,)))
            if len(terms) == _MOST_TERMS or not per_channel or value(other).dtype != value(node).dtype:
                break
            terms.append(other)
        steps.append(use.op if is_tensor(other) else f"{use.op} {other!r}")
        node = user
    return _Epilogue(node, steps, terms)


def _only_user(node: Node | None) -> Node | None:
    return next(iter(node.users)) if node is not None and len(node.users) == 1 else None


def _operand_of(node: Node, op: str) -> Node | None:
    return use.operands[0] if (use := elementwise(node)) and use.op == op else None


def _narrow(node: Any) -> Any:
    return node.all_input_nodes[0] if is_tensor(node) and is_widening(node) else node


def _steps(text: str) -> tuple[str, ...]:
    return tuple(filter(None, text.split(";")))


def _normalise_groups(x: Tensor, terms: list[Tensor], steps: str, last: bool, *norm: Any) -> Tensor:
    weight, bias, groups, eps = norm
    return group_norm_into(new_map(x, last), x, groups, weight, bias, eps, _steps(steps), terms)


def _normalise_channels(x: Tensor, terms: list[Tensor], steps: str, last: bool, *norm: Any) -> Tensor:
    kind, eps, was_last = norm
    addends, seen = (x, None, None, None), eager_layout(x, was_last).strides
    return channel_norm_into(new_map(x, last), addends, kind, eps, _steps(steps), terms, seen)


def _allocate(x: Tensor, terms: list[Tensor], steps: str, last: bool, *norm: Any) -> Tensor:
    return new_map(x, last)


_SHARED = "Tensor x, Tensor[] terms, str steps, bool channels_last"
_GROUPS = graph_operator(
    f"normalise_groups({_SHARED}, Tensor? weight, Tensor? bias, int groups, float eps) -> Tensor",
    _normalise_groups,
    _allocate,
)
_CHANNELS = graph_operator(
    f"normalise_channels({_SHARED}, str kind, float eps, bool was_last) -> Tensor", _normalise_channels, _allocate
)
