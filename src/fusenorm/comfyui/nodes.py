"""The two nodes. The names of ComfyUI's patcher, its VAE and comfy-aimdo are used here alone."""

from __future__ import annotations

import copy
import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ..runtime.stack import in_one_chunk
from .status import Display

_KEY = "fusenorm"
_VAE_METHODS = ("decode", "decode_tiled", "encode", "encode_tiled")
_HIDDEN = {"unique_id": "UNIQUE_ID"}


class CompileModel:
    CATEGORY = "fusenorm"
    DESCRIPTION = "Makes the model faster, with the same result to the bit. It compiles in the background."
    FUNCTION = "compile"
    RETURN_TYPES = ("MODEL",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"model": ("MODEL",)}, "hidden": _HIDDEN}

    def compile(self, model: Any, unique_id: str | None = None) -> tuple[Any]:
        if not hasattr(model, "add_wrapper_with_key"):
            raise TypeError(f"fusenorm: model must be a ComfyUI ModelPatcher with wrappers, not {type(model).__name__}")
        if not isinstance(getattr(model.model, "diffusion_model", None), nn.Module):
            raise TypeError(f"fusenorm: this {type(model.model).__name__} has no diffusion_model to compile")
        clone = model.clone()
        wrappers = {"sampler_sample": _with_room, "apply_model": functools.partial(_denoise, Display(unique_id))}
        for around, wrapper in wrappers.items():
            clone.remove_wrappers_with_key(around, _KEY)
            clone.add_wrapper_with_key(around, _KEY, wrapper)
        return (clone,)


def _with_room(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """ComfyUI's frames nearly fill a chunk of Python's stack, and ours add to them. All steps share a new one."""
    return in_one_chunk(functools.partial(function, *args, **kwargs))


def _denoise(display: Display, executor: Any, /, *args: Any, **kwargs: Any) -> Any:
    call = functools.partial(executor, *args, **kwargs)
    return _run(call, executor.class_obj.diffusion_model, display, denoises=True)


def _run(call: functools.partial[Any], model: nn.Module, display: Display, denoises: bool) -> Any:
    from . import blocks  # it imports Dynamo

    return blocks.run(call, model, display, denoises, _resident_weights)


def _resident_weights() -> int:
    """Dynamic VRAM fills the GPU with them, and gives these bytes up on demand. Asked inside a layer, it warns."""
    if not getattr(sys.modules.get("comfy.memory_management"), "aimdo_enabled", False):
        return 0
    return int(sys.modules["comfy_aimdo.model_vbar"].vbars_analyze(torch.cuda.current_device()))


class CompileVAE:
    CATEGORY = "fusenorm"
    DESCRIPTION = "Makes the VAE faster, with the same result to the bit. It compiles in the background."
    FUNCTION = "compile"
    RETURN_TYPES = ("VAE",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"vae": ("VAE",)}, "hidden": _HIDDEN}

    def compile(self, vae: Any, unique_id: str | None = None) -> tuple[Any]:
        if not hasattr(vae, "first_stage_model"):
            raise TypeError(f"fusenorm: vae must be a ComfyUI VAE, not {type(vae).__name__}")
        if vae.first_stage_model is None:
            raise ValueError("fusenorm: this VAE is empty. Its checkpoint may have none: load one with Load VAE")
        clone = copy.copy(vae)
        clone.patcher, clone.fusenorm_display = vae.patcher.clone(), Display(unique_id)
        if not isinstance(vae, _CompiledVAE):
            clone.__class__ = _compiled_class(vae.__class__)
        return (clone,)


class _CompiledVAE:
    """ComfyUI has no wrappers for a VAE, so the clone is of a subclass."""


@functools.cache
def _compiled_class(stock: type) -> type:
    methods = {name: _wrapped(getattr(stock, name)) for name in _VAE_METHODS if hasattr(stock, name)}
    return type(stock.__name__, (stock, _CompiledVAE), methods)


def _wrapped(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def run(vae: Any, /, *args: Any, **kwargs: Any) -> Any:
        call = functools.partial(method, vae, *args, **kwargs)
        return _with_room(_run, call, vae.first_stage_model, vae.fusenorm_display, denoises=False)

    return run
