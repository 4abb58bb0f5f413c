"""ComfyUI's own classes with random weights, and its own sampler. Importing this needs ComfyUI on the path."""

import contextlib
from typing import NamedTuple
from unittest import mock

import torch
from comfy.cli_args import args

args.cpu = not torch.cuda.is_available()  # the imports below read it
args.use_pytorch_cross_attention = True  # as on NVIDIA's GPUs

import comfy.model_management as management  # noqa: E402
import comfy.sample  # noqa: E402
import comfy.sd  # noqa: E402
import comfy.supported_models  # noqa: E402
from comfy.ldm.models.autoencoder import AutoencoderKL  # noqa: E402
from comfy.ldm.wan.vae import WanVAE  # noqa: E402
from comfy.model_patcher import ModelPatcher  # noqa: E402

TEXT = 24  # the width of a prompt's tokens


class Family(NamedTuple):
    kind: str
    config: dict
    latent: tuple


FAMILIES = {
    "wan": Family(
        "WAN21_T2V", dict(image_model="wan2.1", dim=64, ffn_dim=96, num_heads=2, num_layers=2, text_dim=TEXT),
        (1, 16, 2, 4, 6),
    ),
    "flux": Family(
        "Flux",
        dict(
            image_model="flux", in_channels=16, out_channels=16, vec_in_dim=TEXT, context_in_dim=TEXT, hidden_size=64,
            mlp_ratio=2.0, num_heads=2, depth=2, depth_single_blocks=2, axes_dim=[8, 12, 12], theta=10000,
            patch_size=2, qkv_bias=True, guidance_embed=True,
        ),
        (1, 16, 6, 8),
    ),
    "qwen": Family(
        "QwenImage",
        dict(
            image_model="qwen_image", num_layers=2, attention_head_dim=32, num_attention_heads=2,
            joint_attention_dim=TEXT, axes_dims_rope=(8, 12, 12),
        ),
        (1, 16, 1, 6, 8),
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
def randomised(module):
    for name, weight in module.named_parameters():
        values = torch.randn(weight.shape, device=weight.device)
        is_scale = "bias" not in name and weight.squeeze().ndim <= 1
        fan_in = weight[0].numel() if weight.ndim > 1 else 100
        weight.copy_(1 + values / 10 if is_scale else values / fan_in**0.5)
    return module


def model(family, weights=torch.bfloat16, fp8_products=False, scaled=False, offload="cpu"):
    config = getattr(comfy.supported_models, family.kind)(family.config)
    config.set_inference_dtype(weights, torch.bfloat16 if weights.itemsize == 1 or scaled else None)
    config.optimizations["fp8"], config.scaled_fp8 = fp8_products, torch.float8_e4m3fn if scaled else None
    base = config.get_model({}, device=management.get_torch_device()).eval()
    randomised(base.diffusion_model)
    return ModelPatcher(base.to(offload), management.get_torch_device(), torch.device(offload))


def with_lora(patcher, rank):
    """On every linear layer of the blocks, and with a difference for each of their other weights."""
    lora = {}
    for key, weight in patcher.model.state_dict().items():
        name, _, kind = key.rpartition(".")
        if "blocks." in key and kind == "weight" and weight.ndim == 2:
            lora[f"{name}.lora_up.weight"] = torch.randn(len(weight), rank) / 10
            lora[f"{name}.lora_down.weight"] = torch.randn(rank, weight.shape[1]) / weight.shape[1] ** 0.5
        elif "blocks." in key and weight.ndim == 1 and kind in ("weight", "scale"):
            lora[f"{name if kind == 'weight' else key}.diff"] = torch.randn(weight.shape) / 10
    return comfy.sd.load_lora_for_models(patcher, None, lora, 1.0, 0)[0]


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


def sample(patcher, latent, tokens=5, steps=2, text=TEXT, pooled=TEXT):
    generator = torch.Generator().manual_seed(tokens)
    noise, prompt, summary = (torch.randn(s, generator=generator) for s in (latent, (1, tokens, text), (1, pooled)))
    conditioning = [[prompt, {"pooled_output": summary}]]
    how = steps, 1.0, "euler", "simple", conditioning, conditioning
    return comfy.sample.sample(patcher, noise, *how, torch.zeros(latent), disable_pbar=True, seed=0)


def image_vae(width=32, levels=(1, 2), blocks=1):
    sizes = dict(double_z=True, z_channels=16, resolution=256, in_channels=3, out_ch=3, attn_resolutions=[])
    sizes |= dict(ch=width, ch_mult=list(levels), num_res_blocks=blocks)
    weights = randomised(AutoencoderKL(ddconfig=sizes, embed_dim=16)).state_dict()
    vae = comfy.sd.VAE(weights, config={"params": {"ddconfig": sizes, "embed_dim": 16}}, dtype=torch.bfloat16)
    vae.latent_channels, vae.upscale_ratio, vae.downscale_ratio = 16, *[2 ** (len(levels) - 1)] * 2
    return vae


def wan_vae(width=8, levels=(1, 2), blocks=1, temporal=(True,)):
    """ComfyUI builds only the published size from a checkpoint, so its class is given a smaller one."""
    module = randomised(WanVAE(width, 16, list(levels), blocks, [], list(temporal)))
    with mock.patch("comfy.ldm.wan.vae.WanVAE", return_value=module):
        return comfy.sd.VAE(module.state_dict(), dtype=torch.bfloat16)
