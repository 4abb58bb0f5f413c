"""The convolutional autoencoders of diffusers, in both directions, and the samplers that its UNets share with them.

Their own code runs, with its work deferred: see `deferred`. So it needs no fingerprints.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor, nn

from ...runtime.device import DTYPES, facts
from ...runtime.dynamo import autocasts
from ...runtime.private import interference
from ...sites.slots import descendants, is_plain
from ...sites.stock import run_stock
from ...sites.timing import first_argument
from ..deferred.scope import run_deferred
from ..rewrite import OptionalRewrite
from .wan_vae import BLOCKS

_PACKAGES = ("builtins", "torch", "diffusers", "peft")  # whose code hands a tensor only to PyTorch's own functions


class _Deferring(OptionalRewrite):
    @property
    def functions(self) -> tuple[str, ...]:
        return BLOCKS[self.cls].functions if self.cls in BLOCKS else ()

    def obstacle(self, module: nn.Module) -> None:
        """There is no source to check."""

    def run(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        x = first_argument(args, kwargs)
        if reason := call_obstacle(module, x):
            return run_stock(module, reason, *args, **kwargs)
        if name := _foreign_part(module):
            return run_stock(module, f"its {name} has hooks, or code from another package", *args, **kwargs)
        return self.forward(type(module).forward, x.device, (module, *args), kwargs)

    def run_in_scope(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        quicker = BLOCKS.get(self.cls)
        if quicker is None or quicker.obstacle(module):
            return super().run_in_scope(module, args, kwargs)
        return quicker.forward(module, *args, **kwargs)


def call_obstacle(module: nn.Module, x: Any, device: torch.device | None = None) -> str | None:
    """Why this call of a convolutional module must run its stock code as it is. It works on `device`, or on x's."""
    if torch.compiler.is_compiling():
        return "it is being compiled"
    if type(x) is not Tensor or x.is_nested or x.ndim not in (4, 5) or x.dtype not in DTYPES or not x.numel():
        return "its input is not a plain feature map of bf16, fp16 or fp32"
    device = device or x.device
    if reason := interference() or facts(device).no_kernels:
        return reason
    return "autocast is on" if autocasts(device.type) else None


def _foreign_part(module: nn.Module) -> str | None:
    """The name of a module inside this one that must be given real tensors."""
    for part in (module, *descendants(module)):
        processor: Any = type(vars(part).get("processor"))
        if not (_is_known(type(part).forward, processor) and (part is module or is_plain(part))):
            return next(name for name, own in module.named_modules() if own is part) or "class"
    return None


@functools.lru_cache(maxsize=1024)
def _is_known(*code: Any) -> bool:
    return all(str(own.__module__).partition(".")[0] in _PACKAGES for own in code)


def _family(prefix: str, *classes: str) -> list[str]:
    return [f"autoencoders.{prefix}{name}" for name in classes]


# The blocks are listed too, so that they stay fused where another part of the whole has hooks.
_KL, _HALVES = "autoencoder_kl", ("Encoder3d", "Decoder3d")
_CLASSES = (
    *_family("vae.", "Encoder", "Decoder"),
    *_family(f"{_KL}_wan.Wan", *_HALVES, "ResidualBlock", "Resample"),
    *_family(f"{_KL}_qwenimage.QwenImage", *_HALVES, "ResidualBlock", "Resample"),
    *_family(f"{_KL}_qwenimage21.QwenImage21", *_HALVES, "ResidualBlock", "Resample"),
    *_family(f"{_KL}_hunyuan_video.HunyuanVideo", "Encoder3D", "Decoder3D", "ResnetBlockCausal3D", "UpsampleCausal3D"),
    *_family(f"{_KL}_hunyuanvideo15.HunyuanVideo15", "Encoder3D", "Decoder3D", "ResnetBlock"),
    *_family(f"{_KL}_ltx.LTXVideo", *_HALVES, "ResnetBlock3d"),
    *_family(f"{_KL}_ltx2.LTX2Video", *_HALVES, "ResnetBlock3d"),
    *_family(f"{_KL}_minimax_h3.MiniMaxH3Video", "Encoder3d", "ResnetBlock3d"),
    "upsampling.Upsample2D",
    "downsampling.Downsample2D",
)
REWRITES = tuple(_Deferring(f"diffusers.models.{name}", run_deferred, covers_parts=True) for name in _CLASSES)
