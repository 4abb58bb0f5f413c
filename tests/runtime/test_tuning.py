"""`fusenorm tune` and the tuning file."""

import json
import os
import subprocess
import sys
from pathlib import Path

import offline
import pytest
import torch
from support import DEVICE, FP32, GPU, Always, affine, check, cuda_arithmetic, rand

import fusenorm
from fusenorm import Norm
from fusenorm.bench.case import Case
from fusenorm.cli import main, tune
from fusenorm.dispatch import core, selfcheck
from fusenorm.eager.orders import order_of
from fusenorm.ops.row.trial import order_check
from fusenorm.runtime import device, tuning
from fusenorm.runtime.tuning import LaunchShape

KERNEL = "row, width 128, 16 bits, layer in 32 lanes"
CASE = Case("small", "norm_modulate", lambda new: {"x": new(1, 4, 128), "norm": Norm("layer")})
HERE = rand(1).device


@pytest.fixture(autouse=True)
def file(fresh, tmp_path, monkeypatch):
    monkeypatch.setenv("FUSENORM_CACHE", str(tmp_path / "cache"))
    tuning._stored.cache_clear()
    yield tmp_path / "cache" / "tuning.json"
    tuning._stored.cache_clear()


def write(file, text):
    file.parent.mkdir(exist_ok=True)
    file.write_text(text)


def shape_in_use():
    return LaunchShape(*tuning.picker(HERE, KERNEL)(8, 2))


def run_tune(times):
    """With a timer that gives these times to the rule and to the other shapes in turn."""
    times = iter(times)
    tune.tune([CASE], HERE, timer=lambda calls: next(times, 100.0))


def test_a_winner_is_saved_and_later_processes_use_it(file, capsys):
    run_tune([10.0, 9.0, 8.0])
    assert "8 rows and 4 warps take 80% of the rule's time" in capsys.readouterr().out
    stored = {"format": 1, "devices": {device.identity(HERE): {KERNEL: {"rows": 8, "warps": 4}}}}
    assert json.loads(file.read_text()) == stored
    code = f"""if True:
        import torch, fusenorm
        from fusenorm.ops.row import plan as row_plan
        row_plan.kernel_plan = lambda call, launch, *_: print(launch.warps) or row_plan.Plan(call, lambda *args: None)
        fusenorm.norm_modulate(torch.ones(3, 128, dtype=torch.bfloat16, device="{DEVICE}"), fusenorm.Norm("layer"))
    """
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, env=environment)
    assert result.stdout == "4\n", result.stderr


def test_a_gain_within_the_noise_leaves_the_rule(file):
    tuning.save(device.identity(HERE), {KERNEL: LaunchShape(16, 4), "another": LaunchShape(1, 1)})
    tuning.save("Another GPU, Triton 3.6.0", {KERNEL: LaunchShape(2, 2)})
    run_tune([10.0, 9.9])
    assert shape_in_use() == (8, 2)
    assert [list(own) for own in json.loads(file.read_text())["devices"].values()] == [[KERNEL], ["another"]]


def test_a_shape_that_changed_a_bit_is_never_saved(monkeypatch):
    verdicts = iter([0.0])
    monkeypatch.setattr(tune, "differing", lambda got, want: next(verdicts, 1e-9))
    run_tune([10.0, 1.0])
    assert shape_in_use() == (8, 2)


def test_the_self_checks_kernels_are_not_tuned(monkeypatch):
    monkeypatch.setattr(selfcheck, "facts", lambda _: device.Facts())
    with cuda_arithmetic(), tuning.trying({}) as rules:
        assert selfcheck.verdict_of(order_check(order_of("rms", 128, 16), 16), HERE)
    assert not rules


def test_nothing_is_tuned_or_written_unasked(file):
    check("norm_modulate", rand(3, 128), Norm("layer"))
    assert not file.parent.exists()


@pytest.mark.parametrize("shape", [LaunchShape(1, 1), LaunchShape(4, 8)], ids=str)
def test_a_launch_shape_never_changes_a_bit(shape):
    x, table = rand(1, 19, 3, 192, dtype=FP32), rand(48, dtype=FP32)
    with tuning.trying(Always(*shape)) as rules:
        check("add_norm_modulate", x, x, affine("layer", 192, FP32), gate=x[0, 0])
        check("norm_modulate", rand(192, 19, dtype=FP32).T, Norm("rms"))
        check("gated_add", x, x)
        for across in (False, True):
            check("norm_rope", x, table, table, interleaved=across, norm=Norm("rms_unfused"), across_heads=across)
        check("weight_norm", x[0], x[0, :, :1, :1], 0)
        check("weight_norm", rand(1100, 5, dtype=FP32), rand(1, 5, dtype=FP32), 1)
    assert len(rules) >= 8


def test_the_stored_format_1_is_read(file, monkeypatch):
    """Its kernels' names are part of the format."""
    write(file, (Path(__file__).parents[1] / "stored" / "tuning-1.json").read_text())
    monkeypatch.setattr(tuning, "identity", lambda _: "NVIDIA H100 80GB HBM3, Triton 3.6.0")
    x, norm = torch.empty(1, 32, 2, 128, dtype=torch.bfloat16), Norm("layer")
    launches = [
        *offline.launches_of(fusenorm.norm_modulate, x=x, norm=norm),
        *offline.launches_of(fusenorm.gated_add, residual=x, x=x),
        *offline.launches_of(fusenorm.norm_rope, x=x, cos=x[0, 0, 0, :8], sin=x[0, 0, 0, :8], interleaved=True),
        *offline.launches_of(fusenorm.weight_norm, v=x[0], g=x[0, :, 0, 0]),
    ]
    assert [(each.arguments[-1].rows, each.warps) for each in launches] == [(4, 16), (32, 16), (1, 16), (2, 16)]


def entry(shape):
    return json.dumps({"format": 1, "devices": {device.identity(HERE): {KERNEL: shape}}})


DAMAGE = ["", "{", "[]", "null", '{"format": "1"}', '{"format": 1, "devices": {"a": 3}}', "[" * 100_000]
BAD_SHAPES = [{"rows": 3, "warps": 1}, {"rows": 1, "warps": 64}, {"rows": 1.0, "warps": 1}, {"rows": 1}, None]


@pytest.mark.parametrize("text", DAMAGE + BAD_SHAPES, ids=lambda text: str(text)[:40])
def test_a_damaged_file_is_ignored_with_a_warning_and_then_replaced(text, file):
    write(file, text if isinstance(text, str) else entry(text))
    with pytest.warns(UserWarning, match="tuning file .* is ignored") as caught:
        check("norm_modulate", rand(3, 128), Norm("layer"))
        check("norm_modulate", rand(4, 128), Norm("layer"))
    assert len(caught) == 1
    tuning.save(device.identity(HERE), {KERNEL: LaunchShape(2, 1)})
    assert shape_in_use() == (2, 1)


def test_a_newer_format_is_left_as_it_is(file):
    write(file, text := '{"format": 2}')
    with pytest.warns(UserWarning, match="it has format 2"):
        assert shape_in_use() == (8, 2)
    with pytest.raises(tuning.NewerFormat):
        run_tune([])
    assert file.read_text() == text


def test_a_write_that_fails_leaves_the_old_file_whole(file, monkeypatch):
    def refuse(descriptor):
        raise OSError("the disk is full")

    write(file, text := entry({"rows": 2, "warps": 1}))
    monkeypatch.setattr(os, "fsync", refuse)
    with pytest.raises(OSError, match="the disk is full"):
        run_tune([])
    assert (file.read_text(), shape_in_use()) == (text, (2, 1))
    assert {path.name for path in file.parent.iterdir()} <= {"tuning.json", "tuning.json.lock"}


def test_a_folder_that_cannot_exist_means_no_file(file):
    file.parent.write_text("")
    check("norm_modulate", rand(3, 128), Norm("layer"))
    with pytest.raises(OSError):
        run_tune([])


def test_eight_processes_share_the_file(file):
    code = """if True:
        import os
        from fusenorm.runtime import tuning
        for n in range(8):
            if os.fork() == 0:
                for k in range(5):
                    tuning.save("GPU", {f"{n} {k}": tuning.LaunchShape(1, 1)})
                    assert f"{n} {k}" in tuning._read(tuning.path())["GPU"]
                os._exit(0)
        print([os.wait()[1] for n in range(8)])
    """
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, env=environment)
    assert result.stdout == f"{[0] * 8}\n", result.stderr
    assert len(json.loads(file.read_text())["devices"]["GPU"]) == 40


def test_the_command(file, capsys):
    status = main(["tune", "--only", "Weight norm, 512 x 512"])
    shown = capsys.readouterr()
    if GPU:
        assert (status, list(json.loads(file.read_text())["devices"])) == (0, [device.identity(HERE)])
        assert "weight norm first, 512 x 4096, 32 bits, whole: " in shown.out
        assert not core._plans
    else:
        assert (status, file.exists()) == (1, False)
        assert "needs a CUDA GPU" in shown.err


@pytest.mark.parametrize("arguments", [["--width", "0"], ["--only", "nothing"]])
def test_the_command_refuses_bad_arguments(arguments, capsys):
    with pytest.raises(SystemExit):
        main(["tune", *arguments])
    assert f"error: {arguments[0]}" in capsys.readouterr().err
