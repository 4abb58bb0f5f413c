"""Forms of the row and rope operations that adapters and rewrites need, and the public functions do not offer."""

from __future__ import annotations

import torch
from torch import Tensor

from ..norm import Norm
from ..reference import Arithmetic, Modulation
from .dispatch import dispatch, norm_parts
from .rope import ROPE
from .row import halves
from .row_plan import ROW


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
    tensors = (None, x, None, None, weight, bias, *halves("scale", scale), *halves("shift", shift), index, out)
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


def general_rope(
    x: Tensor, cos: Tensor, sin: Tensor, norm: Norm | None = None, out: Tensor | None = None, *, interleaved: bool,
    across_heads: bool = False, arithmetic: Arithmetic = "separate", widened: bool = False, per_channel: bool = False,
) -> Tensor:  # fmt: skip
    """`norm_rope` with two more options.

    If `widened`, the rotation is in fp32 and rounded once, whatever the tables' dtype. If `per_channel`, the tables are
    [..., 2P] and laid out like the channels. Models repeat each entry, but the result does not depend on that.
    """
    form, weight, bias = norm_parts(norm, x)
    options = ("norm_rope", form, interleaved, across_heads, arithmetic, widened, per_channel)
    result: Tensor = dispatch(ROPE, options, (x, cos, sin, weight, bias, out))
    return result
