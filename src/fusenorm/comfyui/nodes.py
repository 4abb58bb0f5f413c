"""The two nodes. The names of ComfyUI's patcher and VAE are used here alone."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from typing import Any

from torch import nn

_KEY = "fusenorm"
_AROUND = "apply_model"  # the kind of wrapper that goes around each call of the denoiser
_VAE_METHODS = ("decode", "decode_tiled", "encode", "encode_tiled")


class CompileModel:
    CATEGORY = "fusenorm"
    DESCRIPTION = "Makes the model faster, with the same result to the bit. The first run waits for the compiler."
    FUNCTION = "compile"
    RETURN_TYPES = ("MODEL",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"model": ("MODEL",)}}

    def compile(self, model: Any) -> tuple[Any]:
        if not hasattr(model, "add_wrapper_with_key"):
            raise TypeError(f"fusenorm: model must be a ComfyUI ModelPatcher with wrappers, not {type(model).__name__}")
        if not isinstance(getattr(model.model, "diffusion_model", None), nn.Module):
            raise TypeError(f"fusenorm: this {type(model.model).__name__} has no diffusion_model to compile")
        clone = model.clone()
        clone.remove_wrappers_with_key(_AROUND, _KEY)
        clone.add_wrapper_with_key(_AROUND, _KEY, _denoise)
        return (clone,)


def _denoise(executor: Any, *args: Any, **kwargs: Any) -> Any:
    from . import blocks  # it imports Dynamo, which takes seconds

    with blocks.compiled(executor.class_obj.diffusion_model, blocks.of_denoiser):
        return executor(*args, **kwargs)


class CompileVAE:
    CATEGORY = "fusenorm"
    DESCRIPTION = "Makes the VAE faster, with the same result to the bit. The first run waits for the compiler."
    FUNCTION = "compile"
    RETURN_TYPES = ("VAE",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"vae": ("VAE",)}}

    def compile(self, vae: Any) -> tuple[Any]:
        if not hasattr(vae, "first_stage_model"):
            raise TypeError(f"fusenorm: vae must be a ComfyUI VAE, not {type(vae).__name__}")
        if vae.first_stage_model is None:
            raise ValueError("fusenorm: this VAE is empty. Its checkpoint may have none: load one with Load VAE")
        clone = copy.copy(vae)
        clone.patcher = vae.patcher.clone()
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
        from . import blocks

        with blocks.compiled(vae.first_stage_model, blocks.of_autoencoder):
            return method(vae, *args, **kwargs)

    return run
