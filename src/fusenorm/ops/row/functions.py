"""The three public row operations, and then the variants that only adapters and rewrites use."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from ...dispatch.core import dispatch
from ...dispatch.norms import norm_parts
from ...norm import Norm
from ...reference import Modulation, Rounding
from .plan import ROW


def gated_add(
    residual: Tensor, x: Tensor, gate: Modulation | None = None, *,
    index: Tensor | None = None, rounding: Rounding = "eager", out: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """residual + gate * x, in residual's dtype.

    Args:
        residual: The stream.
        x: What is added to it.
        gate: A tensor that broadcasts with x, or a pair (table, temb) that stands for its sum.
        index: [B or 1, L] integers. The gate is then [B or 1, K, D], and token l takes its row index[b, l].
        rounding: "eager" rounds after each operation as PyTorch does. "once" computes in fp32 and rounds the result.
        out: Receives the result. It may be a strided view, or an input itself.
    """
    g, g_term = _halves("gate", gate)
    tensors = (residual, x, g, g_term, None, None, None, None, None, None, index, out, None)
    result: Tensor = dispatch(ROW, ("gated_add", None, rounding), tensors)
    return result


def norm_modulate(
    x: Tensor, norm: Norm | nn.Module | None, *, scale: Modulation | None = None, shift: Modulation | None = None,
    index: Tensor | None = None, scale_offset: float = 1.0, rounding: Rounding = "eager", out: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """norm(x) * (scale_offset + scale) + shift, in x's dtype.

    Args:
        x: Is normalised over its last dimension.
        norm: A `Norm`, an `nn.LayerNorm` or `nn.RMSNorm`, or None for scale and shift alone.
        scale: A tensor that broadcasts with x, or a pair (table, temb) that stands for its sum.
        shift: Likewise.
        index: [B or 1, L] integers. Scale and shift are then [B or 1, K, D], and token l takes row index[b, l].
        scale_offset: Is added to the scale.
        rounding: "eager" rounds after each operation as PyTorch does. "once" computes in fp32 and rounds the result.
        out: Receives the result. It may be a strided view, or an input itself.
    """
    form, weight, bias = norm_parts(norm, x)
    a, a_term = _halves("scale", scale)
    b, b_term = _halves("shift", shift)
    tensors = (None, x, None, None, weight, bias, a, a_term, b, b_term, index, out, None)
    result: Tensor = dispatch(ROW, ("norm_modulate", form, rounding, scale_offset), tensors)
    return result


def add_norm_modulate(
    residual: Tensor, x: Tensor, norm: Norm | nn.Module | None, *,
    gate: Modulation | None = None, scale: Modulation | None = None, shift: Modulation | None = None,
    index: Tensor | None = None, rounding: Rounding = "eager",
    out: Tensor | None = None, residual_out: Tensor | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """h = residual + gate * x; returns (norm(h) * (1 + scale) + shift, h), both in residual's dtype.

    The arguments are those of `gated_add` and `norm_modulate`, and `residual_out` receives h.
    With `rounding="once"` the norm sees h before it is rounded.
    """
    form, weight, bias = norm_parts(norm, residual)
    g, g_term = _halves("gate", gate)
    a, a_term = _halves("scale", scale)
    b, b_term = _halves("shift", shift)
    tensors = (residual, x, g, g_term, weight, bias, a, a_term, b, b_term, index, out, residual_out)
    results: tuple[Tensor, Tensor] = dispatch(ROW, ("add_norm_modulate", form, rounding), tensors)
    return results


def norm_of_sum(residual: Tensor, x: Tensor, norm: Norm) -> Tensor:
    """norm(residual + x), rounded once. The sum is not written."""
    form, weight, bias = norm_parts(norm, x)
    result: Tensor = dispatch(ROW, ("norm_modulate", form, "once"), (residual, x, None, None, weight, bias))
    return result


def norm_modulate_as(
    dtype: torch.dtype, x: Tensor, norm: Norm | None, scale: Modulation | None = None, shift: Modulation | None = None,
    index: Tensor | None = None, out: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """`norm_modulate`, with its final cast to this dtype and not to x's."""
    form, weight, bias = norm_parts(norm, x)
    tensors = (None, x, None, None, weight, bias, *_halves("scale", scale), *_halves("shift", shift), index, out)
    result: Tensor = dispatch(ROW, ("norm_modulate", form, "eager", 1.0, dtype), tensors)
    return result


def norm_modulate_and_pass(
    residual: Tensor | None, x: Tensor, gate: Tensor | None, norm: Norm,
    scale: Tensor, shift: Tensor, passed: Tensor, index: Tensor,
) -> tuple[Tensor, ...]:  # fmt: skip
    """The results of `add_norm_modulate`, or of `norm_modulate` with no residual, and then `passed` at full size.

    All are rounded once, to x's dtype. The index chooses rows of scale, shift and `passed`, but not of the gate.
    """
    form, weight, bias = norm_parts(norm, x)
    options = ("norm_modulate" if residual is None else "add_norm_modulate", form, "once", 1.0, x.dtype, True)
    tensors = (residual, x, gate, None, weight, bias, scale, None, shift, None, index, None, None, passed)
    results: tuple[Tensor, ...] = dispatch(ROW, options, tensors)
    return results


def _halves(name: str, modulation: Modulation | None) -> tuple[Any, Any]:
    if not isinstance(modulation, tuple):
        return modulation, None
    if len(modulation) != 2 or modulation[0] is None or modulation[1] is None:
        raise TypeError(f"{name} must be a tensor or a pair of tensors (table, temb)")
    return modulation
