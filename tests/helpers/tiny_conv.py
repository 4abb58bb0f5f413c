"""Tiny autoencoders and UNets that have every kind of layer of the real ones. An autoencoder's pass is a decode."""

from dataclasses import replace

from fusenorm.bench.example import Example
from fusenorm.bench.inputs import Sizes
from fusenorm.bench.vae_zoo import TINY_WAN_DECODE


def autoencoder(cls, frames, **config):
    name = f"AutoencoderKL{cls}"
    return Example(name, f"diffusers.{name}", config, Sizes(grid=(frames, 2, 3)), method="decode")


def unet(cls, **config):
    common = {"block_out_channels": (8, 16), "layers_per_block": 1, "norm_num_groups": 2}
    return Example(cls, f"diffusers.{cls}", common | config, Sizes(2, (1, 4, 6), text=3))


_kl = {
    "down_block_types": ("DownEncoderBlock2D",) * 2, "up_block_types": ("UpDecoderBlock2D",) * 2,
    "block_out_channels": (8, 16), "layers_per_block": 1, "latent_channels": 4, "norm_num_groups": 2,
}  # fmt: skip
_wan = {"base_dim": 8, "z_dim": 4, "dim_mult": [1, 2, 2], "num_res_blocks": 1, "temperal_downsample": [False, True]}
_video = {"latent_channels": 4, "layers_per_block": 1, "block_out_channels": (8, 16, 16)}
# One downsampler of each kind. As in the real models, the channels double at each of them.
_ltx_residual = {
    "latent_channels": 4, "patch_size": 2, "layers_per_block": (1,) * 4, "spatio_temporal_scaling": (True,) * 3,
    "downsample_type": ("spatial", "temporal", "spatiotemporal"), "decoder_block_out_channels": (16, 32),
    "decoder_layers_per_block": (1,) * 3, "decoder_spatio_temporal_scaling": (True,) * 2,
    "upsample_residual": (True,) * 2, "upsample_factor": (2,) * 2,
    "spatial_compression_ratio": 8, "temporal_compression_ratio": 4,
}  # fmt: skip

AUTOENCODERS = {
    "kl": autoencoder("", 1, **_kl),
    "flux2": autoencoder("Flux2", 1, **_kl),
    "wan": TINY_WAN_DECODE,
    "wan22": autoencoder(
        "Wan", 3, **_wan | {"temperal_downsample": [True, True]}, is_residual=True, patch_size=2, in_channels=12,
        out_channels=12, scale_factor_spatial=8,
    ),
    "qwen_image": autoencoder("QwenImage", 1, **_wan),
    "qwen_image21": autoencoder("QwenImage21", 1, **_wan, decoder_base_dim=8, scale_factor_spatial=4),
    "hunyuan_video": autoencoder(
        "HunyuanVideo", 2, **_video, down_block_types=("HunyuanVideoDownBlock3D",) * 3,
        up_block_types=("HunyuanVideoUpBlock3D",) * 3, norm_num_groups=2, spatial_compression_ratio=4,
    ),
    "hunyuan_video15": autoencoder(
        "HunyuanVideo15", 2, **_video, spatial_compression_ratio=4, temporal_compression_ratio=2
    ),
    "ltx": autoencoder(
        "LTXVideo", 2, latent_channels=4, patch_size=2, block_out_channels=(8, 16), decoder_block_out_channels=(8, 16),
        down_block_types=("LTXVideoDownBlock3D",) * 2, layers_per_block=(1,) * 3, decoder_layers_per_block=(1,) * 3,
        spatio_temporal_scaling=(True, False), decoder_spatio_temporal_scaling=(True, False),
    ),
    "ltx_095": autoencoder(
        "LTXVideo", 2, **_ltx_residual, block_out_channels=(4, 8, 16, 32),
        down_block_types=("LTXVideo095DownBlock3D",) * 3, timestep_conditioning=True,
        decoder_inject_noise=(True, True, False),
    ),
    "ltx2": autoencoder(
        "LTX2Video", 2, **_ltx_residual, block_out_channels=(8, 16, 32),
        down_block_types=("LTX2VideoDownBlock3D",) * 3, decoder_causal=False,
    ),
    "minimax_h3": autoencoder(
        "MiniMaxH3", 3, **_video, spatial_downsample_factors=(2, 2, 1), temporal_downsample_factors=(1, 2, 1),
        norm_num_groups=2, decoder_num_layers=2, decoder_num_attention_heads=2, decoder_attention_head_dim=16,
        decoder_num_register_tokens=1, clip_length=3, token_drop=1,
    ),
}  # fmt: skip
UNETS = {
    "sd": unet(
        "UNet2DConditionModel", down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"), attention_head_dim=2, cross_attention_dim=12,
    ),
    "sdxl": unet(
        "UNet2DConditionModel", down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"), attention_head_dim=2, cross_attention_dim=12,
        use_linear_projection=True, addition_embed_type="text_time", addition_time_embed_dim=4,
        projection_class_embeddings_input_dim=32,
    ),
    "unet2d": unet(
        "UNet2DModel", down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"), attention_head_dim=None, downsample_padding=0,
    ),
}  # fmt: skip


def encoding(example):
    """The same model, encoding pixels that have the height and width of its decode."""
    return replace(example, method="encode")


def tiled(example):
    """A batch of two, taken an item at a time, each in tiles that are 4 latents wide and overlap by one.

    A model with timestep conditioning takes its batch whole, since diffusers fails to slice the timesteps.
    """
    pixels = example.geometry.spatial
    attributes = {"use_tiling": True, "use_slicing": not example.config.get("timestep_conditioning")}
    for side in ("size", "height", "width"):  # each class reads some of these
        attributes |= {f"tile_latent_min_{side}": 4, f"tile_sample_min_{side}": 4 * pixels}
        attributes |= {f"tile_sample_stride_{side}": 3 * pixels, f"tile_sample_min_overlap_{side}": pixels}
    # Wan 2.2's encoder counts a tile's width in patches, which makes the tiles twice as wide.
    columns = 8 if example.cls.endswith("Wan") and "patch_size" in example.config else 5
    return replace(example, attributes=attributes, sizes=Sizes(2, (example.sizes.grid[0], 2, columns)))
