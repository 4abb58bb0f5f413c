"""The residual block of the VAEs of Wan and Qwen-Image, inside a scope.

Their decoders run once for each frame and tile, so the host limits them. This makes one deferred call for each
convolution, where the stock block makes about fifteen.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...recognition.modules import is_pytorchs
from ...sites.slots import convolves_as_pytorch
from ..deferred.layouts import NotDeferred, can_be_new, layouts_of
from ..deferred.rules import value_of
from ..deferred.scope import Scope, in_one_call
from ..deferred.tensor import Deferred
from ..deferred.values import ChannelNorm, Concatenated, Normalised, Padded, Sliced
from ..rewrite import Rewrite, knows_method

CACHED_FRAMES = 2
_PADS = (1, 1, 1, 1, CACHED_FRAMES, 0)  # as `F.pad` takes them
_LAST_FRAMES = (slice(None), slice(None), slice(-CACHED_FRAMES, None))


def block(self: Any, x: Tensor, feat_cache: Any = None, feat_idx: Any = None) -> Any:
    if feat_cache is not None and feat_idx is not None:  # noqa: SIM102
        if (y := in_one_call(_both_halves, self, x, feat_cache, feat_idx[0])) is not None:
            feat_idx[0] += 2
            return y + self.conv_shortcut(x)
    return type(self).forward(self, x, feat_cache, *([] if feat_idx is None else [feat_idx]))


def _both_halves(scope: Scope, self: Any, x: Tensor, cache: Any, at: int) -> Tensor:
    """The branch's result. A decoder's memory peaks here, so each tensor is let go before the next one is made."""
    convolve, first = _half(scope, x, self.norm1, self.conv1, cache[at])
    convolve, second = _half(scope, convolve(), self.norm2, self.conv2, cache[at + 1])
    cache[at], cache[at + 1] = first, second  # from here on, nothing can send the call back to the stock block
    first.snapshot()
    y = convolve()
    second.snapshot()
    return y


def _half(scope: Scope, x: Tensor, norm: Any, conv: Any, cached: Any) -> tuple[Callable[[], Tensor], Deferred]:
    """A function for conv(silu(norm(x))) after the cached frames, and the last frames of the convolution's input."""
    gamma, frames = norm.gamma, value_of(x)
    wide, padded, kept = layouts_of(frames.device, _eager_tensors, *scope.described((x, gamma, cached)))
    if padded.dtype != frames.dtype or not can_be_new(wide):
        raise NotDeferred
    steps = f"mul {norm.scale}", "mul", f"add {norm.bias}", "silu"
    frames = new = frames.then(Normalised(frames, ChannelNorm("l2", 1e-12, wide.strides), steps, (gamma,)))
    if cached is not None:
        batch, channels, count, *picture = frames.shape
        joined = Concatenated((before := value_of(cached), frames), 2)
        frames = frames.then(joined, (batch, channels, before.shape[2] + count, *picture))
    pads = ((padded.shape[2] - frames.shape[2], 0), (1, 1), (1, 1))
    given = scope.deferred(frames.then(Padded(frames, pads, "constant"), padded.shape), padded)
    convolve = scope.convolution(given, conv.weight, conv.bias, conv.stride, conv.padding, conv.dilation, conv.groups)
    last = new if new.shape[2] >= CACHED_FRAMES else frames
    return convolve, scope.deferred(last.then(Sliced(last, _LAST_FRAMES), kept.shape), kept)


def _eager_tensors(x: Tensor, gamma: Tensor, cached: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """For their layouts alone: what the stock block normalises, what it convolves, and what it caches."""
    wide = x.float()
    y = F.silu(F.normalize(wide, dim=1).to(x.dtype) * 2 * gamma + 0)
    kept = y[_LAST_FRAMES].clone()
    if cached is None:
        return wide, F.pad(y, _PADS), kept
    if y.shape != x.shape or cached.dtype != y.dtype or cached.shape[2] > CACHED_FRAMES:
        raise ValueError("these are not the block's usual operands")
    if y.shape[2] < CACHED_FRAMES:
        kept = torch.cat([cached[:, :, -1].unsqueeze(2), kept], 2)
    return wide, F.pad(torch.cat([cached, y], 2), (*_PADS[:4], CACHED_FRAMES - cached.shape[2], 0)), kept


@dataclass(frozen=True)
class _Block(Rewrite):
    prefix: str = ""  # of the full names of upstream's classes

    @property
    def functions(self) -> tuple[str, ...]:
        return tuple(f"{self.prefix}{name}.forward" for name in ("ResidualBlock", "RMS_norm", "CausalConv3d"))

    def obstacle(self, module: Any) -> str | None:
        _, norms, convolutions = self.functions
        if reason := super().obstacle(module):
            return reason
        usual = is_pytorchs(module.nonlinearity, nn.SiLU) and is_pytorchs(module.dropout, nn.Dropout)
        usual = usual and not (module.dropout.training and module.dropout.p)
        usual = usual and sys.modules[self.cls.rpartition(".")[0]].CACHE_T == CACHED_FRAMES
        for norm, conv in ((module.norm1, module.conv1), (module.norm2, module.conv2)):
            usual = usual and knows_method(type(norm), "forward", norms) and norm.channel_first
            usual = usual and type(norm.bias) is type(norm.scale) is float
            usual = usual and knows_method(type(conv), "forward", convolutions) and tuple(conv._padding) == _PADS
            usual = usual and conv.padding_mode == "zeros" and convolves_as_pytorch(conv, nn.Conv3d)
        return None if usual else "its parts are not the usual ones"


_FILE = "diffusers.models.autoencoders.autoencoder_kl"
BLOCKS = {
    f"{prefix}ResidualBlock": _Block(f"{prefix}ResidualBlock", block, prefix=prefix)
    for prefix in (f"{_FILE}_wan.Wan", f"{_FILE}_qwenimage.QwenImage")
}
