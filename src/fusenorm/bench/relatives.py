"""Example inputs for the models that `patch` knows and the benchmark does not run. Most extend those of a family."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import torch

from .autoencoders import Geometry
from .example import Example
from .inputs import INPUTS, Inputs, Sizes, Source


class Relative(Example):
    """An `Example` of any class in docs/models.md. Its configuration must be complete, as a loaded model's is."""

    def inputs(self, dtype: torch.dtype, device: str) -> Inputs:
        if self.name not in _MORE_INPUTS:
            return super().inputs(dtype, device)
        return _MORE_INPUTS[self.name](Source(dtype, device), self._whole_config(), self.sizes)

    @property
    def geometry(self) -> Geometry:
        return MORE_GEOMETRIES[self.name](self._whole_config()) if self.name in MORE_GEOMETRIES else super().geometry


def _like(family: str, new: Source, c: Any, s: Sizes, **settings: Any) -> Inputs:
    return INPUTS[family](new, SimpleNamespace(**vars(c) | settings), s)


def _wan_animate(new: Source, c: Any, s: Sizes) -> Inputs:
    """The first frame is the reference. Each later one has a pose, and four pictures of the face."""
    inputs = _like("WanTransformer3DModel", new, c, s)
    frames, *area = inputs["hidden_states"].shape[2:]
    return inputs | {
        "pose_hidden_states": new(s.batch, c.latent_channels or c.out_channels, frames - 1, *area),
        "face_pixel_values": new(s.batch, 3, 4 * frames - 7, c.motion_encoder_size, c.motion_encoder_size).tanh(),
    }


def _flux_unpooled(new: Source, c: Any, s: Sizes) -> Inputs:
    guided = getattr(c, "guidance_embeds", False)
    inputs = _like("FluxTransformer2DModel", new, c, s, guidance_embeds=guided, pooled_projection_dim=1)
    return {name: value for name, value in inputs.items() if name != "pooled_projections" and value is not None}


def _flux_controlnet(new: Source, c: Any, s: Sizes) -> Inputs:
    """Its condition is a latent, or a picture if it has an encoder of its own."""
    picture = s.batch, 3, *(8 * c.patch_size * n for n in s.grid[1:])
    inputs = _like("FluxTransformer2DModel", new, c, s)
    return inputs | {
        "controlnet_cond": new(*(picture if c.conditioning_embedding_channels else inputs["hidden_states"].shape)),
        "controlnet_mode": torch.zeros(s.batch, 1).long().to(new.device) if c.num_mode else None,
    }


def _bria_fibo(new: Source, c: Any, s: Sizes) -> Inputs:
    layers = [new(s.batch, s.text, c.text_encoder_dim) for _ in range(c.num_layers + c.num_single_layers)]
    return _flux_unpooled(new, c, s) | {"text_encoder_layers": layers}


def _flux3(new: Source, c: Any, s: Sizes) -> Inputs:
    inputs = _like("Flux2Transformer2DModel", new, c, s, guidance_embeds=False)
    del inputs["guidance"]
    return inputs | {"target_timestep": new.steps(s.batch, 0.5) if c.flow_map else None}


def _qwen_image_controlnet(new: Source, c: Any, s: Sizes) -> Inputs:
    condition = new(s.batch, s.tokens, c.in_channels + c.extra_condition_channels)
    return _like("QwenImageTransformer2DModel", new, c, s) | {"controlnet_cond": condition}


def _framepack(new: Source, c: Any, s: Sizes) -> Inputs:
    """Earlier frames come at three resolutions, each with its places in the video."""
    inputs = _like("HunyuanVideoTransformer3DModel", new, c, s)
    frames, *area = inputs["hidden_states"].shape[2:]
    counts = {"latents_history_4x": 16, "latents_history_2x": 2, "latents_clean": 2, "latents": frames}
    places = torch.arange(sum(counts.values())).split(list(counts.values()))
    inputs |= {f"indices_{name}": own for name, own in zip(counts, places, strict=True)}
    inputs |= {name: new(s.batch, c.in_channels, n, *area) for name, n in counts.items() if name != "latents"}
    return inputs | {"image_embeds": new(s.batch, s.text, c.image_proj_dim)}


def _hunyuan_image(new: Source, c: Any, s: Sizes) -> Inputs:
    extent = [n * patch for n, patch in zip(s.grid[-len(c.patch_size) :], c.patch_size, strict=True)]
    inputs = {
        "hidden_states": new(s.batch, c.in_channels, *extent),
        "encoder_hidden_states": new(s.batch, s.text, c.text_embed_dim),
        "encoder_attention_mask": new.mask(s),
        "timestep": new.steps(s.batch).to(new.dtype),
        "timestep_r": new.steps(s.batch, 500).to(new.dtype) if c.use_meanflow else None,
        "guidance": new.steps(s.batch).to(new.dtype) if c.guidance_embeds else None,
    }
    if c.text_embed_2_dim:
        glyphs = replace(s, text=max(s.text // 4, 1))
        inputs["encoder_hidden_states_2"] = new(s.batch, glyphs.text, c.text_embed_2_dim)
        inputs["encoder_attention_mask_2"] = new.mask(glyphs)
    return inputs


def _minimax_h3_image(new: Source, c: Any, s: Sizes) -> Inputs:
    """One sequence holds the text and the image."""
    places = torch.arange(s.text + s.tokens, device=new.device)
    return {
        "hidden_states": new(s.batch, s.tokens, c.in_channels * math.prod(c.patch_size)),
        "encoder_hidden_states": new(s.batch, s.text, c.text_dim),
        "timestep": new.steps(1, 1),
        "timestep_indices": torch.zeros_like(places),
        "token_tags": (places < s.text).long(),
        "position_ids": torch.cat([new.positions(s.text, 1, 1), new.positions(*s.grid)]),
        "image_indices": places[s.text :],
        "text_indices": places[: s.text],
        "pdd_step_index": 0,
    }


def _controlnet(new: Source, c: Any, s: Sizes) -> Inputs:
    scale = 2 ** (len(c.conditioning_embedding_out_channels) - 1)
    picture = new(s.batch, c.conditioning_channels, *(n * scale for n in s.grid[1:]))
    return _like("UNet2DConditionModel", new, c, s) | {"controlnet_cond": picture}


_MORE_INPUTS: dict[str, Callable[[Source, Any, Sizes], Inputs]] = {
    "WanAnimateTransformer3DModel": _wan_animate,
    "ChronoEditTransformer3DModel": INPUTS["WanTransformer3DModel"],
    "FluxControlNetModel": _flux_controlnet,
    "ChromaTransformer2DModel": _flux_unpooled,
    "LongCatImageTransformer2DModel": _flux_unpooled,
    "OvisImageTransformer2DModel": _flux_unpooled,
    "BriaFiboTransformer2DModel": _bria_fibo,
    "Flux3Transformer2DModel": _flux3,
    "QwenImageControlNetModel": _qwen_image_controlnet,
    "HunyuanVideoFramepackTransformer3DModel": _framepack,
    "HunyuanImageTransformer2DModel": _hunyuan_image,
    "MiniMaxH3ImageTransformer2DModel": _minimax_h3_image,
    "ControlNetModel": _controlnet,
}
MORE_GEOMETRIES: dict[str, Callable[[Any], Geometry]] = {
    "AutoencoderKLMiniMaxH3Image": lambda c: Geometry(
        c.latent_channels, c.in_channels, math.prod(c.spatial_downsample_factors)
    ),
}
