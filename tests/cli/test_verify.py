"""`fusenorm verify`."""

import os

import diffusers
import huggingface_hub
import pytest
import torch
from compiling import back_end
from huggingface_hub import errors
from support import BF16, GPU
from tiny import TINY, changed
from tiny_conv import AUTOENCODERS, UNETS

from fusenorm.cli import main
from fusenorm.cli import verify as command
from fusenorm.patching.leaves import norm

pytestmark = pytest.mark.usefixtures("plain_cpu")


def checked(capsys, *arguments):
    """What the command prints for a model that keeps its bits. It succeeds only if a kernel ran."""
    status, shown = main(["verify", *map(str, arguments)]), capsys.readouterr().out
    assert (status, "Nothing was fused" in shown) == ((0, False) if GPU and "speed-up: " in shown else (3, True))
    return shown


def refusal(capsys, *arguments):
    with pytest.raises(SystemExit) as stop:
        main(["verify", *arguments])
    assert stop.value.code == 2
    return capsys.readouterr().err.replace(os.sep, "/")


@pytest.mark.parametrize("family", ["flux", "wan_i2v", "qwen_image_edit", "llama", "t5", "wav2vec2"])
def test_a_models_folder(family, tmp_path, capsys):
    TINY[family].build(BF16, "cpu").save_pretrained(tmp_path / "part")
    assert main(["verify", str(tmp_path), "--subfolder", "part", "--steps", "2"]) == (0 if GPU else 3)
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
    shown = checked(capsys, tmp_path, "--subfolder", "part", "--dtype", "float32")
    assert f"equal: True (0 of {values} output values differ)" in shown


def test_a_pipelines_folder(tmp_path, capsys):
    transformer = diffusers.DiTTransformer2DModel(2, 8, num_layers=1, sample_size=4, num_embeds_ada_norm=1000)
    unet = diffusers.UNet2DModel(
        8, block_out_channels=(32,), down_block_types=("DownBlock2D",), up_block_types=("UpBlock2D",)
    )
    diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler()).save_pretrained(tmp_path / "plain")
    shown = checked(capsys, tmp_path / "plain", "--dtype", "float32", "--steps", "2", "--offload")
    assert f"equal: True (0 of {192 * (256 if GPU else 1)} output values differ)" in shown
    transformer.save_pretrained(tmp_path / "unknown")
    with pytest.raises(SystemExit):
        main(["verify", str(tmp_path / "unknown")])
    assert "cannot make example inputs for a DiTTransformer2DModel" in capsys.readouterr().err


def test_a_name_on_the_hub(capsys):
    shown = checked(capsys, "google-t5/t5-small", "--dtype", "float32", "--steps", "2")
    assert "32 modules patched" in shown


def test_one_wrong_bit_makes_it_fail(tmp_path, capsys, monkeypatch):
    fused = norm.norm_modulate_as
    monkeypatch.setattr(norm, "norm_modulate_as", lambda *args: (y := fused(*args)).nextafter(torch.zeros_like(y)))
    TINY["llama"].build(BF16, "cpu").save_pretrained(tmp_path)
    assert main(["verify", str(tmp_path), "--dtype", "float32"]) == 1
    shown = capsys.readouterr().out
    assert "equal: False" in shown and "The first difference is in model.layers.0.input_layernorm." in shown


def test_a_folder_with_no_checkpoint(tmp_path, capsys):
    with pytest.raises(SystemExit) as stop:
        main(["verify", str(tmp_path)])
    assert stop.value.code == 2
    assert f"cannot run {tmp_path}" in capsys.readouterr().err


def test_compile(tmp_path, capsys):
    changed(TINY["t5"], num_layers=1).build(BF16, "cpu").save_pretrained(tmp_path)
    with back_end(emulated=False):
        assert main(["verify", str(tmp_path), "--dtype", "float32", "--compile"]) == 0
    shown = capsys.readouterr().out
    assert all(text in shown for text in ("Compiled blocks", "0 left eager", " kernel", "equal: True", "Verified"))


def test_a_stock_model_that_does_not_repeat_itself(capsys, monkeypatch):
    clock = iter(range(100))
    monkeypatch.setattr(command, "load", lambda *args: (torch.nn.Identity(), lambda: [torch.tensor(next(clock))]))
    assert main(["verify", "any"]) == 3
    assert "does not repeat its own results" in capsys.readouterr().out


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("models/flux/vae/config.json", "models/flux/vae/model.safetensors", "loose/flux.safetensors"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()


@pytest.mark.usefixtures("files")
@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("./models/flx", "there is no file or folder models/flx. Did you mean models/flux?"),
        ("modles/flux/vae", "there is no file or folder modles/flux/vae. Did you mean models?"),
        ("loose/flx.safetensors", "Did you mean loose/flux.safetensors?"),
        ("models/flux --subfolder vea", "there is no file or folder models/flux/vea. Did you mean models/flux/vae?"),
        ("models/flux", "Choose one of its models with --subfolder: vae"),
        ("loose/flux.safetensors", "it is a single weights file, and this command needs the model's config.json. Load"),
        ("loose", "only single weights files. Load the model in Python"),
        ("models/flux/vae/model.safetensors", "Give its folder, models/flux/vae"),
        ("models/flux/vae/config.json", "it is a file. Give its folder, models/flux/vae"),
    ],
)
def test_a_path_that_is_no_checkpoint(arguments, said, capsys, monkeypatch):
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *args, **kwargs: pytest.fail("it asked the Hub"))
    assert said in refusal(capsys, *arguments.split())


@pytest.mark.usefixtures("files")
@pytest.mark.parametrize(
    ("error", "said"),
    [
        (errors.RepositoryNotFoundError, "nor a Hub repository that you can read. Did you mean models/flux?"),
        (errors.LocalEntryNotFoundError, "the Hub cannot be reached. Did you mean models/flux?"),
        (errors.GatedRepoError, "it is gated"),
        (errors.EntryNotFoundError, "choose one with --subfolder"),
    ],
)
def test_a_name_that_the_hub_does_not_serve(error, said, capsys, monkeypatch):
    def download(*args, **kwargs):
        raise error.__new__(error)  # the constructors want a response

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert said in refusal(capsys, "models/flx")
