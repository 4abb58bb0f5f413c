"""The three operations of the row kernel."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from ..norm import Norm
from ..reference import Modulation, Rounding
from .dispatch import dispatch, norm_parts
from .row_plan import ROW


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
    g, g_term = halves("gate", gate)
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
    a, a_term = halves("scale", scale)
    b, b_term = halves("shift", shift)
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
    g, g_term = halves("gate", gate)
    a, a_term = halves("scale", scale)
    b, b_term = halves("shift", shift)
    tensors = (residual, x, g, g_term, weight, bias, a, a_term, b, b_term, index, out, residual_out)
    results: tuple[Tensor, Tensor] = dispatch(ROW, ("add_norm_modulate", form, rounding), tensors)
    return results


def halves(name: str, modulation: Modulation | None) -> tuple[Any, Any]:
    if not isinstance(modulation, tuple):
        return modulation, None
    if len(modulation) != 2 or modulation[0] is None or modulation[1] is None:
        raise TypeError(f"{name} must be a tensor or a pair of tensors (table, temb)")
    return modulation
