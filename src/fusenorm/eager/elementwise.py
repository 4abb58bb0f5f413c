"""The elementwise operations whose arithmetic in PyTorch's CUDA kernels is known. Only these are ever fused.

PyTorch casts each tensor to the result's dtype, widens it to fp32, computes, and rounds once. A Python number goes
straight to fp32. A formula is the middle step, written with the primitives of an `Arithmetic`, so that one formula
serves both Inductor's kernels and the chain kernel. tests/compiler/test_allow_list.py holds each against eager.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F

from .orders import fp32

FP8 = torch.float8_e4m3fn
_FP8_OVERFLOW = 464.0  # halfway from the largest value to the next, if there were one
_FP8_SATURATES = not torch.tensor(1e3, device="cpu").to(FP8).float().isnan().item()  # releases of PyTorch differ
_SMALLEST_NORMAL = 2.0**-126


class Arithmetic(Protocol):
    """Operations on fp32 values. Each is rounded to nearest by itself, and none flushes subnormals."""

    dtype: torch.dtype  # of the result

    def number(self, value: float) -> Any: ...
    def add(self, a: Any, b: Any) -> Any: ...
    def sub(self, a: Any, b: Any) -> Any: ...
    def mul(self, a: Any, b: Any) -> Any: ...
    def div(self, a: Any, b: Any) -> Any: ...
    def fma(self, a: Any, b: Any, c: Any) -> Any: ...

    def call(self, function: str, *operands: Any) -> Any:
        """CUDA's function of that name. Only an entry of `FUNCTIONS` may rely on it to keep subnormals."""

    def if_less(self, a: Any, b: Any, then: Any, otherwise: Any) -> Any: ...

    def rounded(self, a: Any) -> Any:
        """To `dtype`, and back."""


class Entry(NamedTuple):
    eager: Callable[..., Any]
    formula: Callable[..., Any]  # takes an `Arithmetic` and the operands
    on_cpu: bool = False  # PyTorch's CPU kernel has the same arithmetic in fp32, if no operand is a number
    other_forms: tuple[Callable[..., Any], ...] = ()  # the formulas of other releases. The self-check chooses
    # Its operands in the self-check: "x" has every 16-bit value, "y" is random, and "z" is x in another order. An entry
    # needs that check if it calls libdevice, depends on what the CUDA compiler fused, or has several forms.
    tried_on: tuple[str | float, ...] = ()

    @property
    def forms(self) -> tuple[Callable[..., Any], ...]:
        return self.formula, *self.other_forms


def _negated(m: Arithmetic, x: Any) -> Any:
    return m.mul(x, m.number(-1.0))  # 0 - x would lose the sign of a zero


def _one_plus_exp(m: Arithmetic, x: Any) -> Any:
    return m.add(m.number(1.0), m.call("exp", _negated(m, x)))


def _sigmoid(m: Arithmetic, x: Any) -> Any:
    return m.div(m.number(1.0), _one_plus_exp(m, x))


def _tanh(m: Arithmetic, x: Any) -> Any:
    return m.if_less(m.call("abs", x), m.number(_SMALLEST_NORMAL), x, m.call("tanh", x))


def _gelu(m: Arithmetic, x: Any) -> Any:
    erf = m.call("erf", m.mul(x, m.number(math.sqrt(0.5))))
    return m.mul(m.mul(x, m.number(0.5)), m.add(erf, m.number(1.0)))


def _gelu_tanh(m: Arithmetic, x: Any) -> Any:
    inner = m.mul(m.number(math.sqrt(2 / math.pi)), m.fma(m.mul(m.mul(x, x), x), m.number(0.044715), x))
    return m.mul(m.mul(x, m.number(0.5)), m.add(m.call("tanh", inner), m.number(1.0)))


def _silu_backward(m: Arithmetic, gradient: Any, x: Any) -> Any:
    s, one = _sigmoid(m, x), m.number(1.0)
    return m.mul(m.mul(gradient, s), m.fma(x, m.sub(one, s), one))


def _gelu_backward(m: Arithmetic, gradient: Any, x: Any) -> Any:
    below = m.add(m.call("erf", m.mul(x, m.number(math.sqrt(0.5)))), m.number(1.0))
    density = m.mul(m.call("exp", m.mul(x, m.mul(x, m.number(-0.5)))), m.number(1 / math.sqrt(2 * math.pi)))
    return m.mul(gradient, m.fma(below, m.number(0.5), m.mul(x, density)))


def _gelu_tanh_backward(m: Arithmetic, gradient: Any, x: Any) -> Any:
    square, one, half, beta = m.mul(x, x), m.number(1.0), m.number(0.5), m.number(math.sqrt(2 / math.pi))
    t = _tanh(m, m.mul(m.fma(m.mul(x, square), m.number(0.044715), x), beta))
    inner_slope = m.mul(m.fma(square, m.number(3 * fp32(0.044715)), one), beta)
    through_tanh = m.mul(inner_slope, m.mul(m.mul(x, half), m.fma(_negated(m, t), t, one)))
    return m.mul(m.fma(m.add(t, one), half, through_tanh), gradient)


def _clamp(m: Arithmetic, x: Any, low: Any, high: Any) -> Any:
    """A NaN stays, and -0.0 counts as less than 0.0."""
    raised = m.if_less(low, x, x, m.if_less(x, m.number(math.inf), low, x))
    return m.if_less(high, raised, high, raised)


def _clamp_by_comparing(m: Arithmetic, x: Any, low: Any, high: Any) -> Any:
    """-0.0 counts as equal to 0.0, so it stays."""
    raised = m.if_less(x, low, low, x)
    return m.if_less(high, raised, high, raised)


def _to_fp8(m: Arithmetic, x: Any) -> Any:
    """The hardware's conversion, which follows this, saturates."""
    return x if _FP8_SATURATES else m.if_less(m.number(_FP8_OVERFLOW), m.call("abs", x), m.number(math.nan), x)


def _maximum(m: Arithmetic, a: Any, b: Any) -> Any:
    """Where neither is less, their sum is the NaN or the greater zero."""
    tie = m.if_less(m.number(0.0), m.add(m.call("abs", a), m.call("abs", b)), a, m.add(a, b))
    return m.if_less(a, b, b, m.if_less(b, a, a, tie))


def _if_positive(m: Arithmetic, x: Any, then: Any, otherwise: Any) -> Any:
    return m.if_less(m.number(0.0), x, then, otherwise)


def _softplus(m: Arithmetic, x: Any, beta: Any, threshold: Any) -> Any:
    scaled = m.mul(x, beta)
    return m.if_less(threshold, scaled, x, m.div(m.call("log1p", m.call("exp", scaled)), beta))


def _elu(m: Arithmetic, x: Any, alpha: Any, scale: Any, input_scale: Any) -> Any:
    return _if_positive(m, x, m.mul(x, scale), m.mul(m.call("expm1", m.mul(x, input_scale)), m.mul(alpha, scale)))


def _ramp(m: Arithmetic, x: Any) -> Any:
    return _clamp_by_comparing(m, m.add(x, m.number(3.0)), m.number(0.0), m.number(6.0))


def _function(name: str) -> Entry:
    return Entry(getattr(torch, name), lambda m, x: m.call(name, x), tried_on=_X)


_X = ("x",)
# Few graphs have these. Each has a self-check of its own, which runs when it is first needed.
FUNCTIONS: dict[str, Entry] = {
    **{
        name: _function(name)
        for name in ("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sin", "cos", "erf", "floor", "ceil")
    },
    "pow": Entry(torch.pow, lambda m, a, b: m.call("pow", m.rounded(a), m.rounded(b)), tried_on=("x", "y")),
    "maximum": Entry(torch.maximum, _maximum, tried_on=("x", "z")),
    "minimum": Entry(
        torch.minimum, lambda m, a, b: _negated(m, _maximum(m, _negated(m, a), _negated(m, b))), tried_on=("x", "z")
    ),
    "softplus": Entry(F.softplus, _softplus, tried_on=("x", 0.7, 20.0)),
    "mish": Entry(F.mish, lambda m, x: m.mul(x, m.call("tanh", m.call("log1p", m.call("exp", x)))), tried_on=_X),
    "elu": Entry(torch.ops.aten.elu, _elu, tried_on=("x", 1.7, 1.1, 0.9)),
    "gelu_backward": Entry(torch.ops.aten.gelu_backward, _gelu_backward, tried_on=("y", "x")),
    "gelu_backward_tanh": Entry(
        lambda y, x: torch.ops.aten.gelu_backward(y, x, approximate="tanh"), _gelu_tanh_backward, tried_on=("y", "x")
    ),
    "hardsigmoid": Entry(F.hardsigmoid, lambda m, x: m.mul(_ramp(m, x), m.number(1 / 6)), tried_on=_X),
    "hardswish": Entry(F.hardswish, lambda m, x: m.mul(m.mul(x, _ramp(m, x)), m.number(1 / 6)), tried_on=_X),
}
ENTRIES: dict[str, Entry] = {
    "cast": Entry(lambda x: x, lambda m, x: x, on_cpu=True),
    "to_fp8": Entry(lambda x: x, _to_fp8),
    "to_integer": Entry(lambda x: x, lambda m, x: x),
    "add": Entry(torch.add, lambda m, a, b: m.add(a, b), on_cpu=True),
    "sub": Entry(lambda a, b: a - b, lambda m, a, b: m.sub(a, b), on_cpu=True),
    "mul": Entry(torch.mul, lambda m, a, b: m.mul(a, b), on_cpu=True),
    "div": Entry(torch.div, lambda m, a, b: m.div(a, b), on_cpu=True),
    "addcmul": Entry(torch.addcmul, lambda m, a, b, c: m.fma(b, c, a), tried_on=("z", "y", "x")),
    "neg": Entry(torch.neg, _negated, on_cpu=True),
    "abs": Entry(torch.abs, lambda m, x: m.call("abs", x), on_cpu=True),
    "square": Entry(lambda x: x.pow(2), lambda m, x: m.mul(x, x), on_cpu=True),
    "cube": Entry(lambda x: x.pow(3), lambda m, x: m.mul(m.rounded(m.mul(x, x)), x)),
    "reciprocal": Entry(torch.reciprocal, lambda m, x: m.div(m.number(1.0), x)),
    "sqrt": Entry(torch.sqrt, lambda m, x: m.call("sqrt", x)),
    "rsqrt": Entry(torch.rsqrt, lambda m, x: m.call("rsqrt", x)),
    "round": Entry(torch.round, lambda m, x: m.call("rint", x)),
    "clamp": Entry(torch.clamp, _clamp, other_forms=(_clamp_by_comparing,), tried_on=("x", 0.0, 1.0)),
    "where": Entry(torch.where, _if_positive),
    "leaky_relu": Entry(
        lambda x, slope: torch.where(x > 0, x, x * slope), lambda m, x, slope: _if_positive(m, x, x, m.mul(x, slope))
    ),
    "sigmoid": Entry(torch.sigmoid, _sigmoid, tried_on=_X),
    "tanh": Entry(torch.tanh, _tanh, tried_on=_X),
    "silu": Entry(F.silu, lambda m, x: m.div(x, _one_plus_exp(m, x)), tried_on=_X),
    "silu_backward": Entry(torch.ops.aten.silu_backward, _silu_backward, tried_on=("y", "x")),
    "gelu": Entry(F.gelu, _gelu, tried_on=_X),
    "gelu_tanh": Entry(lambda x: F.gelu(x, approximate="tanh"), _gelu_tanh, tried_on=_X),
    **FUNCTIONS,
}
