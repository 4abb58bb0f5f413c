"""ComfyUI's own classes with random weights, and its own sampler. Importing this needs ComfyUI on the path."""

import contextlib
import functools
import json
from typing import NamedTuple
from unittest import mock

import torch
from comfy.cli_args import args

args.cpu = not torch.cuda.is_available()  # the imports below read it
args.use_pytorch_cross_attention = True  # as on NVIDIA's GPUs

import comfy.memory_management  # noqa: E402
import comfy.model_management as management  # noqa: E402
import comfy.model_patcher  # noqa: E402
import comfy.sample  # noqa: E402
import comfy.sd  # noqa: E402
import comfy.supported_models  # noqa: E402
from comfy.ldm.lightricks.vae.causal_video_autoencoder import VideoVAE  # noqa: E402
from comfy.ldm.models.autoencoder import AutoencoderKL  # noqa: E402
from comfy.ldm.wan import vae as wan_2_1  # noqa: E402
from comfy.ldm.wan import vae2_2 as wan_2_2  # noqa: E402
from comfy.nested_tensor import NestedTensor  # noqa: E402

DEVICE = management.get_torch_device()
BF16, FP8 = torch.bfloat16, torch.float8_e4m3fn
TEXT = 32  # the width of a prompt's tokens
# How a checkpoint's weights are stored. The last two are quantised, with scales.
WEIGHTS = ("bf16", "fp8", "fp8_fast", "fp8_scaled", "int8")


class Family(NamedTuple):
    kind: str
    config: dict
    latent: tuple  # a shape, or those of the video and the audio
    text: int = TEXT


FLUX = dict(
    image_model="flux", in_channels=16, out_channels=16, vec_in_dim=TEXT, context_in_dim=TEXT, hidden_size=128,
    mlp_ratio=4.0, num_heads=1, depth=2, depth_single_blocks=2, axes_dim=[16, 56, 56], theta=10000, patch_size=2,
    qkv_bias=True, guidance_embed=True, txt_ids_dims=[],
)  # fmt: skip
FAMILIES = {
    "wan": Family(
        "WAN21_T2V", dict(image_model="wan2.1", dim=64, ffn_dim=96, num_heads=2, num_layers=2, text_dim=TEXT),
        (1, 16, 2, 4, 6),
    ),
    "flux": Family("Flux", FLUX, (1, 16, 6, 8)),
    "flux2": Family(
        "Flux2",
        FLUX | dict(
            image_model="flux2", in_channels=128, out_channels=128, vec_in_dim=None, mlp_ratio=3.0, axes_dim=[32] * 4,
            theta=2000, patch_size=1, qkv_bias=False, txt_ids_dims=[3], global_modulation=True, mlp_silu_act=True,
            ops_bias=False, default_ref_method="index", ref_index_scale=10.0, guidance_embed=False,
        ),
        (1, 128, 3, 4),
    ),
    "qwen": Family(
        "QwenImage",
        dict(
            image_model="qwen_image", num_layers=2, attention_head_dim=32, num_attention_heads=2,
            joint_attention_dim=TEXT, axes_dims_rope=(8, 12, 12),
        ),
        (1, 16, 1, 6, 8),
    ),
    "z_image": Family(
        "ZImage",
        dict(
            image_model="lumina2", in_channels=16, dim=256, n_layers=2, n_refiner_layers=1, n_heads=2, n_kv_heads=2,
            ffn_dim_multiplier=8 / 3, qk_norm=True, cap_feat_dim=TEXT, axes_dims=[32, 48, 48], rope_theta=256.0,
            axes_lens=[1536, 512, 512], z_image_modulation=True, time_scale=1000.0, pad_tokens_multiple=32,
        ),
        (1, 16, 6, 8),
    ),
    "ltx2": Family(
        "LTXAV",
        dict(
            image_model="ltxav", num_layers=2, num_attention_heads=2, attention_head_dim=64, cross_attention_dim=128,
            audio_num_attention_heads=2, audio_attention_head_dim=32, audio_cross_attention_dim=64,
            caption_channels=TEXT, connector_num_layers=0, rope_type="split", use_middle_indices_grid=True,
            causal_temporal_positioning=True,
        ),
        ((1, 128, 2, 3, 4), (1, 8, 7, 16)), 2 * TEXT,
    ),
    "minimax": Family(
        "MiniMaxH3",
        dict(
            image_model="minimax_h3", hidden_size=192, num_layers=2, token_refiner_num_layers=1, num_attention_heads=2,
            ffn_hidden_size=96, text_dim=TEXT, time_embed_hidden_size=64, time_embed_dim=32,
        ),
        ((1, 24, 2, 4, 6), (1, 32, 2, 5)),
    ),
    "unet": Family(
        "SD15",
        dict(
            image_size=32, in_channels=4, out_channels=4, model_channels=32, num_res_blocks=[1], channel_mult=[1],
            use_spatial_transformer=True, transformer_depth=[1], transformer_depth_middle=1, legacy=False,
            transformer_depth_output=[1, 1], context_dim=TEXT,
        ),
        (1, 4, 4, 6),
    ),
}  # fmt: skip


@torch.no_grad()
def random_weights(module):
    """A state dict on the CPU. Its buffers are positive, as frequencies and deviations are."""
    found, buffers = {}, dict(module.named_buffers())
    for name, like in module.state_dict().items():
        values = torch.randn(like.shape, device=DEVICE)
        is_scale = name in buffers or ("bias" not in name and like.squeeze().ndim <= 1)
        fan_in = like[0].numel() if like.ndim > 1 else 100
        found[name] = (1 + values / 10 if is_scale else values / fan_in**0.5).to(like.dtype).cpu()
    return found


@contextlib.contextmanager
def only_shapes():
    """With dynamic VRAM, a new linear layer would have no weight at all."""
    with torch.device("meta"), mock.patch.object(comfy.memory_management, "aimdo_enabled", False):
        yield


def is_in_a_block(key):
    return "blocks." in key or "layers." in key


def quantised(state, weights):
    """The blocks' linear layers, as a checkpoint has them."""
    found, (dtype, name, most) = (
        dict(state),
        {"int8": (torch.int8, "int8_tensorwise", 127)}.get(weights, (FP8, "float8_e4m3fn", 448)),
    )
    for key, weight in state.items():
        if is_in_a_block(key) and key.endswith(".weight") and weight.ndim == 2:
            weight = weight.to(DEVICE).float()
            scaled = weight / (scale := weight.abs().max() / most)
            found[key], found[f"{key}_scale"] = (
                (scaled if dtype == FP8 else scaled.round()).to(dtype).cpu(),
                scale.cpu(),
            )
            mark = list(json.dumps({"format": name}).encode())
            found[f"{key.removesuffix('weight')}comfy_quant"] = torch.tensor(mark, dtype=torch.uint8)
    return found


def configured(family, stored=BF16, computed=None):
    config = getattr(comfy.supported_models, family.kind)(family.config)
    config.set_inference_dtype(stored, computed)
    return config


def can_run(name, weights):
    """comfy-kitchen refuses the fp8 weights of the norms that MiniMax hands it uncast."""
    return not (name == "minimax" and weights in ("fp8", "fp8_fast"))


def checkpoint(family):
    with only_shapes():
        return random_weights(configured(family).get_model({}, device="meta").diffusion_model)


def model(family, weights="bf16", state=None):
    """The steps of ComfyUI's loader, which itself recognises only the published sizes of most models."""
    state = dict(state or checkpoint(family))
    config = configured(family, FP8, BF16) if weights in ("fp8", "fp8_fast") else configured(family)
    config.optimizations["fp8"] = weights == "fp8_fast"
    if weights in ("fp8_scaled", "int8"):
        state, config.quant_config = quantised(state, weights), {"mixed_ops": True}
    with mock.patch.object(management, "supports_fp8_compute", return_value=True):
        base = config.get_model({})
    patcher = comfy.model_patcher.CoreModelPatcher(base, DEVICE, torch.device("cpu"))
    base.load_model_weights(state, assign=patcher.is_dynamic())
    return patcher


def lora(model, rank):
    """On every linear layer of the blocks, and with a difference for each of their norms."""
    found = {}
    for name, layer in model.named_modules():
        if is_in_a_block(name) and hasattr(layer, "out_features"):
            found[f"{name}.lora_up.weight"] = torch.randn(layer.out_features, rank) / 10
            found[f"{name}.lora_down.weight"] = torch.randn(rank, layer.in_features) / layer.in_features**0.5
        elif is_in_a_block(name) and getattr(getattr(layer, "weight", None), "ndim", 0) == 1:
            found[f"{name}.diff"] = torch.randn(layer.weight.shape) / 10
    return found


def with_lora(patcher, rank):
    return comfy.sd.load_lora_for_models(patcher, None, lora(patcher.model, rank), 1.0, 0)[0]


@contextlib.contextmanager
def low_vram(share):
    """Models are loaded anew, with room for this share of their weights."""
    load = management.LoadedModel.model_load

    def partly(self, budget=0, **options):
        return load(self, max(share * self.model.model_size() - self.model.loaded_size(), 0.1), **options)

    management.unload_all_models()
    with mock.patch.object(management.LoadedModel, "model_load", partly):
        yield
    management.unload_all_models()


def sample(patcher, family, tokens=5, steps=2, **conditions):
    """The latents, flattened."""
    generator = torch.Generator().manual_seed(tokens)
    shapes = family.latent if isinstance(family.latent[0], tuple) else [family.latent]
    pooled = family.config.get("vec_in_dim") or TEXT
    prompt, summary, *noise = (
        torch.randn(s, generator=generator) for s in ((1, tokens, family.text), (1, pooled), *shapes)
    )
    noise, latent = (NestedTensor(own) if own[1:] else own[0] for own in (noise, list(map(torch.zeros, shapes))))
    conditioning = [[prompt, {"pooled_output": summary, **conditions}]]
    how = steps, 1.0, "euler", "simple", conditioning, conditioning
    result = comfy.sample.sample(patcher, noise, *how, latent, disable_pbar=True, seed=0)
    return torch.cat([t.flatten() for t in (result.unbind() if result.is_nested else [result])])


def image_vae(width=32, levels=(1, 2), blocks=1):
    sizes = dict(double_z=True, z_channels=16, resolution=256, in_channels=3, out_ch=3, attn_resolutions=[])
    sizes |= dict(ch=width, ch_mult=list(levels), num_res_blocks=blocks)
    with only_shapes():
        module = AutoencoderKL(ddconfig=sizes, embed_dim=16).to(BF16)
    vae = comfy.sd.VAE(random_weights(module), config={"params": {"ddconfig": sizes, "embed_dim": 16}}, dtype=BF16)
    vae.latent_channels, vae.upscale_ratio, vae.downscale_ratio = 16, *[2 ** (len(levels) - 1)] * 2
    return vae


def hunyuan_vae(width=32, levels=(1, 2), blocks=1):
    sizes = dict(double_z=True, z_channels=16, resolution=256, in_channels=3, out_ch=3, attn_resolutions=[])
    sizes |= dict(ch=width, ch_mult=list(levels), num_res_blocks=blocks, conv3d=True, time_compress=4)
    module = AutoencoderKL(ddconfig=sizes, embed_dim=16).to(BF16)
    with mock.patch.object(comfy.sd, "AutoencoderKL", return_value=module):
        return comfy.sd.VAE(random_weights(module), dtype=BF16)


def wan_vae(version="2.1", width=8, levels=(1, 2), blocks=1, temporal=(True,)):
    """ComfyUI builds only the published size from a checkpoint, so its class is given another."""
    home, sizes = (wan_2_1, (width, 16)) if version == "2.1" else (wan_2_2, (min(width, 160), width, 48))
    module = home.WanVAE(*sizes, list(levels), blocks, [], list(temporal)).to(BF16)
    with mock.patch.object(home, "WanVAE", return_value=module):
        return comfy.sd.VAE(random_weights(module), dtype=BF16)


def ltx_vae(width=8, levels=2, blocks=2, timed=False):
    """LTX-2's. With `timed` it takes a timestep and adds noise, as the first LTX's does."""
    stage = ["res_x", {"num_layers": blocks, "inject_noise": timed}]
    config = dict(dims=3, latent_channels=128, norm_layer="pixel_norm", patch_size=4, latent_log_var="uniform")
    config |= dict(encoder_base_channels=8, decoder_base_channels=width, timestep_conditioning=timed)
    config["encoder_blocks"] = [stage, ["compress_all_res", {"multiplier": 2}], stage]
    config["decoder_blocks"] = [stage, *[["compress_all", {"residual": True, "multiplier": 2}], stage] * (levels - 1)]
    with only_shapes():
        module = VideoVAE(config=config).to(BF16)
    return comfy.sd.VAE(random_weights(module), dtype=BF16, metadata={"config": json.dumps({"vae": config})})


# How to build each, and the shape of a small latent.
VAES = {
    "image": (image_vae, (1, 16, 4, 6)),
    "wan_2_1": (wan_vae, (1, 16, 3, 4, 6)),
    "wan_2_2": (functools.partial(wan_vae, "2.2", levels=(1, 1)), (1, 48, 2, 4, 6)),
    "hunyuan": (hunyuan_vae, (1, 16, 3, 2, 4)),
    "ltx2": (ltx_vae, (1, 128, 3, 4, 6)),
}
