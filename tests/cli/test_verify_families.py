"""`fusenorm verify` loads and runs each class in docs/models.md."""

import re
from pathlib import Path

import pytest
from support import BF16, GPU
from tiny import AXES, DIFFUSION, HEADS, IRREGULAR
from tiny_conv import AUTOENCODERS, UNETS

from fusenorm.bench.example import Example
from fusenorm.cli import main

_MANUAL = (Path(__file__).parents[2] / "docs/models.md").read_text(encoding="utf-8")
CLASSES = [
    cls for cell in re.findall(r"^\|.*?\|(.*?)\|", _MANUAL, re.MULTILINE) for cls in re.findall(r"`(\w+)`", cell)
]


def relative(cls, *parts, without=(), **config):
    settings = {key: value for part in parts for key, value in part.items() if key not in without}
    return Example(cls, f"diffusers.{cls}", settings | config)


_one = HEADS | {"num_layers": 1}
_flux = _one | {"num_single_layers": 1, "in_channels": 8, "joint_attention_dim": 20, "axes_dims_rope": AXES}
_wan, _hunyuan = DIFFUSION["wan_i2v"].config, DIFFUSION["hunyuan_video"].config
_hunyuan_image = _one | {"num_single_layers": 1, "num_refiner_layers": 1, "in_channels": 4, "text_embed_dim": 20}
RELATIVES = [
    relative(
        "WanAnimateTransformer3DModel", _wan, in_channels=12, latent_channels=4, out_channels=4, motion_encoder_size=16,
        motion_encoder_channel_sizes={"4": 8, "8": 8, "16": 8}, motion_style_dim=8, motion_dim=4, motion_encoder_dim=8,
        face_encoder_hidden_dim=8, inject_face_latents_blocks=2,
    ),
    relative("ChronoEditTransformer3DModel", _wan),
    relative("FluxControlNetModel", _flux, pooled_projection_dim=12, guidance_embeds=True, num_mode=2),
    relative("FluxControlNetModel", _flux, pooled_projection_dim=12, conditioning_embedding_channels=8),
    relative("ChromaTransformer2DModel", _flux, approximator_hidden_dim=16, approximator_layers=1),
    relative("LongCatImageTransformer2DModel", _flux),
    relative("OvisImageTransformer2DModel", _flux),
    relative("BriaFiboTransformer2DModel", _flux, text_encoder_dim=12),
    relative("Flux3Transformer2DModel", _flux, axes_dims_rope=(8,) * 4, flow_map=True),
    relative("QwenImageControlNetModel", DIFFUSION["qwen_image"].config, extra_condition_channels=4),
    relative(
        "HunyuanVideoFramepackTransformer3DModel", _hunyuan, has_image_proj=True, image_proj_dim=12,
        has_clean_x_embedder=True,
    ),
    relative("HunyuanImageTransformer2DModel", _hunyuan_image, rope_axes_dim=(16, 16), text_embed_2_dim=12),
    relative(
        "HunyuanImageTransformer2DModel", _hunyuan_image, rope_axes_dim=AXES, patch_size=(1, 1, 1),
        guidance_embeds=True, use_meanflow=True,
    ),
    relative("MiniMaxH3ImageTransformer2DModel", DIFFUSION["minimax_h3"].config, without=["audio_in_channels"]),
    relative("AutoencoderKLMiniMaxH3Image", AUTOENCODERS["minimax_h3"].config, without=["clip_length", "token_drop"]),
    relative(
        "ControlNetModel", UNETS["sd"].config, without=["up_block_types"], conditioning_embedding_out_channels=(4, 8)
    ),
]  # fmt: skip
_z_image = IRREGULAR["z_image"]
OTHERS = {
    example.cls: example for table in (DIFFUSION, IRREGULAR, AUTOENCODERS, UNETS) for example in table.values()
} | {_z_image.cls: relative("ZImageTransformer2DModel", _z_image.config, axes_lens=(1024, 32, 32))}
EXAMPLES = [*RELATIVES, *OTHERS.values()]


def test_each_class_has_an_example():
    assert {example.cls.removeprefix("diffusers.") for example in EXAMPLES} == set(CLASSES)


@pytest.mark.usefixtures("plain_cpu")
@pytest.mark.parametrize(
    "example",
    [
        pytest.param(each, id=each.cls, marks=() if "Chroma" in each.cls else pytest.mark.whole_matrix)
        for each in EXAMPLES
    ],
)
def test_each_class(example, tmp_path, capsys):
    example.build(BF16, "cpu").save_pretrained(tmp_path)
    # A CPU's convolutions are slow in bf16. On a GPU, a tiny convolutional model may be too small to fuse.
    convolves = any(kind in example.cls for kind in ("Autoencoder", "UNet", ".ControlNet"))
    status = main(["verify", str(tmp_path), "--dtype", "float32" if convolves else "bfloat16"])
    shown = capsys.readouterr().out
    assert all(text in shown for text in ("0 skipped", "equal: True")) and "The stock" not in shown
    assert status == (0 if "Verified" in shown else 3)
    paths = re.search(r"^paths: (.*)", shown, re.MULTILINE)[1]
    assert ("kernel" in paths or (convolves and "torch" in paths)) if GPU else "torch" in paths
