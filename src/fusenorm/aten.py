"""PyTorch's weight-norm operators, whose names are private. They are used here alone."""

from __future__ import annotations

import torch
from torch import Tensor


def weight_norm(v: Tensor, g: Tensor, dim: int) -> Tensor:
    return torch._weight_norm(v, g, dim)


def weight_norm_interface(v: Tensor, g: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """(w, norms), for the first or last dimension. The operator does not look at strides."""
    return torch._weight_norm_interface(v.contiguous(), g.contiguous(), dim)


def weight_norm_backward(w_grad: Tensor, v: Tensor, g: Tensor, norms: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """The gradients of v and g, likewise."""
    v_grad, g_grad = torch.ops.aten._weight_norm_interface_backward(
        *(t.contiguous() for t in (w_grad, v, g, norms)), dim
    )
    return v_grad, g_grad
