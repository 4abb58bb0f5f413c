"""`group_norm`, and its form with a longer epilogue for the rewrites."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...dispatch.core import dispatch
from ...runtime.dynamo import autocasts
from ..pointwise.operands import Steps, activation_steps, checked_number
from .plan import GROUP_NORM


def group_norm(
    input: Tensor, num_groups: int, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5,
    *, activation: str | None = None, out: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """`F.group_norm`, and then the activation.

    Args:
        input: [N, C, ...], at any strides.
        num_groups: Divides C.
        weight: [C], of the input's dtype.
        bias: Likewise.
        eps: Is added to the variance.
        activation: "silu" or None.
        out: Receives the result. It may be channels-last, a strided view, or the input itself.
    """
    if isinstance(num_groups, bool) or not isinstance(num_groups, (int, torch.SymInt, numbers.Integral)):
        raise TypeError(f"group_norm: num_groups must be an integer, not {type(num_groups).__name__}")
    if isinstance(input, Tensor) and not input.is_cpu and autocasts(input.device.type):
        input, weight, bias = _autocast(input), _autocast(weight), _autocast(bias)
    options = (
        "group_norm",
        int(num_groups),
        checked_number("group_norm", "eps", eps),
        activation_steps("group_norm", activation),
    )
    result: Tensor = dispatch(GROUP_NORM, options, (input, weight, bias, out))
    return result


def group_norm_into(
    out: Tensor, x: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float,
    steps: Steps, terms: Sequence[Tensor] = (),
) -> Tensor:  # fmt: skip
    """`group_norm` with any epilogue of up to two terms. x must have eager's layout."""
    result: Tensor = dispatch(GROUP_NORM, ("group_norm", groups, eps, steps), (x, weight, bias, out, *terms))
    return result


def _autocast(t: Any) -> Any:
    """On a GPU, autocast runs GroupNorm in fp32."""
    return t.float() if isinstance(t, Tensor) and t.dtype in (torch.bfloat16, torch.float16) else t
