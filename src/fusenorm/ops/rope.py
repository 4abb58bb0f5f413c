"""`norm_rope` and its three paths."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .. import reference
from ..checks import check_rope
from ..kernels.spec import Formula
from ..norm import Norm
from ..operands import NormOptions, RopeOperands, RopeOptions, norm_of
from ..reference import Arithmetic
from ..runtime.launch import Launch
from ..runtime.layout import Memory, rope_launch, rotation_of, too_large
from ..runtime.orders import NoKernelOrder, NormInput, formula_of
from ..runtime.selfcheck import Postponed
from ..runtime.trace import Call
from .backward import recording
from .dispatch import Operation, Plan, dispatch, kernel_step, norm_parts, torch_plan
from .verdict import require_arithmetic, require_order


def norm_rope(
    x: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool, norm: Norm | nn.Module | None = None,
    across_heads: bool = False, arithmetic: Arithmetic = "separate", out: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """Normalise, then turn each pair (a, b) into (a * cos - b * sin, b * cos + a * sin).

    Args:
        x: [B, L, H, Dh], at any strides. The first 2P channels of each head are rotated.
        cos: One entry per pair. It broadcasts to [B, L, H, P], where 2P <= Dh.
        sin: Likewise.
        interleaved: Pair j is channels (2j, 2j + 1). If False, it is (j, j + P).
        norm: A `Norm`, an `nn.LayerNorm` or `nn.RMSNorm`, or None.
        across_heads: Normalise over all of a token's H * Dh channels, and not each head alone.
        arithmetic: Whose bits to give: those of "separate" products, a "complex" multiply, or "addcmul".
        out: Receives the result. It may be a strided view, or x itself.
    """
    form, weight, bias = norm_parts(norm, x)
    options = ("norm_rope", form, interleaved, across_heads, arithmetic)
    result: Tensor = dispatch(ROPE, options, (x, cos, sin, weight, bias, out))
    return result


def _describe(options: RopeOptions, o: RopeOperands) -> tuple[Launch, dict[str, Memory]]:
    """The one launch that does the whole operation, and the result that it writes."""
    norm = norm_of(options, o)
    across, formula = bool(norm and options.across_heads), Formula()
    heads, size = o.x.shape[2:]
    if norm is not None:
        # Where flatten cannot give a view, eager normalises a contiguous copy.
        copied = across and heads > 1 and size > 1 and o.x.stride(2) != size * o.x.stride(3)
        seen = o.x.new_empty((*o.x.shape[:2], heads * size), device="meta") if copied else o.x
        seen = seen.flatten(2) if across else seen
        formula = formula_of(NormOptions(*options.norm), o, NormInput([seen], tuple(seen.shape), fresh=copied))
    rotation = rotation_of(o.x, o.cos, o.sin, bool(options.interleaved), across, options.per_channel)
    rotation = replace(rotation, arithmetic=options.arithmetic, widened=options.widened)
    result = Memory.dense(tuple(o.x.shape), o.x.dtype) if o.out is None else Memory.of(o.out)
    return rope_launch(o, result, formula, rotation, norm.eps if norm else 0.0), {"out": result}


def _plan(options: RopeOptions, operands: RopeOperands, checked: None) -> Plan:
    return recording(ROPE, _forward_plan(options, operands), options, operands)


def _forward_plan(options: RopeOptions, operands: RopeOperands) -> Plan:
    x = operands.x
    if reason := too_large(x.shape):
        return torch_plan(ROPE, options, reason)
    try:
        waived = require_arithmetic(options.arithmetic, x.device)
    except NoKernelOrder as why:
        return torch_plan(ROPE, options, str(why))
    try:
        launch, results = _describe(options, operands)
        waived = require_order(launch, x.shape[: 2 if options.across_heads else 3].numel(), x.device) or waived
    except (NoKernelOrder, Postponed) as why:
        return Plan(Call(options.op, "split", str(why)), partial(_split, options), not isinstance(why, Postponed))
    return Plan(Call(options.op, "kernel", waived), kernel_step(launch, operands, results))


def _split(options: RopeOptions, tensors: Sequence[Any], addresses: list[int]) -> Any:
    """PyTorch's norm, and one kernel for the rotation."""
    o = RopeOperands(*tensors)
    norm = NormOptions(*options.norm).with_tensors(o)
    y = norm(o.x.flatten(2) if options.across_heads else o.x).to(o.x.dtype).reshape(o.x.shape)
    return dispatch(ROPE, options._replace(norm=None), RopeOperands(y, o.cos, o.sin, out=o.out), traced=False)


def _reference(options: RopeOptions, o: RopeOperands) -> Tensor:
    cos, sin = (t.to(torch.promote_types(t.dtype, torch.float32)) if options.widened else t for t in (o.cos, o.sin))
    if not options.per_channel:
        return reference.norm_rope(
            o.x, cos, sin, interleaved=options.interleaved, norm=norm_of(options, o),
            across_heads=options.across_heads, arithmetic=options.arithmetic, out=o.out,
        )  # fmt: skip
    x, width, axis = o.x, cos.shape[-1], -1 if options.interleaved else -2
    if (norm := norm_of(options, o)) is not None:
        x = norm(x.flatten(2) if options.across_heads else x).to(x.dtype).reshape(x.shape)
    a, b = x[..., :width].unflatten(-1, (width // 2, 2) if options.interleaved else (2, width // 2)).unbind(axis)
    y = x.clone(memory_format=torch.contiguous_format)
    y[..., :width] = x[..., :width] * cos + torch.stack([-b, a], axis).flatten(-2) * sin
    return y if o.out is None else o.out.copy_(y)


ROPE = Operation(RopeOptions, RopeOperands, check_rope, _reference, _plan, ("norm_rope",))
