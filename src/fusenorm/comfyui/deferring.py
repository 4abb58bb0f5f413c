"""The way of the convolutional VAEs: their own code, with its work deferred, as `patch` runs those of diffusers.

It needs no trace. One of a video's decoder would take many seconds, for each state of its cache of frames.
"""

from __future__ import annotations

from typing import Any

from torch import nn

from ..patching.deferred.scope import run_deferred
from ..patching.families.autoencoders import call_obstacle
from ..runtime.trace import Tally, counted_in
from ..sites import slots, timing
from . import layers

FOREIGN = "it has hooks, or layers of another package"

# Their code hands a tensor only to PyTorch's own functions.
_KNOWN = {
    "comfy.ldm.modules.diffusionmodules.model": ("Encoder", "Decoder"),  # SD, Flux and HunyuanVideo
    "comfy.ldm.wan.vae": ("Encoder3d", "Decoder3d"),  # Qwen-Image too
    "comfy.ldm.wan.vae2_2": ("Encoder3d", "Decoder3d"),
    "comfy.ldm.lightricks.vae.causal_video_autoencoder": ("Encoder", "Decoder"),
}


def is_known(half: nn.Module) -> bool:
    return type(half).__name__ in _KNOWN.get(type(half).__module__, ())


def kind_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    """Its first entry is the device that does the work. LTX's encoder moves its video there in pieces."""
    given_on, *rest = timing.kind_of(args, kwargs)
    return kwargs.get("device") or given_on, *rest


def obstacle(half: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
    if reason := call_obstacle(half, timing.first_argument(args, kwargs), kind_of(args, kwargs)[0]):
        return reason
    parts: list[Any] = slots.descendants(half)
    is_own = all(type(part).forward.__module__.startswith(("torch.", "comfy.")) for part in parts)
    return None if is_own and all(map(slots.is_plain, parts)) else FOREIGN


def run(half: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], tally: Tally) -> Any:
    """A `Way`."""
    device = kind_of(args, kwargs)[0]
    with layers.deferrable():
        return counted_in(tally, run_deferred, type(half).forward, device, (half, *args), kwargs)
