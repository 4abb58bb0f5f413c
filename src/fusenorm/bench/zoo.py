"""Real models' widths and token counts, cut to a few blocks. What a configuration leaves out is the class's default."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from .example import Example
from .inputs import Sizes


def _diffusers(name: str, cls: str, sizes: Sizes, layers: tuple[int, ...] = (4,), **config: Any) -> Example:
    counts = dict(zip(("num_layers", "num_single_layers"), layers, strict=False))
    return Example(f"{name}, {' + '.join(map(str, layers))} blocks", f"diffusers.{cls}", config | counts, sizes)


def _wan(name: str, sizes: Sizes, heads: int, ffn: int, **config: Any) -> Example:
    return _diffusers(name, "WanTransformer3DModel", sizes, num_attention_heads=heads, ffn_dim=ffn, **config)


def _language(name: str, cls: str, ffn: int) -> list[Example]:
    config = {"hidden_size": 4096, "intermediate_size": ffn, "num_attention_heads": 32, "num_key_value_heads": 8}
    config |= {"head_dim": 128, "num_hidden_layers": 4, "vocab_size": 32000, "pad_token_id": 0}
    model = Example(f"{name}, 4 blocks", f"transformers.{cls}", config)
    return [
        replace(model, name=f"{model.name}, {phase} at batch {batch}", sizes=Sizes(batch, text=text), new_tokens=new)
        for batch in (1, 5, 32)
        for phase, text, new in (("prefill of 512 tokens", 512, 1), ("16 decode steps", 8, 17))
    ]


_480P = Sizes(grid=(21, 30, 52))  # 832 x 480 with 81 frames, which is 32,760 tokens
_1024 = Sizes(grid=(1, 64, 64))  # 1024 x 1024
_HUNYUAN = Sizes(grid=(17, 34, 60), text=256)  # 960 x 544 with 65 frames
_LTX = Sizes(grid=(16, 22, 38), text=128, per_token=True)  # 1216 x 704 with 121 frames
WAN_1_3B = _wan("Wan 1.3B", _480P, 12, 8960)
FLUX = _diffusers("Flux", "FluxTransformer2DModel", _1024, (3, 6), guidance_embeds=True)
DIFFUSION = [
    WAN_1_3B,
    _wan("Wan 14B", _480P, 40, 13824),
    _wan("Wan TI2V 5B", Sizes(grid=(31, 22, 40), per_token=True), 24, 14336, in_channels=48, out_channels=48),
    _diffusers(
        "Wan VACE 1.3B", "WanVACETransformer3DModel", _480P, num_attention_heads=12, ffn_dim=8960, vace_layers=[0, 1]
    ),
    FLUX,
    _diffusers("Flux2", "Flux2Transformer2DModel", _1024, (1, 6)),
    _diffusers("Qwen-Image", "QwenImageTransformer2DModel", replace(_1024, text=128)),
    _diffusers("Qwen-Image-Edit", "QwenImageTransformer2DModel", Sizes(grid=(2, 64, 64), text=256), zero_cond_t=True),
    _diffusers("Qwen-Image 2.1", "QwenImage21Transformer2DModel", replace(_1024, text=128)),
    Example(
        "Z-Image, 4 blocks",
        "diffusers.ZImageTransformer2DModel",
        {"n_layers": 4, "n_refiner_layers": 1},
        replace(_1024, text=128),
    ),
    _diffusers("Krea 2", "Krea2Transformer2DModel", _1024),
    _diffusers("HunyuanVideo", "HunyuanVideoTransformer3DModel", _HUNYUAN, (2, 4)),
    _diffusers(
        "HunyuanVideo I2V", "HunyuanVideoTransformer3DModel", _HUNYUAN, (2, 4), image_condition_type="token_replace"
    ),
    _diffusers("HunyuanVideo 1.5", "HunyuanVideo15Transformer3DModel", Sizes(grid=(13, 30, 53), text=256)),
    _diffusers("LTX", "LTXVideoTransformer3DModel", _LTX),
    _diffusers("LTX-2", "LTX2VideoTransformer3DModel", _LTX, rope_type="split"),
    _diffusers("MiniMax-H3", "MiniMaxH3Transformer3DModel", Sizes(grid=(16, 24, 42))),
]
LANGUAGE = [*_language("Llama 8B", "LlamaForCausalLM", 14336), *_language("Qwen3 8B", "Qwen3ForCausalLM", 12288)]

TINY_WAN = Example(
    "a tiny Wan",
    WAN_1_3B.cls,
    {"num_layers": 2, "num_attention_heads": 3, "attention_head_dim": 32, "in_channels": 4, "out_channels": 4}
    | {"text_dim": 20, "freq_dim": 16, "ffn_dim": 160, "rope_max_seq_len": 64},
    Sizes(2, (2, 2, 3), text=7),
)
