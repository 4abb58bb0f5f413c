"""The convolutional autoencoders of diffusers, in both directions, and the samplers that its UNets share with them.

Their own code runs, with its work deferred: see `deferred`. So there is no source to fingerprint.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ...dispatch.operands import needs_gradient
from ...runtime.device import DTYPES, facts
from ...runtime.dynamo import autocasts
from ...runtime.private import interference
from ..deferred.scope import run_deferred
from ..rewrite import OptionalRewrite, Rewrite, run_stock
from ..slots import children, is_plain

# Of the picture or the video. Below this, deferring costs the host more than it saves the GPU.
LEAST_PIXELS = 2**16
_PACKAGES = ("builtins", "torch", "diffusers", "peft")  # whose code hands a tensor only to PyTorch's own functions


@dataclass(frozen=True)
class _Deferring(OptionalRewrite):
    scale: int = 1  # about how many of the picture's pixels lie along the side of one of the input's

    @property
    def functions(self) -> tuple[str, ...]:
        return ()

    def obstacle(self, module: nn.Module) -> None:
        """There is no source to check."""

    def run(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        x: Any = next(iter((*args, *kwargs.values())), None)
        if reason := call_obstacle(module, x, *args, *kwargs.values()):
            return run_stock(module, reason, *args, **kwargs)
        if x.numel() // x.shape[1] * self.scale**2 < LEAST_PIXELS:
            return run_stock(module, "PyTorch's own kernels are as quick at this size", *args, **kwargs)
        if name := _foreign_part(module):
            return run_stock(module, f"its {name} has hooks, or code from another package", *args, **kwargs)
        return self.forward(type(module).forward, x.device, (module, *args), kwargs)


def call_obstacle(module: nn.Module, x: Any, *others: Any) -> str | None:
    """Why this call of a convolutional module must run its stock code as it is."""
    if torch.compiler.is_compiling():
        return "it is being compiled"
    if type(x) is not Tensor or x.is_nested or x.ndim not in (4, 5) or x.dtype not in DTYPES or not x.numel():
        return "its input is not a plain feature map of bf16, fp16 or fp32"
    if reason := interference() or facts(x.device).no_kernels:
        return reason
    if torch.is_grad_enabled() and needs_gradient(
        x, *[t for t in others if isinstance(t, Tensor)], *module.parameters()
    ):
        return "it needs a gradient"
    return "autocast is on" if autocasts(x.device.type) else None


def _foreign_part(module: nn.Module) -> str | None:
    """The name of a module inside this one that must be given real tensors."""
    waiting = [module]
    for part in waiting:  # `named_modules` would take three times as long
        processor: Any = type(vars(part).get("processor"))
        if not (_is_known(type(part).forward, processor) and (part is module or is_plain(part))):
            return next(name for name, own in module.named_modules() if own is part) or "class"
        waiting += children(part)
    return None


@functools.lru_cache(maxsize=1024)
def _is_known(*code: Any) -> bool:
    return all(str(own.__module__).partition(".")[0] in _PACKAGES for own in code)


def _rewrite(name: str, scale: int) -> Rewrite:
    return _Deferring(f"diffusers.models.{name}", run_deferred, unfit=lambda module: None, quiet=True, scale=scale)


def _family(file: str, prefix: str, scale: int, encoder: str, decoder: str | None, *blocks: str) -> list[Rewrite]:
    """The blocks are listed too, so that they stay fused where another part of the whole has hooks."""
    scales = {encoder: 1} | ({decoder: scale} if decoder else {}) | dict.fromkeys(blocks, 2)
    return [_rewrite(f"{file}.{prefix}{name}", own) for name, own in scales.items()]


_WAN = ("Encoder3d", "Decoder3d", "ResidualBlock", "Resample")
_LTX = ("Encoder3d", "Decoder3d", "ResnetBlock3d")
_KL = "autoencoders.autoencoder_kl"
REWRITES = (
    *_family("autoencoders.vae", "", 8, "Encoder", "Decoder"),
    _rewrite("upsampling.Upsample2D", 4),
    _rewrite("downsampling.Downsample2D", 2),
    *_family(f"{_KL}_wan", "Wan", 8, *_WAN),
    *_family(f"{_KL}_qwenimage", "QwenImage", 8, *_WAN),
    *_family(f"{_KL}_qwenimage21", "QwenImage21", 16, *_WAN),
    *_family(
        f"{_KL}_hunyuan_video", "HunyuanVideo", 8, "Encoder3D", "Decoder3D", "ResnetBlockCausal3D", "UpsampleCausal3D"
    ),
    *_family(f"{_KL}_hunyuanvideo15", "HunyuanVideo15", 16, "Encoder3D", "Decoder3D", "ResnetBlock"),
    *_family(f"{_KL}_ltx", "LTXVideo", 16, *_LTX),
    *_family(f"{_KL}_ltx2", "LTX2Video", 16, *_LTX),
    *_family(f"{_KL}_minimax_h3", "MiniMaxH3Video", 16, "Encoder3d", None, "ResnetBlock3d"),
)
