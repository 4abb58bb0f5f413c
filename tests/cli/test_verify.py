"""`fusenorm verify`."""

import diffusers
import pytest
import torch
from support import BF16, GPU
from tiny import TINY
from tiny_conv import AUTOENCODERS, UNETS

from fusenorm.cli import main
from fusenorm.patching.leaves import norm

pytestmark = pytest.mark.usefixtures("plain_cpu")


@pytest.mark.parametrize("family", ["flux", "wan_i2v", "qwen_image_edit", "llama", "t5", "wav2vec2"])
def test_a_models_folder(family, tmp_path, capsys):
    TINY[family].build(BF16, "cpu").save_pretrained(tmp_path / "part")
    assert main(["verify", str(tmp_path), "--subfolder", "part", "--steps", "2"]) == 0
    shown = capsys.readouterr().out
    assert all(text in shown for text in ("0 skipped", "equal: True", "speed-up: " if GPU else "No kernel ran"))


@pytest.mark.parametrize(
    ("example", "values"),
    [
        (AUTOENCODERS["kl"], 3 * 128 * 128 + 8 * 64 * 64),
        (AUTOENCODERS["ltx"], 3 * 5 * 128 * 128 + 8 * 3 * 32 * 32),
        (UNETS["sdxl"], 4 * 32 * 32),
    ],
    ids=["kl", "ltx", "sdxl"],
)
def test_an_autoencoder_in_both_directions_or_a_unet(example, values, tmp_path, capsys):
    example.build(BF16, "cpu").save_pretrained(tmp_path / "part")
    assert main(["verify", str(tmp_path), "--subfolder", "part", "--dtype", "float32"]) == 0
    assert f"equal: True (0 of {values} output values differ)" in capsys.readouterr().out


def test_a_pipelines_folder(tmp_path, capsys):
    transformer = diffusers.DiTTransformer2DModel(2, 8, num_layers=1, sample_size=4, num_embeds_ada_norm=1000)
    unet = diffusers.UNet2DModel(
        8, block_out_channels=(32,), down_block_types=("DownBlock2D",), up_block_types=("UpBlock2D",)
    )
    diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler()).save_pretrained(tmp_path / "plain")
    assert main(["verify", str(tmp_path / "plain"), "--dtype", "float32", "--steps", "2", "--offload"]) == 0
    assert f"equal: True (0 of {192 * (256 if GPU else 1)} output values differ)" in capsys.readouterr().out
    transformer.save_pretrained(tmp_path / "unknown")
    with pytest.raises(SystemExit):
        main(["verify", str(tmp_path / "unknown")])
    assert "cannot make example inputs for a DiTTransformer2DModel" in capsys.readouterr().err


def test_a_name_on_the_hub(capsys):
    assert main(["verify", "google-t5/t5-small", "--dtype", "float32", "--steps", "2"]) == 0
    assert "32 modules patched" in capsys.readouterr().out


def test_one_wrong_bit_makes_it_fail(tmp_path, capsys, monkeypatch):
    fused = norm.norm_modulate_as
    monkeypatch.setattr(norm, "norm_modulate_as", lambda *args: (y := fused(*args)).nextafter(torch.zeros_like(y)))
    TINY["llama"].build(BF16, "cpu").save_pretrained(tmp_path)
    assert main(["verify", str(tmp_path), "--dtype", "float32"]) == 1
    assert "equal: False" in capsys.readouterr().out


def test_a_folder_with_no_checkpoint(tmp_path, capsys):
    with pytest.raises(SystemExit) as stop:
        main(["verify", str(tmp_path)])
    assert stop.value.code == 2
    assert f"cannot run {tmp_path}" in capsys.readouterr().err
