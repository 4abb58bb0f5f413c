"""The command line and the demo."""

import functools
import json
import re

import pytest
import torch
from PIL import Image
from support import BF16, DEVICE, GPU
from tiny import TINY, changed
from tiny_conv import AUTOENCODERS

import fusenorm
from fusenorm.bench import demo, survey
from fusenorm.bench.case import Maker, least_bytes
from fusenorm.bench.cases import CASES
from fusenorm.bench.picture import save_picture
from fusenorm.cli import check, main

no_gpu = pytest.mark.skipif(GPU, reason="tests what happens with no GPU")


def test_check(capsys):
    assert main(["check"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert f"torch      {torch.__version__}" in lines
    if GPU:
        rows = [re.split(r"  +", line) for line in lines if " equal" in line or " close" in line]
        assert len(rows) == 17
        assert all(re.fullmatch(r"(\d+ )?kernel", paths) for _, paths, *_ in rows), rows
        assert not any("unknown" in line for line in lines)
    else:
        assert "device     no CUDA GPU" in lines


def test_check_names_what_differs_and_what_fails(monkeypatch, capsys):
    def operations(new, tokens):
        x = new(4, 8)
        add = functools.partial(fusenorm.gated_add, x, x)
        pairs = {"right": (add, lambda: x + x), "wrong": (add, lambda: x), "broken": (lambda: 1 / 0, add)}
        return {name: survey.Pair(*pair) for name, pair in pairs.items()}

    monkeypatch.setattr(survey, "operations", operations)
    monkeypatch.setattr(survey, "models", lambda new, tokens: {})
    assert not check.report(torch.empty(0, device=DEVICE).device, 8)
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert rows[1:3] == [["right", "kernel", "equal"], ["wrong", "kernel", "DIFFERS"]]
    assert rows[3][:3] == ["broken", "FAILS", "ZeroDivisionError:"]
    assert [row[0] for row in rows[5:]] == ["LayerNorm", "GroupNorm", "complex", "clamp", "unproven"]


def test_the_survey_has_every_public_operation():
    pairs = survey.operations(Maker("meta", fill=False), 8).values()
    assert {pair.fused.func.__name__ for pair in pairs} >= set(fusenorm.ops.__all__)


@no_gpu
def test_bench_with_no_gpu(capsys):
    assert main(["bench", "ops"]) == 1
    assert "needs a CUDA GPU" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--only", "Wan", "--only", "nothing"], "no case contains 'nothing'"),
        (["--json", "absent/out.json"], "--json"),
        (["ops", "--json", __file__], "--json: cannot make the folder"),
        (["--plot", __file__], "--plot: cannot make the folder"),
        (["--only", "Flux", "--first-call", "Wan"], "--first-call: no model"),
        (["--from", "absent.json"], "--from: "),
        (["--from", __file__], "is not JSON"),
        (["--from", __file__, "--only", "Wan"], "--from measures nothing"),
    ],
)
def test_bench_refuses_bad_arguments_before_it_measures(arguments, message, capsys):
    with pytest.raises(SystemExit):
        main(["bench", "models", *arguments])
    assert message in capsys.readouterr().err


@pytest.mark.gpu
def test_bench_ops_as_json(capsys):
    assert main(["bench", "ops", "--only", "RMSNorm, 64 x", "--json"]) == 0
    results = json.loads(capsys.readouterr().out)
    (case,) = results["cases"]
    assert (results["format"], case["path"], case["differing"]["fusenorm"]) == (1, "kernel", 0)
    assert set(case["us"]) >= {"copy", "eager", "compile", "fusenorm"}


def test_least_bytes_counts_each_operand_once():
    sizes = {case.name: least_bytes(case) for case in CASES}
    assert sizes["Flux add + norm + modulate, 4096 x 3072"] == 2 * (4 * 4096 + 3) * 3072
    assert sizes["Wan TI2V norm + modulate, 27280 x 3072"] == 2 * 4 * 27280 * 3072 + 2 * 4 * 3072


@no_gpu
def test_the_demo_says_that_no_kernel_ran(plain_cpu, monkeypatch, tmp_path, capsys):
    monkeypatch.chdir(tmp_path)
    assert demo.main(["--steps", "2"]) == 0
    shown = capsys.readouterr().out
    stages = [f"{run} {stage}: " for run in ("stock", "patched") for stage in ("denoising", "decode")]
    verdicts = ["21 modules patched", "latents equal: True", "video equal: True", "No kernel ran"]
    assert all(text in shown for text in (*stages, *verdicts, str(tmp_path / "demo.png")))
    assert Image.open(tmp_path / "demo.png").format == "PNG"


@no_gpu
def test_the_demo_fails_on_one_wrong_bit_in_a_checkpoints_video(plain_cpu, monkeypatch, tmp_path, capsys):
    def patch(model):
        for decoder in [model.decoder] if hasattr(model, "decoder") else []:
            decoder.register_forward_hook(lambda module, args, y: y.nextafter(torch.zeros_like(y)))

    TINY["wan"].build(BF16, "cpu").save_pretrained(tmp_path / "transformer")
    AUTOENCODERS["wan"].build(BF16, "cpu").save_pretrained(tmp_path / "vae")
    monkeypatch.setattr(demo, "patch", patch)
    assert demo.main([str(tmp_path), "--steps", "1", "--picture", str(tmp_path / "both.png")]) == 1
    assert "latents equal: True\nvideo equal: False" in capsys.readouterr().out
    assert (tmp_path / "both.png").is_file()


def test_the_picture_shows_the_frame_that_differs_most(tmp_path):
    stock = torch.tensor([1.0, 0.0, -1.0]).view(1, 1, 3, 1, 1).repeat(1, 3, 1, 2, 2)
    patched = stock.clone()
    patched[:, :, 0, 1] = -0.6
    save_picture(stock, patched, tmp_path / "both.png")
    picture = Image.open(tmp_path / "both.png").convert("L")
    upper, lower = (
        [picture.getpixel((picture.width * x // 6, y)) for x in (1, 3, 5)] for y in (50, picture.height - 1)
    )
    assert (upper, lower) == ([255, 255, 0], [255, 51, 255])


@no_gpu
@pytest.mark.parametrize("subfolder", ["", "transformer"])
@pytest.mark.parametrize("wan", [TINY["wan"], changed(TINY["wan_i2v"], in_channels=9)], ids=["t2v", "i2v"])
def test_the_demo_on_a_checkpoint_folder(plain_cpu, wan, subfolder, tmp_path, capsys):
    wan.build(BF16, "cpu").save_pretrained(tmp_path / subfolder)
    assert demo.main([str(tmp_path), "--steps", "1"]) == 0
    shown = capsys.readouterr().out
    assert all(text in shown for text in ("has no VAE", "latents equal: True"))


def test_the_demo_refuses_a_picture_in_no_folder(tmp_path, capsys):
    with pytest.raises(SystemExit):
        demo.main(["--picture", str(tmp_path / "absent/demo.png")])
    assert "--picture: " in capsys.readouterr().err


def test_the_demo_names_a_folder_that_holds_no_checkpoint(tmp_path, capsys):
    with pytest.raises(SystemExit):
        demo.main([str(tmp_path)])
    assert f"checkpoint: cannot load {tmp_path}" in capsys.readouterr().err
