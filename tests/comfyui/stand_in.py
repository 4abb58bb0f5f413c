"""The little of ComfyUI's behaviour that the nodes rely on, and two small models. It also serves as `comfy.ops`."""

import copy
import functools
import threading

import torch
import torch.nn.functional as F
from support import DEVICE
from torch import nn

WIDTH = 8
INPUT_ACT_EAGER = {"tanh": torch.tanh}
cancel = threading.Event()
loans = []  # the weights that are lent now


class Cancelled(BaseException):
    pass


def run_every_op():
    with threading.Lock():
        if cancel.is_set():
            cancel.clear()
            raise Cancelled


class Patch:
    """A LoRA under dynamic VRAM."""

    def __init__(self, layer):
        layer.weight_lowvram_function, self.kept = self, None

    def weight_of(self, layer):
        if hasattr(layer, "_prefetch"):
            return layer._prefetch["weight"].add_(0.01)
        if self.kept is None:
            self.kept = (patched := layer.weight + 0.01).bfloat16()
            return patched
        return self.kept


def cast_bias_weight(s, input=None, dtype=None, device=None, bias_dtype=None, offloadable=False):
    """A layer that has `_v` only lends its weights."""
    how = {"dtype": dtype or input.dtype, "device": device or input.device, "copy": True}
    patch = getattr(s, "weight_lowvram_function", None)
    weight = (patch.weight_of(s) if patch else s.weight).to(**how)
    for change in s.weight_function:
        weight = change(weight)
    bias = None if s.bias is None else s.bias.to(**how)
    if hasattr(s, "_v"):
        loans.append([weight, bias])
    return (weight, bias, "loan" if hasattr(s, "_v") else None) if offloadable else (weight, bias)


def uncast_bias_weight(s, weight, bias, offload_stream):
    if offload_stream is not None:
        for lent in loans.pop():
            lent.fill_(torch.nan)


def linear_input_act(linear, x, input_act):
    if getattr(linear, "layout_type", None) == "TensorWiseINT8Layout":  # its kernel has a tanh of its own
        return linear(x.clamp(-1, 1))
    return linear(INPUT_ACT_EAGER[input_act](x))


class Casting:
    comfy_cast_weights, weight_function, bias_function = False, (), ()

    def forward(self, x):
        run_every_op()
        if not (self.comfy_cast_weights or self.weight_function):
            return self.compute(x, self.weight, self.bias)
        weight, bias, loan = cast_bias_weight(self, x, offloadable=True)
        y = self.compute(x, weight, bias)
        uncast_bias_weight(self, weight, bias, loan)
        return y


class Linear(Casting, nn.Linear):
    def compute(self, *operands):
        return F.linear(*operands)


class LayerNorm(Casting, nn.LayerNorm):
    def compute(self, x, *weights):
        return F.layer_norm(x, (WIDTH,), *weights)


class Conv2d(Casting, nn.Conv2d):
    def compute(self, *operands):
        return F.conv2d(*operands)


class GroupNorm(Casting, nn.GroupNorm):
    def compute(self, x, *weights):
        return F.group_norm(x, self.num_groups, *weights)


class fp8_ops:
    class Linear(Linear):
        def compute(self, x, *weights):
            return F.linear(x.clamp_(-0.5, 0.5), *weights)


class Quantised(nn.Parameter):
    pass


def dynamic_vram(model):
    for layer in model.modules():
        if isinstance(layer, Casting):
            layer.comfy_cast_weights, layer._v = True, None


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.linear = LayerNorm(WIDTH), Linear(WIDTH, WIDTH)
        self.gate = nn.Parameter(torch.randn(WIDTH))

    def forward(self, x, transformer_options):
        transformer_options["activations_shape"] = x.ndim
        for patch in transformer_options.get("patches", {}).get("attn1_patch", ()):
            x = patch(x, transformer_options)
        h = self.norm(x.float() if transformer_options.get("wide") else x).to(x.dtype)
        if transformer_options.get("reads_a_weight"):
            h = h * self.norm.weight.to(x)
        if transformer_options.get("activates"):
            return x + linear_input_act(self.linear, h, "tanh")
        before = h + h
        return x + self.gate * self.linear(h) + h + before


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Block() for _ in range(2))

    def forward(self, x, options):
        for place, block in zip(("input", "output"), self.blocks, strict=True):
            x = block(x, transformer_options=(own := options | {"block": (place, 0)}))
            for patch in options.get("patches", {}).get("output_block_patch", ()):
                x = patch(x, own)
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


@torch.inference_mode()
def patcher():
    model = nn.ModuleDict({"diffusion_model": Denoiser()}).to(DEVICE).requires_grad_(False)
    for block in model.diffusion_model.blocks:
        block.norm.weight.uniform_(0.5, 1.5)
    return Patcher(model)


class Half(nn.Sequential):
    def __init__(self):
        super().__init__(Conv2d(WIDTH, WIDTH, 1), GroupNorm(2, WIDTH), nn.SiLU(), Conv2d(WIDTH, WIDTH, 1))


class VAE:
    def __init__(self):
        halves = {"encoder": Half(), "decoder": Half()}
        self.first_stage_model = nn.ModuleDict(halves).to(DEVICE)
        self.patcher = Patcher(self.first_stage_model)

    @torch.inference_mode()
    def decode(self, latent):
        return self.first_stage_model.decoder(latent)

    @torch.inference_mode()
    def encode(self, pixels):
        return self.first_stage_model.encoder(pixels)
