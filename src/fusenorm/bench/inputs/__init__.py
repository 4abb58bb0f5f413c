"""Example inputs for each kind of model, from its configuration.

Each function in `INPUTS` takes a `Source` of tensors, the model's whole configuration `c`, and the `Sizes`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from . import image, others, video
from .source import Inputs, Sizes, Source

__all__ = ["INPUTS", "Inputs", "Sizes", "Source"]

# diffusers' models by class, and transformers' by the name of their main input.
INPUTS: dict[str, Callable[[Source, Any, Sizes], Inputs]] = {
    "WanTransformer3DModel": video.wan,
    "ChronoEditTransformer3DModel": video.wan,
    "WanVACETransformer3DModel": video.wan_vace,
    "WanAnimateTransformer3DModel": video.wan_animate,
    "HunyuanVideo15Transformer3DModel": video.hunyuan_video_15,
    "HunyuanVideoTransformer3DModel": video.hunyuan_video,
    "HunyuanVideoFramepackTransformer3DModel": video.framepack,
    "LTXVideoTransformer3DModel": video.ltx,
    "LTX2VideoTransformer3DModel": video.ltx2,
    "MiniMaxH3Transformer3DModel": video.minimax_h3,
    "CogVideoXTransformer3DModel": video.cogvideox,
    "Flux2Transformer2DModel": image.flux2,
    "Flux3Transformer2DModel": image.flux3,
    "ChromaTransformer2DModel": image.flux_unpooled,
    "LongCatImageTransformer2DModel": image.flux_unpooled,
    "OvisImageTransformer2DModel": image.flux_unpooled,
    "FluxTransformer2DModel": image.flux,
    "FluxControlNetModel": image.flux_controlnet,
    "BriaFiboTransformer2DModel": image.bria_fibo,
    "QwenImageTransformer2DModel": image.qwen_image,
    "QwenImageControlNetModel": image.qwen_image_controlnet,
    "QwenImage21Transformer2DModel": image.qwen_image_21,
    "ZImageTransformer2DModel": image.z_image,
    "Krea2Transformer2DModel": image.krea2,
    "HunyuanImageTransformer2DModel": image.hunyuan_image,
    "MiniMaxH3ImageTransformer2DModel": image.minimax_h3_image,
    "SD3Transformer2DModel": image.sd3,
    "PlainDiT": image.plain,
    "UNet2DModel": others.unet,
    "UNet2DConditionModel": others.conditioned_unet,
    "ControlNetModel": others.controlnet,
    "AutoencoderOobleck": lambda new, c, s: {"sample": new(s.batch, c.audio_channels, 16 * s.tokens)},
    "input_ids": others.tokens,
    "pixel_values": others.pixels,
    "input_values": lambda new, c, s: {"input_values": new(s.batch, 32 * s.tokens)},
    "input_features": lambda new, c, s: {"input_features": new(s.batch, c.num_mel_bins, 2 * c.max_source_positions)},
}
