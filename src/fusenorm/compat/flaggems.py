"""FlagGems' weight norm, which mirrors `aten::_weight_norm_interface` and its backward.

Both functions may be registered over those operators, as FlagGems registers its own.
"""

from __future__ import annotations

from torch import Tensor

from ..eager import aten
from ..ops.weight import functions as weight
from ..ops.weight.operands import WeightOperands, WeightOptions, check_weight

__all__ = ["weight_norm_interface", "weight_norm_interface_backward"]

aten.remember_kernels()


def weight_norm_interface(v: Tensor, g: Tensor, dim: int = 0) -> tuple[Tensor, Tensor]:
    """(g * v / norm, norm). The norm has g's shape, and is fp32 for 16-bit input.

    Args:
        v: Of any rank and strides.
        g: `v.shape[dim]` elements, in any shape.
        dim: The dimension that is kept. A negative one counts from the end.
    """
    if aten.is_calling():
        return aten.call_displaced(aten.FORWARD, v, g, dim)
    kept, middle = _kept(WeightOptions("weight_norm_interface", dim), WeightOperands(v, g))
    if not middle:
        return weight.weight_norm_interface(v, g, kept)
    w, norm = weight.weight_norm_interface(v.movedim(kept, 0), g, 0)
    return w.movedim(0, kept).contiguous(), norm


def weight_norm_interface_backward(
    w_grad: Tensor, saved_v: Tensor, saved_g: Tensor, saved_norms: Tensor, dim: int
) -> tuple[Tensor, Tensor]:
    """The gradients of v and g, given that of the first result of `weight_norm_interface` and its second."""
    if aten.is_calling():
        return aten.call_displaced(aten.BACKWARD, w_grad, saved_v, saved_g, saved_norms, dim)
    operands = WeightOperands(saved_v, saved_g, w_grad, saved_norms)
    kept, middle = _kept(WeightOptions("weight_norm_backward", dim), operands)
    if not middle:
        return weight.weight_norm_backward(w_grad, saved_v, saved_g, saved_norms, kept)
    moved = w_grad.movedim(kept, 0), saved_v.movedim(kept, 0)
    v_grad, g_grad = weight.weight_norm_backward(*moved, saved_g, saved_norms, 0)
    return v_grad.movedim(0, kept).contiguous(), g_grad


def _kept(options: WeightOptions, operands: WeightOperands) -> tuple[int, bool]:
    """The dimension counted from 0, and whether it is neither the first nor the last."""
    if isinstance(options.dim, int) and options.dim == 0:
        return 0, False
    check_weight(options, operands)
    kept = options.dim % operands.v.ndim
    return kept, 0 < kept < operands.v.ndim - 1
