"""Example inputs for diffusion transformers that make video."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .source import Inputs, Sizes, Source


def wan(new: Source, c: Any, s: Sizes) -> Inputs:
    latent = new(s.batch, c.in_channels, *(n * patch for n, patch in zip(s.grid, c.patch_size, strict=True)))
    text = new(s.batch, s.text, c.text_dim)
    image = {"encoder_hidden_states_image": new(s.batch, 5, c.image_dim)} if c.image_dim else {}
    return {"hidden_states": latent, "timestep": new.timesteps(s), "encoder_hidden_states": text} | image


def wan_vace(new: Source, c: Any, s: Sizes) -> Inputs:
    inputs = wan(new, c, s)
    return inputs | {"control_hidden_states": new(s.batch, c.vace_in_channels, *inputs["hidden_states"].shape[2:])}


def wan_animate(new: Source, c: Any, s: Sizes) -> Inputs:
    """The first frame is the reference. Each later one has a pose, and four pictures of the face."""
    inputs = wan(new, c, s)
    frames, *area = inputs["hidden_states"].shape[2:]
    return inputs | {
        "pose_hidden_states": new(s.batch, c.latent_channels or c.out_channels, frames - 1, *area),
        "face_pixel_values": new(s.batch, 3, 4 * frames - 7, c.motion_encoder_size, c.motion_encoder_size).tanh(),
    }


def _hunyuan_latent(new: Source, c: Any, s: Sizes) -> Tensor:
    frames, rows, columns = s.grid
    return new(s.batch, c.in_channels, frames * c.patch_size_t, rows * c.patch_size, columns * c.patch_size)


def hunyuan_video_15(new: Source, c: Any, s: Sizes) -> Inputs:
    """Beside the prompt, it takes the text to be drawn, and the 27 x 27 tokens of a picture."""
    glyphs = replace(s, text=max(s.text // 4, 1), padded=False)
    return {
        "hidden_states": _hunyuan_latent(new, c, s),
        "encoder_hidden_states": new(s.batch, s.text, c.text_embed_dim),
        "encoder_attention_mask": new.mask(s),
        "encoder_hidden_states_2": new(s.batch, glyphs.text, c.text_embed_2_dim),
        "encoder_attention_mask_2": new.mask(glyphs),
        "image_embeds": new(s.batch, min(729, s.tokens // s.grid[0]), c.image_embed_dim),
        "timestep": new.steps(s.batch).to(new.dtype),
    }


def hunyuan_video(new: Source, c: Any, s: Sizes) -> Inputs:
    return {
        "hidden_states": _hunyuan_latent(new, c, s),
        "encoder_hidden_states": new(s.batch, s.text, c.text_embed_dim),
        "encoder_attention_mask": new.mask(s),
        "pooled_projections": new(s.batch, c.pooled_projection_dim),
        "timestep": new.steps(s.batch),
        "guidance": new.steps(s.batch).to(new.dtype),
    }


def framepack(new: Source, c: Any, s: Sizes) -> Inputs:
    """Earlier frames come at three resolutions, each with its places in the video."""
    inputs = hunyuan_video(new, c, s)
    frames, *area = inputs["hidden_states"].shape[2:]
    counts = {"latents_history_4x": 16, "latents_history_2x": 2, "latents_clean": 2, "latents": frames}
    places = torch.arange(sum(counts.values())).split(list(counts.values()))
    inputs |= {f"indices_{name}": own for name, own in zip(counts, places, strict=True)}
    inputs |= {name: new(s.batch, c.in_channels, n, *area) for name, n in counts.items() if name != "latents"}
    return inputs | {"image_embeds": new(s.batch, s.text, c.image_proj_dim)}


def ltx(new: Source, c: Any, s: Sizes, text_width: int | None = None) -> Inputs:
    return dict(zip(("num_frames", "height", "width"), s.grid, strict=True)) | {
        "hidden_states": new(s.batch, s.tokens, c.in_channels),
        "encoder_hidden_states": new(s.batch, s.text, text_width or c.caption_channels),
        "encoder_attention_mask": new.mask(s),
        "timestep": new.timesteps(s),
    }


def ltx2(new: Source, c: Any, s: Sizes) -> Inputs:
    video, audio = (
        (c.caption_channels,) * 2 if c.use_prompt_embeddings else (c.cross_attention_dim, c.audio_cross_attention_dim)
    )
    return ltx(new, c, s, video) | {
        "audio_hidden_states": new(s.batch, 8 * s.grid[0], c.audio_in_channels),
        "audio_encoder_hidden_states": new(s.batch, s.text, audio),
        "audio_encoder_attention_mask": new.mask(s),
        "audio_num_frames": 8 * s.grid[0],
        "audio_timestep": new.steps(s.batch),
        "sigma": new.steps(s.batch),
        "return_dict": False,  # accelerate's hooks cannot rebuild this model's output class
    }


def minimax_h3(new: Source, c: Any, s: Sizes) -> Inputs:
    """One sequence holds the text, the audio and the video. The video's first frame has a timestep of its own."""
    counts = (s.text, 4 * s.grid[0], s.tokens)
    places = torch.arange(sum(counts), device=new.device)
    text, audio, video = places.split(counts)
    return {
        "hidden_states": new(s.batch, s.tokens, c.in_channels * math.prod(c.patch_size)),
        "audio_hidden_states": new(s.batch, counts[1], c.audio_in_channels),
        "encoder_hidden_states": new(s.batch, s.text, c.text_dim),
        "timestep": new.steps(2, 1),
        "timestep_indices": (places >= sum(counts[:2]) + s.tokens // s.grid[0]).long(),
        "token_tags": torch.tensor([1, 2, 0]).repeat_interleave(torch.tensor(counts)).to(new.device),
        "position_ids": torch.cat([new.positions(sum(counts[:2]), 1, 1), new.positions(*s.grid)]),
        "video_indices": video,
        "audio_indices": audio,
        "text_indices": text,
    }


def cogvideox(new: Source, c: Any, s: Sizes) -> Inputs:
    angles = new(s.tokens, c.attention_head_dim // 2).float().repeat_interleave(2, 1)
    return {
        "hidden_states": new(s.batch, s.grid[0], c.in_channels, *(n * c.patch_size for n in s.grid[1:])),
        "encoder_hidden_states": new(s.batch, s.text, c.text_embed_dim),
        "timestep": new.steps(s.batch),
        "image_rotary_emb": (angles.cos(), angles.sin()),
    }
