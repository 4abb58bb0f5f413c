"""PyTorch's weight-norm operators, whose names are private. They are used here alone.

If one is gone, its formula stands in. The kernel's sums differ from that, so the self-check then chooses the formula.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor


def weight_norm(v: Tensor, g: Tensor, dim: int) -> Tensor:
    if not hasattr(torch, "_weight_norm"):
        return _formula(v, g.reshape(()) if dim == -1 or v.ndim == 0 else _kept(g, v, dim))[0]
    if v.ndim == 0:
        return torch._weight_norm(v[None], g.reshape(()), -1)[0]
    return torch._weight_norm(v, _kept(g, v, dim) if dim != -1 else g.reshape(1) if g.ndim > v.ndim else g, dim)


def weight_norm_interface(v: Tensor, g: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """(w, norms), for the first or last dimension. The operator ignores strides, so it gets contiguous tensors."""
    if hasattr(torch, "_weight_norm_interface"):
        w, norms = torch._weight_norm_interface(v.contiguous(), _kept(g, v, dim).contiguous(), dim)
    else:
        w, norms = _formula(v.contiguous(), _kept(g, v, dim))
    return w, norms.view(g.shape)


def weight_norm_backward(w_grad: Tensor, v: Tensor, g: Tensor, norms: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """The gradients of v and g, for the first or last dimension."""
    operands = w_grad, v, _kept(g, v, dim), _kept(norms, v, dim)
    operator: Any = getattr(torch.ops.aten, "_weight_norm_interface_backward", _backward_formula)
    v_grad, g_grad = operator(*(t.contiguous() for t in operands), dim)
    return v_grad, g_grad.view(g.shape)


def _formula(v: Tensor, g: Tensor) -> tuple[Tensor, Tensor]:
    norms = v.to(torch.promote_types(v.dtype, torch.float32)).square().sum_to_size(g.shape).sqrt()
    return (v * (g / norms)).to(v.dtype), norms


def _backward_formula(w_grad: Tensor, v: Tensor, g: Tensor, norms: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    g_grad = (w_grad * (unit := v / norms)).sum_to_size(g.shape)
    return ((w_grad - unit * g_grad) * (g / norms)).to(v.dtype), g_grad.to(g.dtype)


def _kept(t: Tensor, v: Tensor, dim: int) -> Tensor:
    """One value per norm, in the shape that broadcasts with v. Autograd and the compiler assume it."""
    return t.reshape([n if d == dim % v.ndim else 1 for d, n in enumerate(v.shape)])
