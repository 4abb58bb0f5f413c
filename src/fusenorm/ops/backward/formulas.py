"""The gradients of the row and rope operations in plain PyTorch: the same formulas as the backward kernel's.

They handle the calls that the kernel cannot, and they can be differentiated again.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ...reference import rows_of
from ...runtime.layout import Shape
from .operands import BackwardOperands, BackwardOptions, Wanted


def gradients(options: BackwardOptions, operands: BackwardOperands) -> tuple[Tensor, ...]:
    """One new tensor for each of `options.wanted`."""
    wide = torch.float64 if any(t is not None and t.dtype == torch.float64 for t in operands) else torch.float32
    o: Any = BackwardOperands(*(t if t is None or t is operands.indices else t.to(wide) for t in operands))
    wanted = [Wanted(*w) for w in options.wanted]
    full = _full_gradients(options, o, {w.quantity for w in wanted})
    results = []
    for w in wanted:
        grad, shape = full[w.quantity], w.shape(options, operands)
        if options.is_indexed(w.quantity, operands):
            grad = _by_entry(grad, o.indices, shape)
        results.append(grad.sum_to_size(shape).to(w.dtype, copy=True, memory_format=torch.contiguous_format))
    return tuple(results)


def _full_gradients(options: BackwardOptions, o: Any, names: set[str]) -> dict[str, Tensor]:
    """The gradients before they are summed over the dimensions along which their operands were broadcast."""
    gate, scale = (_table(options, o, name) for name in ("gate", "scale"))
    h, grads, dh = o.stream, {}, o.sum_grad
    if options.adds:
        h = h + (o.branch if gate is None else o.branch * gate)
    if (dy := o.out_grad) is not None:
        layer, weight = options.kind == "layer", o.weight + 1 if options.unit_offset else o.weight
        z = h = _flattened(h) if options.across_heads else h
        if options.kind is not None:
            h = h - h.mean(-1, keepdim=True) if layer else h
            z = h * (rstd := (h.square().mean(-1, keepdim=True) + options.eps).rsqrt())
        if names & {"scale", "cos", "sin"}:
            normed = z if weight is None else z * weight
            normed = normed if o.bias is None else normed + o.bias
        if "scale" in names:
            grads["scale"] = dy * normed
        if names & {"cos", "sin"}:
            grads |= _of_angles(options, o, normed.reshape(dy.shape))
        grads["shift"] = dy
        if o.cos is not None:
            dy = _counter_rotated(options, o)
            dy = _flattened(dy) if options.across_heads else dy
        grads["bias"] = dy = dy if scale is None else dy * (options.scale_offset + scale)
        if "weight" in names:
            grads["weight"] = dy * z
        dz = dy if weight is None else dy * weight
        if options.kind is not None:
            dz = dz.sum_to_size(z.shape)
            dz = dz - dz.mean(-1, keepdim=True) if layer else dz
            dz = (dz - z * (dz * z).mean(-1, keepdim=True)) * rstd
        dz = dz.reshape(o.out_grad.shape) if options.across_heads else dz
        dh = dz if dh is None else dh + dz.sum_to_size(dh.shape)
    if "gate" in names:
        grads["gate"] = dh * o.branch
    if "branch" in names:
        grads["branch"] = dh if gate is None else dh * gate
    return grads | {"stream": dh}


def _table(options: BackwardOptions, o: BackwardOperands, name: str) -> Any:
    table, term = getattr(o, name), getattr(o, name + "_term")
    index = o.indices if options.is_indexed(name, o) else None
    return None if table is None else rows_of(table if term is None else (table, term), index)


def _by_entry(grad: Tensor, index: Tensor, shape: Shape) -> Tensor:
    """[..., B, L, D] summed over the tokens that chose each row of a table. `index_put` sums in a fixed order."""
    if len(shape) < 2 or shape[-2] == 1:
        return grad
    grad = grad.sum_to_size(grad.shape[-3:])
    batch = torch.arange(len(grad), device=grad.device)[:, None]
    entries = (batch, index.long().expand(grad.shape[:2]))
    return grad.new_zeros((len(grad), shape[-2], grad.shape[-1])).index_put(entries, grad, accumulate=True)


def _halves(options: BackwardOptions, o: Any, t: Tensor) -> tuple[Tensor, ...]:
    """The first and the second channel of each pair."""
    p = o.cos.shape[-1] // (1 + options.per_channel)
    return (t[..., 0 : 2 * p : 2], t[..., 1 : 2 * p : 2]) if options.interleaved else (t[..., :p], t[..., p : 2 * p])


def _whole(options: BackwardOptions, a: Tensor, b: Tensor) -> Tensor:
    return _flattened(torch.stack([a, b], -1 if options.interleaved else -2))


def _flattened(t: Tensor) -> Tensor:
    """The last two dimensions as one. The batching of `jacobian(vectorize=True)` has no rule for `flatten`."""
    return t.reshape(*t.shape[:-2], t.shape[-2] * t.shape[-1])


def _counter_rotated(options: BackwardOptions, o: Any) -> Tensor:
    u, v = _halves(options, o, o.out_grad)
    tables = (o.cos, o.sin.expand(*o.sin.shape[:-1], o.cos.shape[-1]))
    (cos_a, cos_b), (sin_a, sin_b) = (_halves(options, o, t) if options.per_channel else (t, t) for t in tables)
    turned = _whole(options, u * cos_a + v * sin_b, v * cos_b - u * sin_a)
    return torch.cat([turned, o.out_grad[..., turned.shape[-1] :]], -1)


def _of_angles(options: BackwardOptions, o: Any, normed: Tensor) -> dict[str, Tensor]:
    (u, v), (a, b) = _halves(options, o, o.out_grad), _halves(options, o, normed)
    terms = {"cos": (u * a, v * b), "sin": (-u * b, v * a)}
    return {name: _whole(options, *both) if options.per_channel else both[0] + both[1] for name, both in terms.items()}
