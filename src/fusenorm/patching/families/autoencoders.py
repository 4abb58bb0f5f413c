"""The convolutional autoencoders of diffusers, in both directions, and the samplers that its UNets share with them.

Their own code runs, with its work deferred: see `deferred`. So it needs no fingerprints.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor, nn

from ...dispatch.operands import needs_gradient
from ...runtime.device import DTYPES, facts
from ...runtime.dynamo import autocasts
from ...runtime.private import interference
from ...sites.slots import descendants, is_plain
from ...sites.stock import run_stock
from ..deferred.scope import run_deferred
from ..rewrite import OptionalRewrite, Rewrite
from .wan_vae import BLOCKS

# Deferring about doubles the host's work, so it pays only where the GPU has enough to do. Each class has its own least
# size, from the sizes at which it broke even on an H100. They are all multiplied by this.
SIZE_FACTOR = 1
_PACKAGES = ("builtins", "torch", "diffusers", "peft")  # whose code hands a tensor only to PyTorch's own functions


class _Deferring(OptionalRewrite):
    @property
    def functions(self) -> tuple[str, ...]:
        return BLOCKS[self.cls].functions if self.cls in BLOCKS else ()

    def obstacle(self, module: nn.Module) -> None:
        """There is no source to check."""

    def run(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        x: Any = next(iter((*args, *kwargs.values())), None)
        if reason := call_obstacle(module, x, *args, *kwargs.values()):
            return run_stock(module, reason, *args, **kwargs)
        if name := _foreign_part(module):
            return run_stock(module, f"its {name} has hooks, or code from another package", *args, **kwargs)
        return self.forward(type(module).forward, x.device, (module, *args), kwargs)

    def run_in_scope(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        quicker = BLOCKS.get(self.cls)
        if quicker is None or quicker.obstacle(module):
            return super().run_in_scope(module, args, kwargs)
        return quicker.forward(module, *args, **kwargs)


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
    for part in (module, *descendants(module)):
        processor: Any = type(vars(part).get("processor"))
        if not (_is_known(type(part).forward, processor) and (part is module or is_plain(part))):
            return next(name for name, own in module.named_modules() if own is part) or "class"
    return None


@functools.lru_cache(maxsize=1024)
def _is_known(*code: Any) -> bool:
    return all(str(own.__module__).partition(".")[0] in _PACKAGES for own in code)


def _rewrite(name: str, least: int, whole: bool = False) -> Rewrite:
    """`least` is of the input: pixels for a whole encoder or decoder, and otherwise elements."""

    def is_small(module: nn.Module, x: Tensor) -> bool:
        return x.ndim > 3 and not x.is_nested and x.numel() < least * SIZE_FACTOR * (x.shape[1] if whole else 1)

    return _Deferring(f"diffusers.models.{name}", run_deferred, is_small=is_small, covers_parts=True)


def _family(prefix: str, wholes: dict[str, int], *blocks: str) -> list[Rewrite]:
    """The blocks are listed too, so that they stay fused where another part of the whole has hooks."""
    prefix = f"autoencoders.{prefix}"
    rewrites = [_rewrite(prefix + name, least, whole=True) for name, least in wholes.items()]
    return rewrites + [_rewrite(prefix + name, 2**25) for name in blocks]


_KL, _WAN_BLOCKS = "autoencoder_kl", ("ResidualBlock", "Resample")
REWRITES = (
    *_family("vae.", {"Encoder": 250_000, "Decoder": 2500}),
    *_family(f"{_KL}_wan.Wan", {"Encoder3d": 350_000, "Decoder3d": 1200}, *_WAN_BLOCKS),
    *_family(f"{_KL}_qwenimage.QwenImage", {"Encoder3d": 350_000, "Decoder3d": 2900}, *_WAN_BLOCKS),
    *_family(f"{_KL}_qwenimage21.QwenImage21", {"Encoder3d": 600_000, "Decoder3d": 1500}, *_WAN_BLOCKS),
    *_family(
        f"{_KL}_hunyuan_video.HunyuanVideo", {"Encoder3D": 400_000, "Decoder3D": 2000},
        "ResnetBlockCausal3D", "UpsampleCausal3D",
    ),
    *_family(f"{_KL}_hunyuanvideo15.HunyuanVideo15", {"Encoder3D": 600_000, "Decoder3D": 700}, "ResnetBlock"),
    *_family(f"{_KL}_ltx.LTXVideo", {"Encoder3d": 8_000_000, "Decoder3d": 1200}, "ResnetBlock3d"),
    *_family(f"{_KL}_ltx2.LTX2Video", {"Encoder3d": 8_000_000, "Decoder3d": 1200}, "ResnetBlock3d"),
    *_family(f"{_KL}_minimax_h3.MiniMaxH3Video", {"Encoder3d": 500_000}, "ResnetBlock3d"),
    _rewrite("upsampling.Upsample2D", 2**23),
    _rewrite("downsampling.Downsample2D", 2**25),
)  # fmt: skip
