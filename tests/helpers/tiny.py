"""Tiny models of each family: two blocks, and a width of 96 in 3 heads unless the family forbids it."""

from dataclasses import replace

import pytest
import torch
from support import assert_same_bits, cuda_arithmetic

import fusenorm
from fusenorm.bench.example import Example
from fusenorm.bench.inputs import Sizes
from fusenorm.bench.zoo import TINY_WAN

IMAGE, VIDEO = Sizes(2, (1, 2, 3), text=3, padded=True), Sizes(2, (2, 1, 3), text=3, padded=True)
HEADS, AXES = {"num_attention_heads": 3, "attention_head_dim": 32, "num_layers": 2}, (8, 12, 12)


def diffusion(cls, sizes, **config):
    return Example(cls, f"diffusers.{cls}", HEADS | config, sizes)


def language(cls, **config):
    common = {"vocab_size": 100, "hidden_size": 96, "intermediate_size": 160, "num_hidden_layers": 2}
    return Example(cls, f"transformers.{cls}", common | {"num_attention_heads": 4} | config, Sizes(2, text=5))


def changed(example, sizes=None, **config):
    return replace(example, config=example.config | config, sizes=replace(example.sizes, **sizes or {}))


_flux = {"num_single_layers": 2, "in_channels": 8, "joint_attention_dim": 20, "guidance_embeds": True}
_ltx = {"in_channels": 8, "out_channels": 8, "cross_attention_dim": 96, "caption_channels": 20}
_qwen = diffusion(
    "QwenImageTransformer2DModel", IMAGE, in_channels=16, out_channels=4, joint_attention_dim=20, axes_dims_rope=AXES
)
_hunyuan = diffusion(
    "HunyuanVideoTransformer3DModel", VIDEO, in_channels=4, out_channels=4, num_single_layers=2, num_refiner_layers=1,
    text_embed_dim=20, pooled_projection_dim=12, rope_axes_dim=AXES,
)  # fmt: skip
_ltx2 = diffusion(
    "LTX2VideoTransformer3DModel", replace(VIDEO, grid=(1, 2, 3)), **_ltx, audio_in_channels=8, audio_out_channels=8,
    audio_num_attention_heads=3, audio_attention_head_dim=16, audio_cross_attention_dim=48, rope_type="split",
)  # fmt: skip
_grouped = {"num_key_value_heads": 2, "head_dim": 32}

DIFFUSION = {
    "wan": TINY_WAN,
    "wan_i2v": changed(TINY_WAN, {"text": 512}, image_dim=12, added_kv_proj_dim=96),
    "wan_ti2v": changed(TINY_WAN, {"per_token": True}),
    "wan_vace": replace(
        changed(TINY_WAN, vace_layers=[0, 1], vace_in_channels=6), cls="diffusers.WanVACETransformer3DModel"
    ),
    "flux": diffusion("FluxTransformer2DModel", IMAGE, **_flux, pooled_projection_dim=12, axes_dims_rope=AXES),
    "flux2": diffusion("Flux2Transformer2DModel", IMAGE, **_flux, axes_dims_rope=(8, 8, 8, 8)),
    "qwen_image": _qwen,
    "qwen_image_edit": changed(_qwen, {"grid": (2, 1, 3)}, zero_cond_t=True),
    "krea2": diffusion(
        "Krea2Transformer2DModel", IMAGE, in_channels=8, num_key_value_heads=1, intermediate_size=160,
        axes_dims_rope=AXES, text_hidden_dim=64, num_text_layers=2, text_num_attention_heads=2,
        text_num_key_value_heads=2, text_intermediate_size=80, num_layerwise_text_blocks=1, num_refiner_text_blocks=1,
    ),
    "hunyuan_video": _hunyuan,
    "hunyuan_video_token_replace": changed(_hunyuan, image_condition_type="token_replace"),
    "ltx": diffusion("LTXVideoTransformer3DModel", VIDEO, **_ltx),
    "ltx2": _ltx2,
    "ltx2_3": changed(
        _ltx2, {"grid": (2, 1, 2), "per_token": True}, rope_type="interleaved", perturbed_attn=True,
        gated_attn=True, audio_gated_attn=True, cross_attn_mod=True, audio_cross_attn_mod=True,
    ),
    "minimax_h3": diffusion(
        "MiniMaxH3Transformer3DModel", VIDEO, hidden_size=80, num_refiner_layers=1, ffn_dim=160, in_channels=4,
        audio_in_channels=8, text_dim=20, freq_dim=16, time_embed_hidden_dim=48, time_embed_dim=24, rope_freq_dim=4,
    ),
}  # fmt: skip
# Their own `forward` takes lists or branches on data, so only their blocks can be compiled.
IRREGULAR = {
    "z_image": Example(
        "Z-Image", "diffusers.ZImageTransformer2DModel",
        {"in_channels": 4, "dim": 96, "n_layers": 2, "n_refiner_layers": 1, "n_heads": 3, "n_kv_heads": 3,
         "cap_feat_dim": 20, "axes_dims": AXES, "axes_lens": (128, 8, 8)},
        replace(IMAGE, batch=1),  # it pads the text and the image to 32 tokens each
    ),
    "qwen_image_21": diffusion(
        "QwenImage21Transformer2DModel", replace(IMAGE, grid=(2, 2, 2)), in_channels=8, out_channels=8,
        context_in_dim=20, axes_dims_rope=AXES,
    ),
    "hunyuan_video_15": diffusion(
        "HunyuanVideo15Transformer3DModel", VIDEO, in_channels=4, out_channels=4, num_refiner_layers=1,
        text_embed_dim=20, text_embed_2_dim=12, image_embed_dim=12, rope_axes_dim=AXES,
    ),
}  # fmt: skip
OTHERS = {
    "llama": language("LlamaForCausalLM", **_grouped),
    "qwen3": language("Qwen3ForCausalLM", **_grouped),
    "gemma3": language("Gemma3ForCausalLM", **_grouped),
    "deepseek_v3": language(
        "DeepseekV3ForCausalLM", num_key_value_heads=4, q_lora_rank=48, kv_lora_rank=24, qk_rope_head_dim=16,
        qk_nope_head_dim=32, v_head_dim=32, first_k_dense_replace=2,
    ),
    "t5": Example(
        "T5", "transformers.T5EncoderModel",
        {"vocab_size": 100, "d_model": 96, "d_kv": 32, "d_ff": 160, "num_layers": 2, "num_heads": 3}, Sizes(2, text=5),
    ),
    "wav2vec2": replace(
        language(
            "Wav2Vec2Model", conv_dim=(24, 24), conv_stride=(5, 2), conv_kernel=(10, 3), num_conv_pos_embeddings=12,
            num_conv_pos_embedding_groups=4,
        ),
        sizes=IMAGE,
    ),
    "oobleck": Example(
        "Oobleck", "diffusers.AutoencoderOobleck",
        {"encoder_hidden_size": 8, "downsampling_ratios": [2], "channel_multiples": [2], "decoder_channels": 4,
         "decoder_input_channels": 4},
        IMAGE,
    ),
}  # fmt: skip
TINY = DIFFUSION | OTHERS


def repeats(*names):
    """Parameters that only the whole matrix runs."""
    return [pytest.param(name, marks=pytest.mark.whole_matrix) for name in names]


def run(example, model, inputs):
    """The results and the trace."""
    torch.manual_seed(0)
    with cuda_arithmetic(), fusenorm.trace() as calls:
        return example.run(model, inputs), calls


def assert_same_results(got, want):
    assert len(got) == len(want) > 0
    for result, expected in zip(got, want, strict=True):
        assert_same_bits(result, expected)


def check_patched(example, model, inputs):
    """Patch the model, and assert that it keeps its bits. Returns the trace, without norms too small to fuse."""
    want, calls = run(example, model, inputs)
    assert not calls
    assert all(t.isfinite().all() and t.any() for t in want)
    assert not fusenorm.patch(model).skipped
    got, calls = run(example, model, inputs)
    assert_same_results(got, want)
    return [call for call in calls if "as quick at this size" not in call.reason]
