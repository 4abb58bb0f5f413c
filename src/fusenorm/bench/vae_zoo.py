"""Real autoencoders and UNets, whole and at real resolutions. What a configuration leaves out is the class's default.

A video has few frames, so that an eager pass on an H100 takes about a second or less.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch

from .example import Example
from .inputs import Sizes

Size = tuple[str, tuple[int, int, int]]  # in words, and as the latents' frames, rows and columns


def _autoencoder(name: str, cls: str, **config: Any) -> Example:
    return Example(name, f"diffusers.AutoencoderKL{cls}", config, compiled=False)


def _decode(model: Example, size: Size, how: str = "", **changes: Any) -> Example:
    name = f"{model.name} decode{how}, {size[0]}"
    return replace(model, name=name, sizes=Sizes(grid=size[1]), method="decode", **changes)


def _encode(model: Example, size: Size, **changes: Any) -> Example:
    return replace(model, name=f"{model.name} encode, {size[0]}", sizes=Sizes(grid=size[1]), method="encode", **changes)


def _unet(name: str, side: int, dtype: torch.dtype, **config: Any) -> Example:
    name, sizes = f"{name} UNet, batch 2, {8 * side} x {8 * side}", Sizes(2, (1, side, side), text=77)
    return Example(name, "diffusers.UNet2DConditionModel", config, sizes, dtype=dtype, compiled=False)


_SD = {
    "down_block_types": ("DownEncoderBlock2D",) * 4,
    "up_block_types": ("UpDecoderBlock2D",) * 4,
    "block_out_channels": (128, 256, 512, 512),
    "layers_per_block": 2,
}
_SDXL = _autoencoder("SDXL", "", **_SD)
_FLUX = _autoencoder("Flux", "", **_SD, latent_channels=16, use_quant_conv=False, use_post_quant_conv=False)
_FLUX2 = _autoencoder("Flux2", "Flux2")
_WAN = _autoencoder("Wan 2.1", "Wan")
_WAN22 = _autoencoder(
    "Wan 2.2", "Wan", base_dim=160, decoder_base_dim=256, z_dim=48, is_residual=True, in_channels=12, out_channels=12,
    patch_size=2, scale_factor_spatial=16,
)  # fmt: skip
_QWEN_IMAGE = _autoencoder("Qwen-Image", "QwenImage")
_QWEN_IMAGE21 = _autoencoder("Qwen-Image 2.1", "QwenImage21")
_HUNYUAN = _autoencoder("HunyuanVideo", "HunyuanVideo")
_HUNYUAN15 = _autoencoder("HunyuanVideo 1.5", "HunyuanVideo15")
_LTX = _autoencoder("LTX", "LTXVideo")
_LTX2 = _autoencoder("LTX-2", "LTX2Video", decoder_causal=False)
_MINIMAX_H3 = _autoencoder("MiniMax-H3", "MiniMaxH3")

_1024, _1024_BY_16 = ("1024 x 1024", (1, 128, 128)), ("1024 x 1024", (1, 64, 64))
_480P = ("832 x 480, 9 frames", (3, 60, 104))
_HUNYUAN_SIZE, _HUNYUAN15_SIZE = ("960 x 544, 5 frames", (2, 68, 120)), ("848 x 480, 9 frames", (3, 30, 53))
_LTX_SIZE = ("1216 x 704, 33 frames", (5, 22, 38))

WAN_DECODE = _decode(_WAN, ("832 x 480, 21 frames", (6, 60, 104)))
LONG_WAN_DECODE = _decode(_WAN, ("832 x 480, 209 frames", (53, 60, 104)))
DECODES = [
    _decode(_FLUX, _1024, compiled=True),
    _decode(_QWEN_IMAGE, _1024, compiled=True),
    WAN_DECODE,
    LONG_WAN_DECODE,
    _decode(_WAN, ("1280 x 720, 21 frames", (6, 90, 160))),
    _decode(_WAN, _480P, " in fp32", dtype=torch.float32),
    _decode(_WAN, ("1920 x 1080, 9 frames", (3, 135, 240))),
    _decode(_WAN, _480P, " in tiles", attributes={"use_tiling": True}, exact="exact"),
    _decode(_SDXL, _1024, " in fp32", dtype=torch.float32),
    _decode(_FLUX2, _1024),
    _decode(_WAN22, ("1280 x 704, 17 frames", (5, 44, 80))),
    _decode(_QWEN_IMAGE21, _1024_BY_16),
    _decode(_HUNYUAN, _HUNYUAN_SIZE),
    _decode(_HUNYUAN15, _HUNYUAN15_SIZE),
    _decode(_LTX, _LTX_SIZE),
    _decode(_LTX2, _LTX_SIZE),
    _decode(_MINIMAX_H3, ("832 x 480, 22 frames", (7, 30, 52))),
]
ENCODES = [
    _encode(_FLUX, _1024),
    _encode(_FLUX2, _1024),
    _encode(_WAN, _480P),
    _encode(_WAN22, ("1280 x 704, 9 frames", (3, 44, 80))),
    _encode(_QWEN_IMAGE, _1024),
    _encode(_QWEN_IMAGE21, _1024_BY_16),
    _encode(_HUNYUAN, _HUNYUAN_SIZE),
    _encode(_HUNYUAN15, _HUNYUAN15_SIZE),
    _encode(_LTX, _LTX_SIZE),
    _encode(_LTX2, _LTX_SIZE),
    _encode(_MINIMAX_H3, ("448 x 256, 17 frames", (5, 16, 28)), config={"decoder_num_layers": 1}),
]
UNETS = [
    _unet(
        "SDXL", 128, torch.bfloat16, down_block_types=("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"), block_out_channels=(320, 640, 1280),
        transformer_layers_per_block=(1, 2, 10), attention_head_dim=(5, 10, 20), cross_attention_dim=2048,
        use_linear_projection=True, addition_embed_type="text_time", addition_time_embed_dim=256,
        projection_class_embeddings_input_dim=2816,
    ),
    _unet("SD 1.5", 64, torch.float16, cross_attention_dim=768),
]  # fmt: skip

TINY_WAN_DECODE = Example(
    "a tiny Wan VAE",
    _WAN.cls,
    {"base_dim": 8, "z_dim": 4, "dim_mult": [1, 2, 2], "num_res_blocks": 1, "temperal_downsample": [False, True]}
    | {"scale_factor_spatial": 4, "latents_mean": [0.0] * 4, "latents_std": [1.0] * 4},
    Sizes(grid=(3, 2, 3)),
    method="decode",
)
