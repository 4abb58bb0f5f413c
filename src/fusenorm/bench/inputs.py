"""Example inputs for each kind of model, from its configuration."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

Inputs = dict[str, Any]


@dataclass(frozen=True)
class Sizes:
    batch: int = 1
    grid: tuple[int, int, int] = (1, 32, 32)  # frames, rows and columns: of tokens, or of latents in a VAE or UNet
    text: int = 512  # tokens
    per_token: bool = False  # the first frame is a clean image, with a timestep of its own
    padded: bool = False  # the last item's text ends in padding

    @property
    def tokens(self) -> int:
        return math.prod(self.grid)


class Source:
    """Seeded tensors, made on the CPU so that they do not depend on the device."""

    def __init__(self, dtype: torch.dtype, device: str) -> None:
        self.dtype, self.device, self.generator = dtype, device, torch.Generator().manual_seed(0)

    def __call__(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator).to(self.device, self.dtype)

    def steps(self, count: int, top: float = 1000.0) -> Tensor:
        return torch.linspace(0.9 * top, 0.4 * top, count, device=self.device)

    def timesteps(self, s: Sizes) -> Tensor:
        if not s.per_token:
            return self.steps(s.batch)
        return self.steps(s.batch)[:, None] * (torch.arange(s.tokens, device=self.device) >= s.tokens // s.grid[0])

    def mask(self, s: Sizes) -> Tensor:
        keep = torch.ones(s.batch, s.text, dtype=torch.bool, device=self.device)
        keep[-1, s.text - 2 * s.padded :] = False
        return keep

    def positions(self, *sizes: int) -> Tensor:
        return torch.cartesian_prod(*map(torch.arange, sizes)).to(self.device, torch.float32)


def _wan(new: Source, c: Any, s: Sizes) -> Inputs:
    latent = new(s.batch, c.in_channels, *(n * patch for n, patch in zip(s.grid, c.patch_size, strict=True)))
    text = new(s.batch, s.text, c.text_dim)
    image = {"encoder_hidden_states_image": new(s.batch, 5, c.image_dim)} if c.image_dim else {}
    return {"hidden_states": latent, "timestep": new.timesteps(s), "encoder_hidden_states": text} | image


def _wan_vace(new: Source, c: Any, s: Sizes) -> Inputs:
    inputs = _wan(new, c, s)
    return inputs | {"control_hidden_states": new(s.batch, c.vace_in_channels, *inputs["hidden_states"].shape[2:])}


def _flux2(new: Source, c: Any, s: Sizes) -> Inputs:
    return {
        "hidden_states": new(s.batch, s.tokens, c.in_channels),
        "encoder_hidden_states": new(s.batch, s.text, c.joint_attention_dim),
        "timestep": new.steps(s.batch, 1),
        "guidance": new.steps(s.batch, 4) if c.guidance_embeds else None,
        "img_ids": new.positions(*s.grid, 1),
        "txt_ids": new.positions(1, 1, 1, s.text),
    }


def _flux(new: Source, c: Any, s: Sizes) -> Inputs:
    inputs = _flux2(new, c, s) | {"pooled_projections": new(s.batch, c.pooled_projection_dim)}
    return inputs | {name: inputs[name][:, :3] for name in ("img_ids", "txt_ids")}


def _qwen_image(new: Source, c: Any, s: Sizes) -> Inputs:
    """Each frame is an image. Those after the first are the edit model's references."""
    return {
        "hidden_states": new(s.batch, s.tokens, c.in_channels),
        "encoder_hidden_states": new(s.batch, s.text, c.joint_attention_dim),
        "encoder_hidden_states_mask": new.mask(s) if s.padded else None,
        "timestep": new.steps(s.batch, 1),
        "img_shapes": [[(1, *s.grid[1:])] * s.grid[0]] * s.batch,
    }


def _qwen_image_21(new: Source, c: Any, s: Sizes) -> Inputs:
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


def _z_image(new: Source, c: Any, s: Sizes) -> Inputs:
    """It takes lists, and pads each item itself."""
    patch = (c.all_f_patch_size[0], c.all_patch_size[0], c.all_patch_size[0])
    latent = new(s.batch, c.in_channels, *(n * size for n, size in zip(s.grid, patch, strict=True)))
    texts = [text[keep] for text, keep in zip(new(s.batch, s.text, c.cap_feat_dim), new.mask(s), strict=True)]
    return {"x": list(latent), "t": new.steps(s.batch, 1), "cap_feats": texts}


def _krea2(new: Source, c: Any, s: Sizes) -> Inputs:
    return {
        "hidden_states": new(s.batch, s.tokens, c.in_channels),
        "encoder_hidden_states": new(s.batch, s.text, c.num_text_layers, c.text_hidden_dim),
        "encoder_attention_mask": new.mask(s) if s.padded else None,
        "timestep": new.steps(s.batch, 1),
        "position_ids": torch.cat([0 * new.positions(s.text, 1, 1), new.positions(*s.grid)]),
    }


def _hunyuan_latent(new: Source, c: Any, s: Sizes) -> Tensor:
    frames, rows, columns = s.grid
    return new(s.batch, c.in_channels, frames * c.patch_size_t, rows * c.patch_size, columns * c.patch_size)


def _hunyuan_video_15(new: Source, c: Any, s: Sizes) -> Inputs:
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


def _hunyuan_video(new: Source, c: Any, s: Sizes) -> Inputs:
    return {
        "hidden_states": _hunyuan_latent(new, c, s),
        "encoder_hidden_states": new(s.batch, s.text, c.text_embed_dim),
        "encoder_attention_mask": new.mask(s),
        "pooled_projections": new(s.batch, c.pooled_projection_dim),
        "timestep": new.steps(s.batch),
        "guidance": new.steps(s.batch).to(new.dtype),
    }


def _ltx(new: Source, c: Any, s: Sizes, text_width: int | None = None) -> Inputs:
    return dict(zip(("num_frames", "height", "width"), s.grid, strict=True)) | {
        "hidden_states": new(s.batch, s.tokens, c.in_channels),
        "encoder_hidden_states": new(s.batch, s.text, text_width or c.caption_channels),
        "encoder_attention_mask": new.mask(s),
        "timestep": new.timesteps(s),
    }


def _ltx2(new: Source, c: Any, s: Sizes) -> Inputs:
    video, audio = (
        (c.caption_channels,) * 2 if c.use_prompt_embeddings else (c.cross_attention_dim, c.audio_cross_attention_dim)
    )
    return _ltx(new, c, s, video) | {
        "audio_hidden_states": new(s.batch, 8 * s.grid[0], c.audio_in_channels),
        "audio_encoder_hidden_states": new(s.batch, s.text, audio),
        "audio_encoder_attention_mask": new.mask(s),
        "audio_num_frames": 8 * s.grid[0],
        "audio_timestep": new.steps(s.batch),
        "sigma": new.steps(s.batch),
        "return_dict": False,  # accelerate's hooks cannot rebuild this model's output class
    }


def _minimax_h3(new: Source, c: Any, s: Sizes) -> Inputs:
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


def _unet(new: Source, c: Any, s: Sizes) -> Inputs:
    labels = {"class_labels": torch.zeros(s.batch).long().to(new.device)} if c.num_class_embeds else {}
    return {"sample": new(s.batch, c.in_channels, *s.grid[1:]), "timestep": new.steps(s.batch)} | labels


def _conditioned_unet(new: Source, c: Any, s: Sizes) -> Inputs:
    text = new(s.batch, s.text, c.encoder_hid_dim or c.cross_attention_dim)
    inputs = _unet(new, c, s) | {"encoder_hidden_states": text}
    if c.addition_embed_type == "text_time":  # SDXL also takes the pooled text, and the image's size and crop
        sizes = torch.tensor([[1024, 1024, 0, 0, 1024, 1024]] * s.batch).to(new.device, new.dtype)
        pooled = new(s.batch, c.projection_class_embeddings_input_dim - sizes.shape[1] * c.addition_time_embed_dim)
        inputs["added_cond_kwargs"] = {"text_embeds": pooled, "time_ids": sizes}
    return inputs


def _sd3(new: Source, c: Any, s: Sizes) -> Inputs:
    return {
        "hidden_states": new(s.batch, c.in_channels, *(n * c.patch_size for n in s.grid[1:])),
        "encoder_hidden_states": new(s.batch, s.text, c.joint_attention_dim),
        "pooled_projections": new(s.batch, c.pooled_projection_dim),
        "timestep": new.steps(s.batch),
    }


def _chroma(new: Source, c: Any, s: Sizes) -> Inputs:
    return {
        "hidden_states": new(s.batch, s.tokens, c.in_channels),
        "encoder_hidden_states": new(s.batch, s.text, c.joint_attention_dim),
        "timestep": new.steps(s.batch, 1),
        "img_ids": new.positions(*s.grid),
        "txt_ids": 0 * new.positions(s.text, 1, 1),
    }


def _cogvideox(new: Source, c: Any, s: Sizes) -> Inputs:
    angles = new(s.tokens, c.attention_head_dim // 2).float().repeat_interleave(2, 1)
    return {
        "hidden_states": new(s.batch, s.grid[0], c.in_channels, *(n * c.patch_size for n in s.grid[1:])),
        "encoder_hidden_states": new(s.batch, s.text, c.text_embed_dim),
        "timestep": new.steps(s.batch),
        "image_rotary_emb": (angles.cos(), angles.sin()),
    }


def _plain(new: Source, c: Any, s: Sizes) -> Inputs:
    return {
        "tokens": new(s.batch, s.tokens, c.channels),
        "condition": new(s.batch, c.channels),
        "angles": new(s.tokens, c.head_size // 2),
    }


def _tokens(new: Source, c: Any, s: Sizes) -> Inputs:
    ids = torch.randint(3, c.get_text_config().vocab_size, (s.batch, s.text), generator=new.generator)
    return {"input_ids": ids.to(new.device), "attention_mask": torch.ones_like(ids, device=new.device)}


def _pixels(new: Source, c: Any, s: Sizes) -> Inputs:
    size = getattr(c, "image_size", 224)
    return {
        "pixel_values": new(s.batch, getattr(c, "num_channels", 3), *((size, size) if isinstance(size, int) else size))
    }


# diffusers' models by class, and transformers' by the name of their main input.
INPUTS: dict[str, Callable[[Source, Any, Sizes], Inputs]] = {
    "WanTransformer3DModel": _wan,
    "WanVACETransformer3DModel": _wan_vace,
    "FluxTransformer2DModel": _flux,
    "Flux2Transformer2DModel": _flux2,
    "QwenImageTransformer2DModel": _qwen_image,
    "QwenImage21Transformer2DModel": _qwen_image_21,
    "ZImageTransformer2DModel": _z_image,
    "Krea2Transformer2DModel": _krea2,
    "HunyuanVideoTransformer3DModel": _hunyuan_video,
    "HunyuanVideo15Transformer3DModel": _hunyuan_video_15,
    "LTXVideoTransformer3DModel": _ltx,
    "LTX2VideoTransformer3DModel": _ltx2,
    "MiniMaxH3Transformer3DModel": _minimax_h3,
    "SD3Transformer2DModel": _sd3,
    "ChromaTransformer2DModel": _chroma,
    "CogVideoXTransformer3DModel": _cogvideox,
    "PlainDiT": _plain,
    "UNet2DModel": _unet,
    "UNet2DConditionModel": _conditioned_unet,
    "AutoencoderOobleck": lambda new, c, s: {"sample": new(s.batch, c.audio_channels, 16 * s.tokens)},
    "input_ids": _tokens,
    "input_values": lambda new, c, s: {"input_values": new(s.batch, 32 * s.tokens)},
    "input_features": lambda new, c, s: {"input_features": new(s.batch, c.num_mel_bins, 2 * c.max_source_positions)},
    "pixel_values": _pixels,
}
