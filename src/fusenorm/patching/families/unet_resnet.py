"""diffusers' `ResnetBlock2D`, outside an autoencoder.

The host limits a UNet, so this does not pay for a scope of `deferred`. Each call reads the block's parts, and looks up
a `_Plan` by their layouts and settings. A plan holds no tensor and no module, so it cannot go stale.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...dispatch.held import HeldCall
from ...dispatch.operands import needs_gradient
from ...ops.convolution.operands import Convolution, Geometry, cudnn_settings
from ...ops.group.operands import GroupOptions
from ...ops.group.plan import GROUP_NORM
from ...ops.pointwise.operands import PointwiseOptions
from ...ops.pointwise.plan import POINTWISE
from ...recognition.modules import is_pytorchs
from ...runtime.cache import remember
from ...runtime.layout import ALIGNMENT, Memory, allocate, layout_of
from ...sites.slots import convolves_as_pytorch, is_plain, members
from ...sites.stock import run_stock
from ..deferred.convolution import Planned
from ..deferred.layouts import NotDeferred, outcome_of
from ..rewrite import OptionalRewrite
from .autoencoders import call_obstacle

_PLAIN = {Tensor, nn.Parameter, type(None)}
_PARTS = {
    "nonlinearity": nn.SiLU, "dropout": nn.Dropout, "norm1": nn.GroupNorm, "norm2": nn.GroupNorm,
    "conv1": nn.Conv2d, "conv2": nn.Conv2d, "conv_shortcut": nn.Conv2d,
}  # fmt: skip
_NAMES, _AFFINE = (*_PARTS, "time_emb_proj"), ("weight", "bias")


class _Plan(NamedTuple):
    conv1: Planned
    conv2: Planned
    shortcut: Planned | None
    middle: Memory  # eager's layout of the second norm's input
    result: Memory
    norm1: HeldCall
    norm2: HeldCall
    add_time: HeldCall
    relayout: HeldCall  # of the shortcut's input
    add_input: HeldCall


_plans: dict[tuple[Any, ...], _Plan] = {}


def block(self: Any, input_tensor: Tensor, temb: Any) -> Any:
    if not (reason := call_obstacle(self, input_tensor) or _unfit(self)):
        *parts, projection = members(self, _NAMES)
        reason = _unusual_part(parts) or _unusual_call(self, input_tensor, temb, projection, parts[-1])
    if not reason:
        try:
            return _fused(self, input_tensor, temb, projection, *parts[2:])
        except (NotDeferred, TypeError, ValueError):  # callers know PyTorch's errors
            reason = "its operands are not plain tensors that fit each other"
    return run_stock(self, reason, input_tensor, temb)


def _fused(self: Any, x: Tensor, temb: Any, projection: Any, *layers: Any) -> Tensor:
    """The layers are the two norms, the two convolutions and the shortcut."""
    if projection is not None:
        temb = projection(temb if self.skip_time_act else F.silu(temb))[:, :, None, None]
    norm1, norm2, device, tensors = layers[0], layers[1], x.device, [x, temb]
    key: tuple[Any, ...] = cudnn_settings(), self.time_embedding_norm
    key += norm1.num_groups, norm1.eps, norm2.num_groups, norm2.eps
    for layer in layers:
        tensors += (None, None) if layer is None else members(layer, _AFFINE)
    for conv in layers[2:]:
        key += () if conv is None else (conv.stride, conv.padding, conv.dilation)
    if not _PLAIN.issuperset(map(type, tensors)) or needs_gradient(*tensors):
        raise NotDeferred
    for t in tensors:
        key += (t,) if t is None else (t.shape, t.stride(), t.dtype, t.device, t.is_neg(), t.data_ptr() % ALIGNMENT)
    if (plan := _plans.get(key)) is None:
        plan = remember(_plans, key, _plan(self.time_embedding_norm, layers, tensors))

    gamma1, beta1, gamma2, beta2, weight1, bias1, weight2, bias2, skip_weight, skip_bias = tensors[2:]
    h = plan.norm1(x, gamma1, beta1, allocate(plan.conv1.x, device))
    h, bias = plan.conv1.run(h, weight1, bias1)
    added = temb if self.time_embedding_norm == "default" else None
    if bias is not None or added is not None or h.stride() != plan.middle.strides:
        h = plan.add_time(h, bias, added, None, allocate(plan.middle, device))
    terms: tuple[Tensor, ...] = ()
    if self.time_embedding_norm == "scale_shift":
        scale, shift = temb.chunk(2, 1)
        terms = 1 + scale, shift
    h = plan.norm2(h, gamma2, beta2, allocate(plan.conv2.x, device), *terms)
    h, bias = plan.conv2.run(h, weight2, bias2)
    if plan.shortcut is not None:
        if x.stride() != plan.shortcut.x.strides:
            x = plan.relayout(x, None, None, None, allocate(plan.shortcut.x, device))
        x, skip_bias = plan.shortcut.run(x, skip_weight, skip_bias)
    out = plan.add_input(h, bias, x, skip_bias, allocate(plan.result, device))
    return out if self.output_scale_factor == 1 else out / self.output_scale_factor


def _plan(time_embedding_norm: str, layers: tuple[Any, ...], tensors: list[Any]) -> _Plan:
    """Follows the stock block's layouts from step to step. Raises `NotDeferred` unless all operands fit."""
    x, temb = tensors[:2]
    if any(t is not None and (t.dtype != x.dtype or t.device != x.device or t.is_neg()) for t in tensors):
        raise NotDeferred

    def after(function: Any, *args: Any) -> Memory:
        return outcome_of(x.device, function, *args).layout

    def norm(layer: Any, *steps: str) -> HeldCall:
        return HeldCall(GROUP_NORM, GroupOptions("group_norm", layer.num_groups, layer.eps, (*steps, "silu")))

    def convolution(conv: Any, source: Memory) -> Planned:
        sizes, weight, bias = (conv.stride, conv.padding, conv.dilation), conv.weight, conv.bias
        if any(type(size) is not tuple or len(size) != 2 for size in sizes):
            raise NotDeferred
        call = Convolution(source, layout_of(weight), bias is not None, Geometry(*sizes))
        return Planned.of(x.device, call, None if bias is None else layout_of(bias))

    seen, modulated = layout_of(x), time_embedding_norm == "scale_shift"
    conv1 = convolution(layers[2], after(F.group_norm, seen, layers[0].num_groups))
    middle = conv1.result
    if temb is not None and temb.shape not in [(n, middle.shape[1] * (1 + modulated), 1, 1) for n in (1, len(x))]:
        raise NotDeferred
    if temb is not None and time_embedding_norm == "default":
        middle = after(torch.add, middle, layout_of(temb))
    conv2 = convolution(layers[3], after(F.group_norm, middle, layers[1].num_groups))
    shortcut = None if layers[4] is None else convolution(layers[4], seen)
    skip = seen if shortcut is None else shortcut.result
    if skip.shape != conv2.result.shape:
        raise NotDeferred
    norms = norm(layers[0]), norm(layers[1], *("mul", "add") * modulated)
    passes = [HeldCall(POINTWISE, PointwiseOptions("pointwise", ())) for _ in range(3)]
    return _Plan(conv1, conv2, shortcut, middle, after(torch.add, skip, conv2.result), *norms, *passes)


def _unfit(self: Any) -> str | None:
    return None if self.upsample is None and self.downsample is None else "it changes the resolution"


def _unusual_part(parts: list[Any]) -> str | None:
    for part, (name, cls) in zip(parts, _PARTS.items()):  # noqa: B905
        if part is None:
            usual = name == "conv_shortcut"
        elif not (is_pytorchs(part, cls) and is_plain(part)):
            usual = False
        elif cls is nn.Conv2d:
            usual = part.groups == 1 and part.padding_mode == "zeros" and convolves_as_pytorch(part, cls)
        else:
            usual = cls is nn.GroupNorm or not (part.inplace or (cls is nn.Dropout and part.training and part.p))
        if not usual:
            return f"its {name} has hooks, or is not a usual {cls.__name__} in evaluation mode"
    return None


def _unusual_call(self: Any, x: Tensor, temb: Any, projection: Any, shortcut: Any) -> str | None:
    if self.training and shortcut is not None:
        return "it is in training mode"
    if x.ndim != 4 or x.data_ptr() % ALIGNMENT or 0 in x.stride():
        return "its input is an unaligned or broadcast view"
    if (temb is None) != (projection is None) or (temb is None and self.time_embedding_norm == "scale_shift"):
        return "its time embedding does not go through its own projection"
    if temb is None:
        return None
    if type(temb) is not Tensor or temb.dtype != x.dtype or temb.ndim != 2 or temb.shape[0] not in (1, x.shape[0]):
        return "its time embedding is not a plain [N, D] tensor of the input's dtype"
    return None if is_plain(projection) else "its time_emb_proj has hooks"


_RESNET = "diffusers.models.resnet.ResnetBlock2D"
REWRITES = (OptionalRewrite(_RESNET, block, unfit=_unfit, covers_parts=True),)
