"""The little of ComfyUI's behaviour that the nodes rely on, and two small models."""

import copy
import functools
import threading
import types

import torch
import torch.nn.functional as F
from support import DEVICE
from torch import nn

WIDTH = 8


def operations(lending=False):
    """In place of `comfy.ops`. Later releases lend the weights that they cast, and want them back."""
    ops, lock = types.ModuleType("comfy.ops"), threading.Lock()

    def cast(layer, x, offloadable=False):
        weight = functools.reduce(lambda w, change: change(w), layer.weight_function, layer.weight.to(x, copy=True))
        bias = None if layer.bias is None else layer.bias.to(x, copy=True)
        return (weight, bias, None) if offloadable else (weight, bias)

    def take_back(layer, weight, bias, stream):
        weight.fill_(torch.nan)

    def poll():
        with lock:
            pass

    ops.cast_bias_weight, ops.run_every_op = cast, poll
    if lending:
        ops.uncast_bias_weight = take_back

    def castable(base, compute):
        def casting(self, x):
            return compute(self, x, *cast(self, x))

        def forward(self, x):
            ops.run_every_op()
            return casting(self, x) if self.comfy_cast_weights or self.weight_function else base.forward(self, x)

        casting.__module__ = ops.__name__
        settings = {"comfy_cast_weights": False, "weight_function": (), "bias_function": ()}
        return type(base.__name__, (base,), {"forward": forward, "forward_comfy_cast_weights": casting, **settings})

    ops.Linear = castable(nn.Linear, lambda layer, *operands: F.linear(*operands))
    ops.LayerNorm = castable(nn.LayerNorm, lambda layer, x, *weights: F.layer_norm(x, (WIDTH,), *weights))
    ops.Conv2d = castable(nn.Conv2d, lambda layer, *operands: F.conv2d(*operands))
    return ops


class Block(nn.Module):
    def __init__(self, ops):
        super().__init__()
        self.norm, self.linear = ops.LayerNorm(WIDTH), ops.Linear(WIDTH, WIDTH)
        self.gate = nn.Parameter(torch.randn(WIDTH))

    def forward(self, x, transformer_options):
        if transformer_options.get("block") in transformer_options.get("patches_replace", ()):
            return x * 2
        h = x.float() if transformer_options.get("wide") else x
        return x + self.gate * self.linear(self.norm(h).to(x.dtype))


class Denoiser(nn.Module):
    def __init__(self, ops):
        super().__init__()
        self.blocks = nn.ModuleList(Block(ops) for _ in range(2))

    def forward(self, x, options):
        for place, block in zip(("input", "output"), self.blocks, strict=True):
            x = block(x, transformer_options=options | {"block": (place, 0)})
        return x


class Patcher:
    """Its clones share the model, and each has wrappers of its own."""

    def __init__(self, model):
        self.model, self.wrappers = model, []

    def clone(self):
        clone = copy.copy(self)
        clone.wrappers = list(self.wrappers)
        return clone

    def add_wrapper_with_key(self, kind, key, wrapper):
        self.wrappers.append((kind, key, wrapper))

    def remove_wrappers_with_key(self, kind, key):
        self.wrappers = [entry for entry in self.wrappers if entry[:2] != (kind, key)]

    def denoise(self, x, **options):
        call = functools.partial(self.model.diffusion_model)
        for kind, _, wrapper in self.wrappers:
            if kind == "apply_model":
                call.class_obj = self.model
                call = functools.partial(wrapper, call)
        with torch.inference_mode(not options.get("training")):
            return call(x, options)


def patcher(ops):
    return Patcher(nn.ModuleDict({"diffusion_model": Denoiser(ops)}).to(DEVICE))


class VAE:
    def __init__(self, ops):
        halves = {name: nn.Sequential(ops.Conv2d(2, 2, 1), nn.SiLU()) for name in ("encoder", "decoder")}
        self.first_stage_model = nn.ModuleDict(halves)
        self.patcher = Patcher(self.first_stage_model)

    @torch.inference_mode()
    def decode(self, latent):
        return self.first_stage_model.decoder(latent)

    @torch.inference_mode()
    def encode(self, pixels):
        return self.first_stage_model.encoder(pixels)
