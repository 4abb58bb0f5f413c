"""One small call of everything that fusenorm has, each beside PyTorch's own. `fusenorm check` runs them."""

from __future__ import annotations

import copy
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import compile, ops, reference
from ..dispatch.norms import LAYER_NORM_FORM
from ..dispatch.selfcheck import verdict_of
from ..norm import Norm
from ..ops.activation.functions import activation
from ..ops.chain.trial import entries_check
from ..ops.group.spec import GroupOrder
from ..ops.group.trial import Case, group_check
from ..ops.rope.trial import form_check
from ..patching.deferred.scope import run_deferred
from ..runtime.trace import untraced
from ..runtime.waiting import settled
from .case import FP32, Maker
from .plain_dit import PlainDiT
from .plain_vae import PlainDecoder

_VECTORS = GroupOrder(512, vector=8)  # in fp16, this order shows every difference between the forms


class Pair(NamedTuple):
    fused: Callable[[], Any]
    stock: Callable[[], Any]
    exact: bool = True


def operations(new: Maker, tokens: int) -> dict[str, Pair]:
    """The tables are fp32, as Wan's are. An fp32 product that meets an add is where a compiler erases a rounding."""

    def both(op: str, *args: Any, **named: Any) -> Pair:
        return Pair(partial(getattr(ops, op), *args, **named), partial(getattr(reference, op), *args, **named))

    x, heads, maps = new(1, tokens, 1536), new(1, tokens, 12, 128), new(1, 128, tokens // 8, 64)
    gate, scale, shift = new(3, 1, 1, 1536, dtype=FP32)
    layer, affine = Norm("layer", upcast=True), {"weight": new(128), "bias": new(128), "activation": "silu"}
    pairs = {
        "gated add": both("gated_add", x, new(*x.shape), gate),
        "add, LayerNorm, modulate": both("add_norm_modulate", x, x, layer, gate=gate, scale=scale, shift=shift),
        "RMSNorm": both("norm_modulate", x, Norm("rms", new(1536))),
        "RMSNorm, written out": both("norm_modulate", x, Norm("rms_unfused", new(1536))),
    }
    for arithmetic in ("separate", "complex", "addcmul"):
        cos, sin = new(2, tokens, 1, 64, dtype=FP32)
        pairs[f"RoPE, {arithmetic}"] = both("norm_rope", heads, cos, sin, interleaved=True, arithmetic=arithmetic)
    return pairs | {
        "GroupNorm": both("group_norm", maps, 32, **affine),
        "GroupNorm, channels-last": both("group_norm", maps.to(memory_format=torch.channels_last), 32, **affine),
        "channel norm, l2": both("channel_norm", maps, "l2", **affine),
        "channel norm, rms": both("channel_norm", maps, "rms", **affine),
        "weight norm, dim 0": both("weight_norm", new(tokens, 512), new(tokens, 1), 0),
        "weight norm, dim 1": both("weight_norm", new(512, tokens), new(1, tokens), 1),
        "gated SiLU": Pair(partial(activation, "silu", x, x), lambda: torch.nn.functional.silu(x) * x),
        "gradients": Pair(partial(_gradients, ops, x, scale), partial(_gradients, reference, x, scale), exact=False),
    }


def models(new: Maker, tokens: int) -> dict[str, Pair]:
    with torch.random.fork_rng(devices=()):
        block, decoder = (m.to(new.device, torch.bfloat16) for m in (PlainDiT(4, 64, 2), PlainDecoder()))
    inputs, latents = (new(1, tokens, 64), new(1, 64), new(tokens, 32)), new(1, 16, tokens // 8, 64)

    def compiled() -> Any:
        compile(model := copy.deepcopy(block))
        with untraced():
            settled(partial(model, *inputs))
        return model(*inputs)

    return {
        "a compiled block": Pair(compiled, partial(block, *inputs)),
        "a small VAE": Pair(partial(run_deferred, decoder, latents.device, [latents], {}), partial(decoder, latents)),
    }


def forms(device: torch.device) -> dict[str, str]:
    """Which of the known forms PyTorch has here."""
    entries = dict(verdict_of(entries_check(), device))
    group = verdict_of(group_check(Case(torch.float16, True, True, _VECTORS)), device)
    return {
        "LayerNorm": verdict_of(LAYER_NORM_FORM, device) or "unknown",
        "GroupNorm": ", ".join(f"{name}={value}" for name, value in group._asdict().items()) if group else "unknown",
        "complex": (verdict_of(form_check("complex"), device) or "unknown").removeprefix("complex, "),
        "clamp": {0: "-0.0 is below 0.0", 1: "-0.0 stays"}.get(entries["clamp"], "unknown"),
        "unproven": ", ".join(sorted(name for name, form in entries.items() if form is None))
        or "no elementwise function",
    }


def _gradients(home: Any, x: Tensor, scale: Tensor) -> tuple[Tensor, ...]:
    leaves = [t.detach().requires_grad_() for t in (x, scale)]
    with torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):  # `trace` sees its own thread
        return torch.autograd.grad(home.norm_modulate(leaves[0], Norm("layer"), scale=leaves[1]), leaves, x.flip(1))
