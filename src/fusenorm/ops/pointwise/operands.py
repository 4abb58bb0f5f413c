"""The operands and options of a pointwise pass, and the steps of an epilogue in plain PyTorch."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...dispatch.checks import check_operands
from ...dispatch.errors import OperandError
from ...dispatch.operands import Roles
from ...dispatch.samples import Cut, Layouts, cut_except
from ...runtime.overrides import ACTIVATIONS

# A step is "silu"; "add", "mul" or "div", which take the next term; or "add 0.5" or "mul 0.5". The number is text
# because plans are looked up by their options, and 0.0 == -0.0.
Steps = tuple[str, ...]
ROLES = Roles(outputs=("out",), read_first=("x", "residual"))
_OPERATORS: dict[str, Any] = {"add": torch.add, "mul": torch.mul, "div": torch.div}


class PointwiseOperands(NamedTuple):
    """x is [N, C, ...], and the others broadcast to it. All but the terms have its dtype."""

    x: Tensor
    x_bias: Tensor | None = None
    residual: Tensor | None = None
    residual_bias: Tensor | None = None
    out: Tensor | None = None
    term0: Tensor | None = None
    term1: Tensor | None = None
    term2: Tensor | None = None
    term3: Tensor | None = None


class PointwiseOptions(NamedTuple):
    op: str
    steps: Steps


def check_pointwise(options: PointwiseOptions, operands: PointwiseOperands) -> None:
    """There is nothing to check: the function is not public, and its callers have looked at the operands."""


def check_feature_map(op: str, roles: Roles, operands: Any) -> None:
    """`check_operands`, and that x has channels."""
    check_operands(op, roles, operands, ("x",))
    if operands.x.ndim < 2:
        raise OperandError(f"{op}: {roles.name('x')} must be [N, C, ...], but its shape is {list(operands.x.shape)}")


def shrunk_maps(options: Any, layouts: Layouts, cut: Cut) -> tuple[Any, Layouts]:
    """For `Operation.shrunk`: all but the channels are cut. A vector is a GroupNorm's weight or bias."""
    channels = 1 - len(layouts["x"].shape)
    return options, {f: cut_except(m, cut, [channels if len(m.shape) > 1 else -1]) for f, m in layouts.items()}


def activations_in(steps: Steps) -> frozenset[str]:
    return ACTIVATIONS.intersection(steps)


def activation_steps(op: str, activation: str | None) -> Steps:
    if activation is not None and activation != "silu":
        raise ValueError(f"{op}: activation must be 'silu' or None, not {activation!r}")
    return () if activation is None else (activation,)


def checked_number(op: str, name: str, number: Any) -> float:
    if not isinstance(number, (int, float, numbers.Real)):
        raise TypeError(f"{op}: {name} must be a number, not {type(number).__name__}")
    return float(number)


def terms_of(operands: Any) -> list[Tensor]:
    return [t for field, t in zip(operands._fields, operands) if field.startswith("term") and t is not None]  # noqa: B905


def sum_of(operands: Any) -> Tensor:
    """(x + x_bias) + (residual + residual_bias). With only x, it is x itself."""
    o = operands
    h: Tensor = o.x if o.x_bias is None else o.x + o.x_bias
    if o.residual is not None:
        h = h + (o.residual if o.residual_bias is None else o.residual + o.residual_bias)
    return h


def apply_steps(y: Tensor, steps: Steps, terms: Sequence[Tensor]) -> Tensor:
    waiting = list(terms)
    for step in steps:
        kind, _, number = step.partition(" ")
        y = (
            F.silu(y)
            if kind == "silu"
            else _OPERATORS[kind](y, float(number) if number else waiting.pop(0)).to(y.dtype)
        )
    return y
