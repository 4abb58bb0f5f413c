"""`pointwise`, for the rewrites of convolutional networks and for the norms' split paths."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from ...dispatch.core import dispatch
from .operands import Steps
from .plan import POINTWISE


def pointwise(
    addends: Sequence[Tensor | None], out: Tensor, steps: Steps = (), terms: Sequence[Tensor] = (), traced: bool = True
) -> Tensor:
    """out = steps((x + x_bias) + (residual + residual_bias)). With x alone and no steps, it changes the layout.

    Args:
        addends: x, x_bias, residual and residual_bias. x is [N, C, ...], and the others broadcast to it or are None.
        out: Has x's shape and dtype, and any strides.
        steps: See `Steps`.
        terms: Up to four tensors, for the steps that take one.
        traced: False for a part of another operation.
    """
    result: Tensor = dispatch(POINTWISE, ("pointwise", steps), (*addends, out, *terms), traced)
    return result
