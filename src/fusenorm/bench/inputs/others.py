"""Example inputs for UNets, and for the models of transformers."""

from __future__ import annotations

from typing import Any

import torch

from .source import Inputs, Sizes, Source


def unet(new: Source, c: Any, s: Sizes) -> Inputs:
    labels = {"class_labels": torch.zeros(s.batch).long().to(new.device)} if c.num_class_embeds else {}
    return {"sample": new(s.batch, c.in_channels, *s.grid[1:]), "timestep": new.steps(s.batch)} | labels


def conditioned_unet(new: Source, c: Any, s: Sizes) -> Inputs:
    text = new(s.batch, s.text, c.encoder_hid_dim or c.cross_attention_dim)
    inputs = unet(new, c, s) | {"encoder_hidden_states": text}
    if c.addition_embed_type == "text_time":  # SDXL also takes the pooled text, and the image's size and crop
        sizes = torch.tensor([[1024, 1024, 0, 0, 1024, 1024]] * s.batch).to(new.device, new.dtype)
        pooled = new(s.batch, c.projection_class_embeddings_input_dim - sizes.shape[1] * c.addition_time_embed_dim)
        inputs["added_cond_kwargs"] = {"text_embeds": pooled, "time_ids": sizes}
    return inputs


def controlnet(new: Source, c: Any, s: Sizes) -> Inputs:
    scale = 2 ** (len(c.conditioning_embedding_out_channels) - 1)
    picture = new(s.batch, c.conditioning_channels, *(n * scale for n in s.grid[1:]))
    return conditioned_unet(new, c, s) | {"controlnet_cond": picture}


def tokens(new: Source, c: Any, s: Sizes) -> Inputs:
    ids = torch.randint(3, c.get_text_config().vocab_size, (s.batch, s.text), generator=new.generator)
    return {"input_ids": ids.to(new.device), "attention_mask": torch.ones_like(ids, device=new.device)}


def pixels(new: Source, c: Any, s: Sizes) -> Inputs:
    size = getattr(c, "image_size", 224)
    return {
        "pixel_values": new(s.batch, getattr(c, "num_channels", 3), *((size, size) if isinstance(size, int) else size))
    }
