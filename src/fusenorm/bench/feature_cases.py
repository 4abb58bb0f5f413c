"""The operations on feature maps that `fusenorm bench ops` times, at the shapes of real VAEs."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import reference
from ..dispatch.operands import present
from ..ops.channel.functions import channel_norm_into
from ..ops.group.functions import group_norm_into
from ..ops.group.launch import group_launches, group_step
from ..ops.group.operands import GroupOperands, GroupOptions
from ..ops.group.trial import require_form
from ..ops.pointwise.functions import pointwise
from ..ops.pointwise.trial import require_silu
from ..reference import ChannelKind
from .case import FP32, Arguments, Case, Maker
from .timing import gpu_us

BF16 = torch.bfloat16
STATISTICS_SHAPE = (1, 128, 1024, 1024)


@dataclass(frozen=True)
class FeatureCase(Case):
    """A pass that has no public function. One of a patched VAE is channels-last, where eager has the stock layout."""

    functions: tuple[Callable[..., Any], ...] = ()  # fusenorm's and eager's

    @property
    def fused(self) -> Callable[..., Any]:
        return self.functions[0]

    @property
    def eager(self) -> Callable[..., Any]:
        return self.functions[1]


def _last(t: Tensor) -> Tensor:
    """The same shape and memory, with the channels as neighbours."""
    return t.view(len(t), *t.shape[2:], t.shape[1]).movedim(-1, 1)


def _empty_last(x: Tensor) -> Tensor:
    return _last(x.new_empty(x.shape))


def _group_norm(name: str, shape: tuple[int, ...], dtype: torch.dtype = BF16) -> Case:
    """It has to read x twice, which `results` counts."""

    def make(new: Maker) -> Arguments:
        return {"x": new(*shape, dtype=dtype), "weight": new(shape[1], dtype=dtype), "bias": new(shape[1], dtype=dtype)}

    def fused(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return group_norm_into(_empty_last(x), x, 32, weight, bias, 1e-6, ("silu",))

    def eager(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return reference.group_norm(x, 32, weight, bias, 1e-6, activation="silu")

    return FeatureCase(name, "group_norm", make, 2, (fused, eager))


def _add(name: str, shape: tuple[int, ...]) -> Case:
    def make(new: Maker) -> Arguments:
        return {"x": _last(new(*shape)), "bias": new(shape[1], 1, 1), "residual": new(*shape)}

    def fused(x: Tensor, bias: Tensor, residual: Tensor) -> Tensor:
        return pointwise((x, bias, residual, None), torch.empty_like(residual))

    return FeatureCase(name, "pointwise", make, 1, (fused, lambda x, bias, residual: residual + (x + bias)))


def _channel_norm(name: str, shape: tuple[int, ...], kind: ChannelKind, adds: bool, dtype: torch.dtype = BF16) -> Case:
    channels, strides = shape[1], torch.empty(shape, device="meta").stride()
    eps, scaled = (1e-12, True) if kind == "l2" else (1e-8, False)

    def make(new: Maker) -> Arguments:
        tensors = {"x": _last(new(*shape, dtype=dtype)), "bias": new(channels, 1, 1, 1, dtype=dtype)}
        tensors |= {"weight": new(channels, 1, 1, 1, dtype=dtype)} if scaled else {}
        return tensors | ({"residual": _last(new(*shape, dtype=dtype))} if adds else {})

    def fused(x: Tensor, bias: Tensor, weight: Tensor | None = None, residual: Tensor | None = None) -> Any:
        steps, terms = ((), []) if weight is None else ((f"mul {channels**0.5}", "mul", "add 0.0"), [weight])
        total = _empty_last(x) if adds else None
        y = channel_norm_into(
            _empty_last(x), (x, bias, residual, None), kind, eps, (*steps, "silu"), terms, strides, total
        )
        return (y, total) if adds else y

    def eager(x: Tensor, bias: Tensor, weight: Tensor | None = None, residual: Tensor | None = None) -> Any:
        h = (x + bias if residual is None else x + bias + residual).contiguous()
        y = reference.channel_norm(h, kind, eps=eps)
        y = torch.nn.functional.silu(y if weight is None else y * channels**0.5 * weight + 0.0)
        return (y, h) if adds else y

    return FeatureCase(name, "channel_norm", make, 1 + adds, (fused, eager))


FEATURE_CASES = [
    _group_norm("GroupNorm + SiLU, 128 x 1024 x 1024", STATISTICS_SHAPE),
    _group_norm("GroupNorm + SiLU, 512 x 256 x 256", (1, 512, 256, 256)),
    _add("Bias + residual, to contiguous, 128 x 1024 x 1024", STATISTICS_SHAPE),
    _channel_norm("Wan VAE norm, 96 x 4 x 480 x 832", (1, 96, 4, 480, 832), "l2", False),
    _channel_norm("Wan VAE add + norm, 192 x 4 x 240 x 416", (1, 192, 4, 240, 416), "l2", True),
    _channel_norm("Wan VAE norm in fp32, 96 x 4 x 480 x 832", (1, 96, 4, 480, 832), "l2", False, FP32),
    _channel_norm("LTX-2 VAE norm, 256 x 17 x 88 x 152", (1, 256, 17, 88, 152), "rms_divided", False),
]


def group_norm_parts(device: str) -> dict[str, float]:
    """Microseconds for GroupNorm's statistics and for its last pass, and for the quickest plain read of its input."""
    new = Maker(device)
    x, (weight, bias) = new(*STATISTICS_SHAPE), new(2, STATISTICS_SHAPE[1])
    operands = GroupOperands(x, weight, bias, _empty_last(x))
    options = GroupOptions("group_norm", 32, 1e-6, ("silu",))
    form, silu = require_form(options, operands), require_silu(options.steps, x.dtype, x.device)
    launches = group_launches(options, operands, form.verdict, silu.verdict)
    addresses = [t.data_ptr() for _, t in present(operands)]

    def without(*names: str) -> float:
        idle = {name: replace(getattr(launches, name), programs=0) for name in names}
        return gpu_us([partial(group_step(launches._replace(**idle), operands), operands, addresses)] * 4)

    read = min(gpu_us([partial(reduce, x.view(FP32))] * 4) for reduce in (torch.sum, torch.amax))
    return {"read": read, "statistics": without("pointwise"), "last pass": without("moments", "coefficients")}
