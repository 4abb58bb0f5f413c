"""The reductions that a chain may take: those whose order in ATen is known, or cannot matter."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Graph, Node

from ...dispatch.tiling import MOST_HELD
from ...eager.orders import MANY_ROWS, NoKernelOrder, order_of
from ...ops.chain.program import NORM_BACKWARDS, ORDERS
from ...ops.chain.trial import norm_backward_check, softmax_backward_check
from ...runtime.device import DTYPES
from .allow_list import Use, entry_of, has_cuda_arithmetic, is_magnitude, is_overridden, is_plain
from .nodes import RESHAPES, arguments, aten, call, calls, keep_strides, memory_order, sizes, strides, value
from .verdicts import verdict

_NORM_BACKWARDS: dict[Any, str] = {
    aten.native_layer_norm_backward.default: "layer_norm_backward",
    aten._fused_rms_norm_backward.default: "rms_norm_backward",
}
_WIDEST_IN_A_WARP = 1024  # of a softmax from fp16 to fp32, and of a backward. PyTorch has other kernels for wider ones


def reduction(node: Node) -> Use | None:
    """A norm, a softmax or their backward, a mean, sum or greatest magnitude over the last dimension."""
    if node.target in (aten.native_layer_norm.default, aten._fused_rms_norm.default):
        use = _norm("layer_norm" if node.target is aten.native_layer_norm.default else "rms_norm", arguments(node))
    elif node.target in _NORM_BACKWARDS:
        use = _norm_backward(_NORM_BACKWARDS[node.target], arguments(node))
    elif node.target is aten._softmax_backward_data.default:
        use = _softmax_backward(arguments(node))
    elif node.target in (aten.mean.dim, aten.sum.dim_IntList, aten.amax.default):
        use = _plain_reduction(node.target.overloadpacket.__name__, arguments(node))  # type: ignore[union-attr]
    elif node.target in (aten._softmax.default, aten._log_softmax.default, aten._safe_softmax.default):
        use = _softmax(node.target.overloadpacket.__name__[1:], arguments(node))  # type: ignore[union-attr]
    else:
        return None
    if use is None or value(x := use.operands[0]).dtype not in DTYPES or not has_cuda_arithmetic(value(x).device):
        return None
    if is_overridden(node, value(x).device):
        return None
    if not isinstance(width := sizes(x)[-1], int) or not 4 <= width <= MOST_HELD or 0 in sizes(x):
        return None
    try:
        if use.op in ORDERS:
            order_of(ORDERS[use.op], width, MANY_ROWS)
    except NoKernelOrder:
        return None
    if use.op in NORM_BACKWARDS:
        check = norm_backward_check(use.op, width, value(x).dtype, arguments(node)["weight"] is not None)
    elif use.op == "softmax_backward":
        check = softmax_backward_check(width, value(x).dtype)
    else:
        return use
    return use if verdict(check, value(x).device) else None


def split_norm_backwards(graph: Graph) -> None:
    """ATen has one kernel for x's gradient and another for the weights'. Only the first can join a chain."""
    for node in calls(graph, *_NORM_BACKWARDS):
        operands, (of_x, *of_weights) = node.args[:-1], arguments(node)["output_mask"]
        if of_x and any(of_weights) and has_cuda_arithmetic(value(operands[0]).device):
            own = keep_strides(call(node, node.target, *operands, [True, *[False] * len(of_weights)]))
            for user in [user for user in node.users if user.args[1] == 0]:
                user.replace_input_with(node, own)
            node.update_arg(len(operands), [False, *of_weights])
            node.meta["val"] = None, *value(node)[1:]
            keep_strides(node)


def _norm_backward(op: str, a: dict[str, Any]) -> Use | None:
    rows, weight = (a["grad_out"], a["input"]), [a["weight"]] * (a["weight"] is not None)
    statistics = [a[name] for name in ("mean", "rstd") if name in a]
    is_usual = len(a["normalized_shape"]) == 1 and len({value(t).dtype for t in (*rows, *weight)}) == 1
    is_usual = is_usual and all(value(t).dtype == torch.float32 and value(t).ndim > 1 for t in statistics)
    return Use(op, (*rows, *statistics, *weight)) if is_usual and not any(a["output_mask"][1:]) else None


def _norm(op: str, a: dict[str, Any]) -> Use | None:
    x, weight, bias = a["input"], a["weight"], a.get("bias")
    given = [t for t in (x, weight, bias) if t is not None]
    if len(a["normalized_shape"]) != 1 or (weight is None and bias is not None):
        return None
    eps = torch.finfo(torch.float32).eps if a["eps"] is None else a["eps"]
    return Use(op, tuple(given), eps) if len({value(t).dtype for t in given}) == 1 and is_plain(eps) else None


def _softmax(op: str, a: dict[str, Any]) -> Use | None:
    x = a["self"]
    if value(x).ndim < 2 or a["dim"] not in (-1, value(x).ndim - 1) or a.get("dtype"):
        return None
    return Use(op, (x,)) if not a.get("half_to_float") or _fits_a_warp(x) else None


def _softmax_backward(a: dict[str, Any]) -> Use | None:
    gradient, y = a["grad_output"], a["output"]
    is_usual = value(y).ndim > 1 and a["dim"] in (-1, value(y).ndim - 1) and _fits_a_warp(y)
    is_usual = is_usual and value(gradient).dtype == value(y).dtype == a["input_dtype"]
    return Use("softmax_backward", (gradient, y)) if is_usual else None


def _fits_a_warp(x: Node) -> bool:
    return isinstance(width := sizes(x)[-1], int) and width <= _WIDEST_IN_A_WARP


def _plain_reduction(op: str, a: dict[str, Any]) -> Use | None:
    x, dims = a["self"], a["dim"]
    if not dims or not value(x).ndim or [d % value(x).ndim for d in dims] != [value(x).ndim - 1]:
        return None
    if op == "amax":
        return Use(op, (x,)) if is_magnitude(x) and not _joins_channels(x) else None
    known = value(x).dtype == torch.float32 and a["dtype"] is None and memory_order(x) and strides(x)[-1] == 1
    return Use(op, (x,)) if known else None


def _joins_channels(x: Any) -> bool:
    """Whether it is made from a concatenation of channels. A chain would need that in memory, and Inductor does not."""
    while x.target in RESHAPES or ((use := entry_of(x)) and len(use.operands) == 1):
        x = x.all_input_nodes[0]
    return x.target is aten.cat.default and arguments(x)["dim"] in (-1, value(x).ndim - 1) and sizes(x)[-1] != 2
