"""What each PyTorch function that can be deferred does to a value.

A rule takes eager's layout of the result, and then the call's own arguments. It returns the result's value, or None if
PyTorch must make the call. By then PyTorch has accepted arguments of the same shapes.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...ops.convolution.operands import Pads
from ...reference import ChannelKind
from ...runtime.cache import MOST_ENTRIES
from ...runtime.layout import Memory, Shape, layout_of
from .layouts import can_be_new
from .tensor import Deferred, real
from .values import (
    ChannelNorm,
    Concatenated,
    Expanded,
    GroupNorm,
    Normalised,
    Padded,
    Permuted,
    Reshaped,
    Sliced,
    Statistic,
    Sum,
    Upsampled,
    Value,
    Widened,
    inverse,
)

_MOST_TERMS = 2  # of an epilogue


class Rule(NamedTuple):
    make: Callable[..., Value | None]
    starts: bool = False  # it also applies where no argument is deferred


def value_of(t: Any) -> Value:
    return t.value if type(t) is Deferred and t.made is None else Value.of(real(t))


def memory_of(t: Any) -> Memory:
    return t.memory if type(t) is Deferred and t.made is None else layout_of(real(t))


def with_step(value: Value, step: str, term: Tensor | None = None) -> Value:
    """The value after one more step of an epilogue."""
    work, terms = value.work, () if term is None else (term,)
    if type(work) is Normalised and len(work.terms) + len(terms) <= _MOST_TERMS:
        return value.then(Normalised(work.source, work.norm, (*work.steps, step), work.terms + terms))
    if term is None and isinstance(work, (Permuted, Reshaped)):
        return value.then(replace(work, source=with_step(work.source, step)))
    return value.then(Normalised(value, None, (step,), terms))


# Views and copies


def _same(result: Memory, x: Any, *args: Any, **kwargs: Any) -> Value | None:
    return None if type((value := value_of(x)).work) is Statistic else value  # whose order follows its strides


def _reshape(result: Memory, x: Any, *args: Any, **kwargs: Any) -> Value | None:
    source = value_of(x)
    return source.then(Reshaped(source, result.shape), result.shape) if result.dtype == source.dtype else None


def _permuted(value: Value, dims: Shape) -> Value:
    if isinstance(work := value.work, Permuted):
        value, dims = work.source, tuple([work.dims[d] for d in dims])
    unmoved = dims == tuple(range(len(dims)))
    return value if unmoved else value.then(Permuted(value, dims), tuple(value.shape[d] for d in dims))


def _moved(rank: int, source: int, destination: int) -> Shape:
    dims = [d for d in range(rank) if d != source % rank]
    dims.insert(destination % rank, source % rank)
    return tuple(dims)


def _permute(result: Memory, x: Any, *dims: Any) -> Value:
    order = dims if type(dims[0]) is int else dims[0]
    return _permuted(value_of(x), tuple(d % len(order) for d in order))


def _movedim(result: Memory, x: Any, source: Any, destination: Any) -> Value | None:
    return _permuted(value_of(x), _moved(len(result.shape), source, destination)) if type(source) is int else None


def _index(result: Memory, x: Any, index: Any) -> Value:
    return value_of(x).then(Sliced(value_of(x), index), result.shape)


def _repeat(result: Memory, x: Any, *repeats: Any) -> Value | None:
    source = value_of(x)
    spreads = len(source.shape) == len(result.shape) and all(n in (1, m) for n, m in zip(source.shape, result.shape))  # noqa: B905
    return source.then(Expanded(source, result.shape), result.shape) if spreads else None


def _cat(result: Memory, tensors: Sequence[Any], dim: int = 0) -> Value | None:
    parts = [value_of(t) for t in tensors]
    alike = all((part.dtype, len(part.shape)) == (result.dtype, len(result.shape)) for part in parts)
    return parts[0].then(Concatenated(parts, dim), result.shape) if alike else None


def _pad(result: Memory, x: Any, pad: Sequence[int], mode: str = "constant", value: Any = None) -> Value | None:
    source, pads = value_of(x), _pads(tuple(pad), len(result.shape) - 2)
    if pads is None or mode == "circular" or not (value is None or (value == 0 and math.copysign(1, value) > 0)):
        return None
    return source.then(Padded(source, pads, mode), result.shape) if any(pad) else source


@lru_cache(maxsize=MOST_ENTRIES)
def _pads(pad: tuple[int, ...], spatial: int) -> Pads | None:
    """From `F.pad`'s argument, which starts at the last dimension. None if it crops, or reaches the channels."""
    if len(pad) > 2 * spatial or min(pad, default=0) < 0:
        return None
    amounts = [*pad, *[0] * (2 * spatial - len(pad))]
    return tuple(zip(amounts[-2::-2], amounts[::-2], strict=True))


def _interpolate(
    result: Memory, x: Any, size: Any = None, scale_factor: Any = None, mode: str = "nearest", **others: Any
) -> Value | None:
    """At these factors, both kinds of "nearest" find the source pixel with no rounding."""
    source = value_of(x)
    factors = tuple(n / m for n, m in zip(result.shape[2:], source.shape[2:], strict=True))
    given = factors if scale_factor is None else scale_factor
    given = tuple(given) if isinstance(given, (tuple, list)) else (given,) * len(factors)
    if mode not in ("nearest", "nearest-exact") or given != factors or not set(factors) <= {1, 2, 4}:
        return None
    return source.then(Upsampled(source, tuple(map(int, factors))), result.shape)


# Casts


def _cast(result: Memory, x: Any, *args: Any, **kwargs: Any) -> Value | None:
    source = value_of(x)
    if kwargs or len(args) > 1 or (args and not isinstance(args[0], (torch.dtype, Tensor))):
        return None
    if result.dtype == torch.float32 and source.dtype.itemsize == 2:
        return Value(source.shape, result.dtype, source.device, Widened(source))
    return _narrowed(source, result.dtype)


def _narrowed(value: Value, dtype: torch.dtype) -> Value | None:
    """An fp32 value that was computed from one of `dtype`, by work that a kernel does in fp32 anyway."""
    work = value.work
    if type(work) is Widened:
        return work.source if work.source.dtype == dtype else None
    if type(work) is Normalised:
        fits = type(work.norm) is ChannelNorm and work.norm.kind != "rms_divided" and not work.steps
        source = _narrowed(work.source, dtype) if fits else None
        return source and source.then(Normalised(source, work.norm))
    if type(work) is Permuted:
        return (source := _narrowed(work.source, dtype)) and _permuted(source, work.dims)
    if type(work) is Upsampled:
        return (source := _narrowed(work.source, dtype)) and source.then(Upsampled(source, work.factors), value.shape)
    return None


# Norms


def _group_norm(
    result: Memory, x: Any, groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Value | None:
    if not can_be_new(seen := memory_of(x)):
        return None
    return value_of(x).then(Normalised(value_of(x), GroupNorm(groups, real(weight), real(bias), eps, seen.strides)))


def _channel_norm(source: Value, dim: int, norm: ChannelNorm) -> Value:
    if dim == 1:
        return source.then(Normalised(source, norm))
    dims = _moved(len(source.shape), dim, 1)
    source, strides = _permuted(source, dims), tuple(norm.strides[d] for d in dims)
    return _permuted(source.then(Normalised(source, norm._replace(strides=strides))), inverse(dims))


def _normalize(
    result: Memory, x: Any, p: Any = 2.0, dim: Any = 1, eps: float = 1e-12, out: None = None
) -> Value | None:
    seen = memory_of(x)
    if p != 2 or type(dim) is not int or not can_be_new(seen):
        return None
    kind: ChannelKind = "l2" if seen.dtype == torch.float32 else "l2_rounded"
    return _channel_norm(value_of(x), dim, ChannelNorm(kind, eps, seen.strides))


def _statistic(result: Memory, x: Any, after: str, **changes: Any) -> Value | None:
    """The next stage of a statistic, if x is at the stage `after`."""
    work = value_of(x).work
    return (
        value_of(x).then(replace(work, **changes), result.shape)
        if type(work) is Statistic and work.stage == after
        else None
    )


def _pow(result: Memory, x: Any, exponent: Any) -> Value | None:
    if isinstance(exponent, Tensor) or exponent != 2:
        return None
    return value_of(x).then(Statistic("square", value_of(x), result.strides, lambda: real(x).pow(2)))


def _mean(result: Memory, x: Any, dim: Any = None, keepdim: bool = False) -> Value | None:
    if type(dim) is not int or not keepdim:
        return None
    return _statistic(result, x, "square", stage="mean", dim=dim, compute=lambda: real(x).mean(dim, True))


def _root(name: str, result: Memory, x: Any) -> Value | None:
    return _statistic(result, x, "variance", stage=name, compute=lambda: getattr(real(x), name)())


def _hold_the_same(a: Value, b: Value) -> bool:
    """Whether both are known to hold the same numbers. `b` may be the wider."""
    if type(b.work) is Widened and a.dtype != b.dtype:
        b = b.work.source
    return a is b or (getattr(a.work, "t", a) is getattr(b.work, "t", b) and a.work.bias is b.work.bias)  # type: ignore[attr-defined]


def _by_statistic(x: Any, other: Any, stage: str) -> Value | None:
    """x times or over the root of its own mean square."""
    work = value_of(other).work
    if type(work) is not Statistic or work.stage != stage or not _hold_the_same(value_of(x), work.source):
        return None
    if stage == "rsqrt" and work.source.dtype != torch.float32:
        return None
    return _channel_norm(
        work.source, work.dim, ChannelNorm("rms" if stage == "rsqrt" else "rms_divided", work.eps, work.strides)
    )


# Arithmetic


def _add(result: Memory, x: Any, other: Any) -> Value | None:
    kind, number = type(value_of(x).work), not isinstance(other, Tensor)
    if kind is Statistic and number:
        return _statistic(result, x, "mean", stage="variance", eps=other, compute=lambda: real(x) + other)
    if number or (kind is Normalised and type(other) is not Deferred):
        return _scaled("add", result, x, other)
    x, other = (x, other) if memory_of(x).shape == result.shape else (other, x)
    first, second = value_of(x), value_of(other)
    fits = first.shape == result.shape and first.dtype == second.dtype
    return first.then(Sum(first, second)) if fits else None


def _mul(result: Memory, x: Any, other: Any) -> Value | None:
    return _by_statistic(x, other, "rsqrt") if type(other) is Deferred else _scaled("mul", result, x, other)


def _scaled(kind: str, result: Memory, x: Any, other: Any) -> Value | None:
    source = value_of(x)
    if (source.shape, source.dtype) != (result.shape, result.dtype) or type(source.work) is Statistic:
        return None
    if isinstance(other, Tensor):
        return with_step(source, kind, other)
    return with_step(source, f"{kind} {float(other)}") if type(other) in (int, float) else None


def _div(result: Memory, x: Any, other: Any) -> Value | None:
    if type(other) is Deferred:
        return _by_statistic(x, other, "sqrt")
    return value_of(x) if type(other) in (int, float) and other == 1 else None


def _silu(result: Memory, x: Any, inplace: bool = False) -> Value:
    return with_step(value_of(x), "silu")


def _each(rule: Rule, *functions: Any) -> dict[Any, Rule]:
    return dict.fromkeys(functions, rule)


RULES: dict[Any, Rule] = {
    **_each(Rule(_same), Tensor.clone, Tensor.contiguous),
    **_each(Rule(_reshape), Tensor.view, Tensor.reshape, Tensor.squeeze, Tensor.unsqueeze),
    Tensor.permute: Rule(_permute),
    Tensor.movedim: Rule(_movedim),
    Tensor.__getitem__: Rule(_index),
    Tensor.repeat: Rule(_repeat),
    **_each(Rule(_cat, starts=True), torch.cat, torch.concat, torch.concatenate),
    F.pad: Rule(_pad, starts=True),
    F.interpolate: Rule(_interpolate, starts=True),
    **_each(Rule(_cast, starts=True), Tensor.float, Tensor.to, Tensor.type_as),
    F.group_norm: Rule(_group_norm, starts=True),
    F.normalize: Rule(_normalize, starts=True),
    **_each(Rule(_pow, starts=True), Tensor.pow, Tensor.__pow__),
    **_each(Rule(_mean), Tensor.mean, torch.mean),
    **_each(Rule(partial(_root, "sqrt")), Tensor.sqrt, torch.sqrt),
    **_each(Rule(partial(_root, "rsqrt")), Tensor.rsqrt, torch.rsqrt),
    **_each(Rule(_add), Tensor.add, Tensor.__add__),
    **_each(Rule(_mul), Tensor.mul, Tensor.__mul__),
    **_each(Rule(_div), Tensor.div, Tensor.__truediv__),
    F.silu: Rule(_silu),
}
