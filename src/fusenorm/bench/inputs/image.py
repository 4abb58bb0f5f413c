"""Example inputs for diffusion transformers that make images."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F

from .source import Inputs, Sizes, Source


def _packed(new: Source, c: Any, s: Sizes) -> Inputs:
    """What Flux and all its relatives take. A token's position has four axes."""
    return {
        "hidden_states": new(s.batch, s.tokens, c.in_channels),
        "encoder_hidden_states": new(s.batch, s.text, c.joint_attention_dim),
        "timestep": new.steps(s.batch, 1),
        "img_ids": new.positions(*s.grid, 1),
        "txt_ids": new.positions(1, 1, 1, s.text),
    }


def flux2(new: Source, c: Any, s: Sizes) -> Inputs:
    return _packed(new, c, s) | {"guidance": new.steps(s.batch, 4) if c.guidance_embeds else None}


def flux3(new: Source, c: Any, s: Sizes) -> Inputs:
    return _packed(new, c, s) | {"target_timestep": new.steps(s.batch, 0.5) if c.flow_map else None}


def flux_unpooled(new: Source, c: Any, s: Sizes) -> Inputs:
    """Positions have three axes. Some of these models have no setting for guidance, and take none."""
    inputs = flux2(new, c, s) if getattr(c, "guidance_embeds", False) else _packed(new, c, s)
    return inputs | {name: inputs[name][:, :3].contiguous() for name in ("img_ids", "txt_ids")}


def flux(new: Source, c: Any, s: Sizes) -> Inputs:
    inputs = flux2(new, c, s) | {"pooled_projections": new(s.batch, c.pooled_projection_dim)}
    return inputs | {name: inputs[name][:, :3] for name in ("img_ids", "txt_ids")}


def flux_controlnet(new: Source, c: Any, s: Sizes) -> Inputs:
    """Its condition is a latent, or a picture if it has an encoder of its own."""
    picture = s.batch, 3, *(8 * c.patch_size * n for n in s.grid[1:])
    inputs = flux(new, c, s)
    return inputs | {
        "controlnet_cond": new(*(picture if c.conditioning_embedding_channels else inputs["hidden_states"].shape)),
        "controlnet_mode": torch.zeros(s.batch, 1).long().to(new.device) if c.num_mode else None,
    }


def bria_fibo(new: Source, c: Any, s: Sizes) -> Inputs:
    layers = [new(s.batch, s.text, c.text_encoder_dim) for _ in range(c.num_layers + c.num_single_layers)]
    return flux_unpooled(new, c, s) | {"text_encoder_layers": layers}


def qwen_image(new: Source, c: Any, s: Sizes) -> Inputs:
    """Each frame is an image. Those after the first are the edit model's references."""
    return {
        "hidden_states": new(s.batch, s.tokens, c.in_channels),
        "encoder_hidden_states": new(s.batch, s.text, c.joint_attention_dim),
        "encoder_hidden_states_mask": new.mask(s) if s.padded else None,
        "timestep": new.steps(s.batch, 1),
        "img_shapes": [[(1, *s.grid[1:])] * s.grid[0]] * s.batch,
    }


def qwen_image_controlnet(new: Source, c: Any, s: Sizes) -> Inputs:
    condition = new(s.batch, s.tokens, c.in_channels + c.extra_condition_channels)
    return qwen_image(new, c, s) | {"controlnet_cond": condition}


def qwen_image_21(new: Source, c: Any, s: Sizes) -> Inputs:
    """Each frame is an image, and the last is the one to make. In the prompt, a slot stands for four of its tokens."""
    slots = s.tokens // 4
    length = s.text + slots - slots // s.grid[0]
    return {
        "hidden_states": new(s.batch, s.tokens, c.in_channels),
        "encoder_hidden_states": new(s.batch, length, c.context_in_dim),
        "encoder_hidden_states_mask": F.pad(new.mask(s), (0, length - s.text), value=True) if s.padded else None,
        "timestep": new.steps(s.batch, 1),
        "img_shapes": [[(1, *s.grid[1:])] * s.grid[0]] * s.batch,
        "img_mask": (torch.arange(s.text + slots, device=new.device) >= s.text).expand(s.batch, -1),
    }


def z_image(new: Source, c: Any, s: Sizes) -> Inputs:
    """It takes lists, and pads each item itself."""
    patch = (c.all_f_patch_size[0], c.all_patch_size[0], c.all_patch_size[0])
    latent = new(s.batch, c.in_channels, *(n * size for n, size in zip(s.grid, patch, strict=True)))
    texts = [text[keep] for text, keep in zip(new(s.batch, s.text, c.cap_feat_dim), new.mask(s), strict=True)]
    return {"x": list(latent), "t": new.steps(s.batch, 1), "cap_feats": texts}


def krea2(new: Source, c: Any, s: Sizes) -> Inputs:
    return {
        "hidden_states": new(s.batch, s.tokens, c.in_channels),
        "encoder_hidden_states": new(s.batch, s.text, c.num_text_layers, c.text_hidden_dim),
        "encoder_attention_mask": new.mask(s) if s.padded else None,
        "timestep": new.steps(s.batch, 1),
        "position_ids": torch.cat([0 * new.positions(s.text, 1, 1), new.positions(*s.grid)]),
    }


def hunyuan_image(new: Source, c: Any, s: Sizes) -> Inputs:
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


def minimax_h3_image(new: Source, c: Any, s: Sizes) -> Inputs:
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


def sd3(new: Source, c: Any, s: Sizes) -> Inputs:
    return {
        "hidden_states": new(s.batch, c.in_channels, *(n * c.patch_size for n in s.grid[1:])),
        "encoder_hidden_states": new(s.batch, s.text, c.joint_attention_dim),
        "pooled_projections": new(s.batch, c.pooled_projection_dim),
        "timestep": new.steps(s.batch),
    }


def plain(new: Source, c: Any, s: Sizes) -> Inputs:
    return {
        "tokens": new(s.batch, s.tokens, c.channels),
        "condition": new(s.batch, c.channels),
        "angles": new(s.tokens, c.head_size // 2),
    }
