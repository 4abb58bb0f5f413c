"""Steps that round nothing, as Inductor's pointwise loops: arithmetic on integers and booleans, and comparisons.

Each computes in 32 or 64 bits and then wraps to its dtype, as C++ does in PyTorch's kernels.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch._inductor import ir, lowering
from torch._inductor.virtualized import ops
from torch.fx import Node

from ...runtime.device import DTYPES
from ..passes.allow_list import INTEGERS, is_exact
from ..passes.nodes import arguments, aten, is_tensor, sizes, value


class _Width(NamedTuple):
    """Of the operands, once they are promoted."""

    dtype: torch.dtype

    @property
    def wide(self) -> torch.dtype:
        return torch.float32 if self.dtype in DTYPES else torch.int64 if self.dtype == torch.int64 else torch.int32

    @property
    def bits(self) -> int:
        return 8 * self.dtype.itemsize

    def number(self, n: float) -> Any:
        return ops.constant(float(n) if self.dtype in DTYPES else int(n), self.wide)

    def if_shift(self, amount: Any, then: Any, otherwise: int) -> Any:
        """A shift by a negative amount, or by all the bits or more, is undefined in a kernel."""
        is_defined = ops.logical_and(ops.ge(amount, self.number(0)), ops.lt(amount, self.number(self.bits)))
        return ops.where(is_defined, then, self.number(otherwise))


def _shifted_left(w: _Width, a: Any, b: Any) -> Any:
    return w.if_shift(b, ops.bitwise_left_shift(a, w.if_shift(b, b, 0)), 0)


def _shifted_right(w: _Width, a: Any, b: Any) -> Any:
    return ops.bitwise_right_shift(a, w.if_shift(b, b, w.bits - w.dtype.is_signed))


def _floored(w: _Width, a: Any, b: Any) -> Any:
    """For b > 0."""
    quotient = ops.truncdiv(a, b)
    return ops.where(ops.gt(ops.mul(quotient, b), a), ops.sub(quotient, w.number(1)), quotient)


def _inductors(name: str) -> Callable[..., Any]:
    return lambda w, *operands: getattr(ops, name)(*operands)


_COMPARISONS = {getattr(aten, name): _inductors(name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_DIVISIONS = {aten.floor_divide: _floored, aten.remainder: lambda w, a, b: ops.sub(a, ops.mul(_floored(w, a, b), b))}
_FORMULAS: dict[Any, Callable[..., Any]] = {
    **_COMPARISONS,
    **_DIVISIONS,
    **{getattr(aten, name): _inductors(name) for name in ("add", "sub", "mul", "maximum", "minimum")},
    **{getattr(aten, f"{kind}_{name}"): _inductors(f"bitwise_{name}")
       for kind in ("bitwise", "logical") for name in ("and", "or", "xor")},
    **dict.fromkeys((aten.__lshift__, aten.bitwise_left_shift), _shifted_left),
    **dict.fromkeys((aten.__rshift__, aten.bitwise_right_shift), _shifted_right),
    aten.bitwise_not: lambda w, a: ops.bitwise_xor(a, w.number(1 if w.dtype == torch.bool else -1)),
    aten.logical_not: lambda w, a: ops.bitwise_xor(a, w.number(1)),
    aten.rsub: lambda w, a, b: ops.sub(b, a),
    aten.neg: lambda w, a: ops.sub(w.number(0), a),
    aten.abs: lambda w, a: ops.maximum(a, ops.sub(w.number(0), a)),
    aten.clamp_min: _inductors("maximum"),
    aten.clamp_max: _inductors("minimum"),
    aten.clamp: lambda w, a, low, high: ops.minimum(ops.maximum(a, low), high),
    aten._to_copy: lambda w, a: a,
}  # fmt: skip


class Step(NamedTuple):
    formula: Callable[..., Any]
    operands: tuple[Any, ...]  # nodes and numbers
    width: _Width


def step_of(node: Node) -> Step | None:
    packet = getattr(node.target, "overloadpacket", None)
    if packet not in _FORMULAS or not is_tensor(node) or (result := value(node)).dtype not in INTEGERS:
        return None
    a, dtype = arguments(node), result.dtype
    operands = [a[name] for name in ("self", "other", "min", "max") if name in a]
    tensors = [value(x) for x in operands if is_tensor(x)]
    if a.get("alpha", 1) != 1 or "out" in a or 0 in sizes(node) or any(t.device != result.device for t in tensors):
        return None
    if any(isinstance(x, Node) and not is_tensor(x) for x in operands):  # a dynamic size
        return None
    if packet in _COMPARISONS and (dtype := torch.result_type(*map(value, operands))) not in (*DTYPES, *INTEGERS):
        return None
    if packet is aten.clamp and dtype != torch.bool:
        limits = None, torch.iinfo(dtype).min, torch.iinfo(dtype).max
        operands = [limit if x is None else x for x, limit in zip(operands, limits, strict=True)]
    if packet in _DIVISIONS and not (isinstance(operands[1], int) and operands[1] > 0):
        return None
    if not all(t.dtype == dtype if dtype in DTYPES else t.dtype in INTEGERS for t in tensors):
        return None
    is_plain = all(is_tensor(x) or is_exact(x, dtype) for x in operands) and not any(t.is_neg() for t in tensors)
    return Step(_FORMULAS[packet], tuple(operands), _Width(dtype)) if tensors and is_plain else None


def lowering_of(node: Node) -> Callable[..., Any] | None:
    if (step := step_of(node)) is None:
        return None
    node.meta["tensors"] = tuple(filter(is_tensor, step.operands))
    return functools.partial(_pointwise, step, value(node).dtype)


def _pointwise(step: Step, dtype: torch.dtype, /, *tensors: Any) -> Any:
    tensors, w = tuple(lowering.broadcast_tensors(*tensors)), step.width
    loaders = [t.make_loader() for t in tensors]

    def element(index: Any) -> Any:
        loaded = (ops.to_dtype(_as(load(index), t, w.dtype), w.wide) for load, t in zip(loaders, tensors, strict=True))
        return ops.to_dtype(
            step.formula(w, *[next(loaded) if is_tensor(x) else w.number(x) for x in step.operands]), dtype
        )

    first = tensors[0]
    return ir.Pointwise.create(device=first.get_device(), dtype=dtype, inner_fn=element, ranges=first.get_size())


def _as(x: Any, source: Any, dtype: torch.dtype) -> Any:
    return x if source.get_dtype() == dtype else ops.to_dtype(x, dtype)
