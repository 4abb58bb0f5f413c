"""`activation`, which only rewrites use."""

from __future__ import annotations

from torch import Tensor

from ...dispatch.core import dispatch
from .plan import ACTIVATION


def activation(function: str | None, x: Tensor, factor: Tensor | None = None, out: Tensor | None = None) -> Tensor:
    """function(x) * factor. With neither, it is a copy.

    The caller sees to it that all three have one shape and dtype, and that `out` overlaps neither input.
    """
    result: Tensor = dispatch(ACTIVATION, ("activation", function), (x, factor, out))
    return result
