"""The command line and the demo."""

import json

import pytest
import torch
from support import BF16, GPU
from tiny import TINY, changed

from fusenorm.bench import demo
from fusenorm.bench.case import least_bytes
from fusenorm.bench.cases import CASES
from fusenorm.cli import main

no_gpu = pytest.mark.skipif(GPU, reason="tests what happens with no GPU")


def test_check(capsys):
    assert main(["check"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert f"torch      {torch.__version__}" in lines
    if GPU:
        assert sum("kernel  equal to PyTorch" in line for line in lines) == 15
    else:
        assert "device     no CUDA GPU" in lines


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
def test_the_demo_says_that_no_kernel_ran(plain_cpu, capsys):
    assert demo.main(["--steps", "2"]) == 0
    shown = capsys.readouterr().out
    assert all(text in shown for text in ("21 modules patched", "latents equal: True", "No kernel ran"))


@no_gpu
@pytest.mark.parametrize("subfolder", ["", "transformer"])
@pytest.mark.parametrize("wan", [TINY["wan"], changed(TINY["wan_i2v"], in_channels=9)], ids=["t2v", "i2v"])
def test_the_demo_on_a_checkpoint_folder(plain_cpu, wan, subfolder, tmp_path, capsys):
    wan.build(BF16, "cpu").save_pretrained(tmp_path / subfolder)
    assert demo.main([str(tmp_path), "--steps", "1"]) == 0
    assert "latents equal: True" in capsys.readouterr().out


def test_the_demo_names_a_folder_that_holds_no_checkpoint(tmp_path, capsys):
    with pytest.raises(SystemExit):
        demo.main([str(tmp_path)])
    assert f"checkpoint: cannot load {tmp_path}" in capsys.readouterr().err
