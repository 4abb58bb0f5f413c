"""`channel_norm`, and its form for the rewrites."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from ...dispatch.checks import check_tensors
from ...dispatch.core import dispatch
from ...dispatch.errors import OperandError
from ...reference import ChannelKind, per_channel
from ...runtime.layout import Shape
from ..pointwise.operands import Steps, activation_steps, checked_number
from .plan import CHANNEL_NORM


def channel_norm(
    x: Tensor, kind: ChannelKind, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-12,
    *, factor: float | None = None, activation: str | None = None, out: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """activation(norm(x) * factor * weight + bias), with the norm over dimension 1. Each step rounds to x's dtype.

    Args:
        x: [N, C, ...], at any strides.
        kind: Whose bits to give. "l2" is `F.normalize` in fp32, and "l2_rounded" in x's dtype. "rms" multiplies by
            rsqrt(mean(x * x) + eps), in fp32. "rms_divided" divides by sqrt(mean(x * x) + eps), in x's dtype.
        weight: [C].
        bias: Likewise.
        eps: For "l2" the least norm, and otherwise what is added to the mean.
        factor: A number, such as the sqrt(C) that makes "l2" an RMSNorm.
        activation: "silu" or None.
        out: Receives the result. It may be channels-last, a strided view, or x itself.
    """
    eps = checked_number("channel_norm", "eps", eps)
    given = {name: t for name, t in (("weight", weight), ("bias", bias)) if t is not None}
    check_tensors("channel_norm", {"x": x} | given)
    for name, t in given.items():
        if x.ndim > 1 and t.shape != x.shape[1:2]:
            raise OperandError(
                f"channel_norm: {name} has shape {list(t.shape)}, but x of shape {list(x.shape)} needs [{x.shape[1]}]"
            )
    steps = [] if factor is None else [f"mul {checked_number('channel_norm', 'factor', factor)}"]
    steps += ["mul" if name == "weight" else "add" for name in given]
    options = ("channel_norm", kind, eps, (*steps, *activation_steps("channel_norm", activation)))
    tensors = (x, None, None, None, out, None, *[per_channel(t, x) for t in given.values()])
    result: Tensor = dispatch(CHANNEL_NORM, options, tensors)
    return result


def channel_norm_into(
    out: Tensor, addends: Sequence[Tensor | None], kind: ChannelKind, eps: float,
    steps: Steps, terms: Sequence[Tensor], strides: Shape | None, sum_out: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """`channel_norm` of a sum, with any epilogue of up to two terms. See `ChannelOperands` and `ChannelOptions`."""
    options = ("channel_norm", kind, eps, steps, strides)
    result: Tensor = dispatch(CHANNEL_NORM, options, (*addends, out, sum_out, *terms))
    return result
