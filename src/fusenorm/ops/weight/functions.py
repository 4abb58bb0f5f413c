"""`weight_norm`, and the twins of PyTorch's two operators behind it."""

from __future__ import annotations

from torch import Tensor

from ...dispatch.core import dispatch
from ...runtime.private import in_memory
from .plan import WEIGHT


def weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> Tensor:
    """g * v / |v|, with the bits of `torch._weight_norm` in the result and in both gradients.

    Args:
        v: The direction, of any rank and strides.
        g: The magnitude: one element per norm, in any shape.
        dim: The norm is taken over every other dimension. As in PyTorch, -1 means over all of them.
    """
    w: Tensor = dispatch(WEIGHT, ("weight_norm", dim), (v, g))[0]
    return w


def weight_norm_interface(v: Tensor, g: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """(w, norms) for the first or the last dimension, counted from 0."""
    results: tuple[Tensor, Tensor] = dispatch(WEIGHT, ("weight_norm_interface", dim), (v, g))
    return results


def weight_norm_backward(w_grad: Tensor, v: Tensor, g: Tensor, norms: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """The gradients of v and g, given that of w. `dim` is as in `weight_norm_interface`."""
    results: tuple[Tensor, Tensor] = dispatch(WEIGHT, ("weight_norm_backward", dim), (v, g, in_memory(w_grad), norms))
    return results
