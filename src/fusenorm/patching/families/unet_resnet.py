"""diffusers' `ResnetBlock2D`, outside an autoencoder.

The host limits a UNet, so this builds the values of `deferred` directly, and does not pay for a scope.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...dispatch.operands import needs_gradient
from ...recognition.modules import is_pytorchs
from ...runtime.layout import Memory
from ..deferred.convolution import Convolution, Geometry, convolve, cudnn_settings
from ..deferred.layouts import ALIGNMENT, NotDeferred, allocate, layout_of, outcome_of
from ..deferred.rules import with_step
from ..deferred.values import GroupNorm, Normalised, Sum, Value
from ..rewrite import OptionalRewrite, run_stock
from ..slots import convolves_as_pytorch, is_plain
from .autoencoders import call_obstacle, run_small

# Of each item of the input. Below this, the rewrite costs the host more than it saves the GPU. PyTorch's GroupNorm is
# slowest on a small batch, so a larger one counts as no more than eight items.
LEAST_ELEMENTS = 2**21
_PLAIN = (Tensor, nn.Parameter, type(None))


def block(self: Any, input_tensor: Tensor, temb: Any) -> Any:
    if not torch.compiler.is_compiling() and _is_small(input_tensor):
        return run_small(self, input_tensor, temb)
    if reason := call_obstacle(self, input_tensor, temb) or _unfit(self) or _obstacle(self, input_tensor, temb):
        return run_stock(self, reason, input_tensor, temb)
    try:
        return _fused(self, input_tensor, temb)
    except NotDeferred:
        return run_stock(self, "its operands do not fit each other", input_tensor, temb)


def _fused(self: Any, input_tensor: Tensor, temb: Any) -> Tensor:
    x, seen, device = Value.of(input_tensor), layout_of(input_tensor), input_tensor.device
    settings = cudnn_settings()
    h, layout = _normalised(x, seen, self.norm1)
    h, layout = _convolved(with_step(h, "silu"), layout, self.conv1, settings)
    if self.time_emb_proj is not None:
        temb = self.time_emb_proj(temb if self.skip_time_act else F.silu(temb))[:, :, None, None]
    if self.time_embedding_norm == "default" and temb is not None:
        h, layout = _added(h, layout, temb)
    h, layout = _normalised(h, layout, self.norm2)
    if self.time_embedding_norm == "scale_shift":
        scale, shift = temb.chunk(2, 1)
        h = with_step(with_step(h, "mul", 1 + scale), "add", shift)
    h, layout = _convolved(with_step(h, "silu"), layout, self.conv2, settings)
    if self.conv_shortcut is not None:
        x, seen = _convolved(x, seen, self.conv_shortcut, settings)
    out = allocate(outcome_of(device, torch.add, seen, layout).layout, device)
    Sum(h, x).write(out, private=False)
    return out if self.output_scale_factor == 1 else out / self.output_scale_factor


def _is_small(x: Any) -> bool:
    return type(x) is Tensor and x.ndim == 4 and not x.is_nested and x.numel() < LEAST_ELEMENTS * min(len(x), 8)


def _unfit(self: Any) -> str | None:
    return None if self.upsample is None and self.downsample is None else "it changes the resolution"


def _obstacle(self: Any, x: Tensor, temb: Any) -> str | None:
    for name, cls in _PARTS:
        part = getattr(self, name)
        if part is None and name == "conv_shortcut":
            continue
        if part is None or not (is_pytorchs(part, cls) and is_plain(part) and _is_usual(part, cls, x)):
            return f"its {name} has hooks, or is not a usual {cls.__name__} of the input's dtype"
    if (self.dropout.training and self.dropout.p) or (self.training and self.conv_shortcut is not None):
        return "it is in training mode"
    if x.ndim != 4 or x.data_ptr() % ALIGNMENT or 0 in x.stride() or x.shape[1] != self.norm1.num_channels:
        return "its input is an unaligned or broadcast view, or has other channels than the block's"
    if (temb is None) != (self.time_emb_proj is None) or (temb is None and self.time_embedding_norm == "scale_shift"):
        return "its time embedding does not go through its own projection"
    if temb is not None and (
        type(temb) is not Tensor or temb.dtype != x.dtype or temb.shape[:-1] not in ((1,), x.shape[:1])
    ):
        return "its time embedding is not a plain [N, D] tensor of the input's dtype"
    if self.time_emb_proj is not None and not is_plain(self.time_emb_proj):
        return "its time_emb_proj has hooks"
    return None


def _is_usual(part: Any, cls: type, x: Tensor) -> bool:
    if cls is nn.SiLU or cls is nn.Dropout:
        return not part.inplace
    weight, bias = part.weight, part.bias
    if type(weight) not in _PLAIN or type(bias) not in _PLAIN or needs_gradient(weight, bias):
        return False
    if any(t is not None and (t.dtype != x.dtype or t.device != x.device) for t in (weight, bias)):
        return False
    if cls is nn.GroupNorm:
        return True
    spelled_out = type(part.stride) is type(part.padding) is type(part.dilation) is tuple and len(part.padding) == 2
    return spelled_out and part.groups == 1 and part.padding_mode == "zeros" and convolves_as_pytorch(part, nn.Conv2d)


def _normalised(x: Value, seen: Memory, norm: Any) -> tuple[Value, Memory]:
    layout = outcome_of(x.device, F.group_norm, seen, norm.num_groups).layout
    return x.then(Normalised(x, GroupNorm(norm.num_groups, norm.weight, norm.bias, norm.eps, seen.strides))), layout


def _convolved(x: Value, seen: Memory, conv: Any, settings: tuple[Any, ...]) -> tuple[Value, Memory]:
    weight, bias, geometry = conv.weight, conv.bias, Geometry(conv.stride, conv.padding, conv.dilation)
    return convolve(x, weight, bias, Convolution(seen, layout_of(weight), bias is not None, geometry), settings)


def _added(x: Value, seen: Memory, temb: Tensor) -> tuple[Value, Memory]:
    return x.then(Sum(x, Value.of(temb))), outcome_of(x.device, torch.add, seen, layout_of(temb)).layout


_PARTS = [
    ("norm1", nn.GroupNorm), ("norm2", nn.GroupNorm), ("nonlinearity", nn.SiLU), ("dropout", nn.Dropout),
    ("conv1", nn.Conv2d), ("conv2", nn.Conv2d), ("conv_shortcut", nn.Conv2d),
]  # fmt: skip
REWRITES = (OptionalRewrite("diffusers.models.resnet.ResnetBlock2D", block, unfit=_unfit),)
