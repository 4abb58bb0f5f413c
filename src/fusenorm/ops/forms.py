"""Forms of the row and rope operations that `fusenorm.compat` needs, and the public functions do not offer."""

from __future__ import annotations

from torch import Tensor

from ..norm import Norm
from .dispatch import dispatch, norm_parts
from .rope import ROPE
from .row_plan import ROW


def norm_of_sum(residual: Tensor, x: Tensor, norm: Norm) -> Tensor:
    """norm(residual + x), rounded once. The sum is not written."""
    form, weight, bias = norm_parts(norm, x)
    result: Tensor = dispatch(ROW, ("norm_modulate", form, "once"), (residual, x, None, None, weight, bias))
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


def norm_rope_once(x: Tensor, cos: Tensor, sin: Tensor, norm: Norm, out: Tensor | None) -> Tensor:
    """`norm_rope` on split halves, per head. The rotation is in fp32 and rounded once, whatever the tables' dtype."""
    form, weight, bias = norm_parts(norm, x)
    result: Tensor = dispatch(
        ROPE, ("norm_rope", form, False, False, "separate", True), (x, cos, sin, weight, bias, out)
    )
    return result
