"""PyTorch's weight-norm operators, whose names are private. They are used here alone."""

from __future__ import annotations

import torch
from torch import Tensor


def weight_norm(v: Tensor, g: Tensor, dim: int) -> Tensor:
    if v.ndim == 0:
        return torch._weight_norm(v[None], g.reshape(()), -1)[0]
    return torch._weight_norm(v, _kept(g, v, dim) if dim != -1 else g.reshape(1) if g.ndim > v.ndim else g, dim)


def weight_norm_interface(v: Tensor, g: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """(w, norms), for the first or last dimension. The operator does not look at strides."""
    w, norms = torch._weight_norm_interface(v.contiguous(), _kept(g, v, dim).contiguous(), dim)
    return w, norms.view(g.shape)


def weight_norm_backward(w_grad: Tensor, v: Tensor, g: Tensor, norms: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """The gradients of v and g, likewise."""
    operands = w_grad, v, _kept(g, v, dim), _kept(norms, v, dim)
    v_grad, g_grad = torch.ops.aten._weight_norm_interface_backward(*(t.contiguous() for t in operands), dim)
    return v_grad, g_grad.view(g.shape)


def _kept(t: Tensor, v: Tensor, dim: int) -> Tensor:
    """One value per norm, in the shape that broadcasts with v. Autograd and the compiler assume it."""
    return t.reshape([n if d == dim % v.ndim else 1 for d, n in enumerate(v.shape)])
