"""The warning for a GPU on which no kernel can run. Each machine is imitated."""

import sys
import warnings
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import fusenorm
from fusenorm.cli import main
from fusenorm.runtime import installation


@pytest.fixture
def machine(plain_cpu, monkeypatch, tmp_path):
    def imitate(
        kind="cuda",
        gpus=1,
        platform="linux",
        triton=True,
        programs=("gcc",),
        headers=True,
        release="2.11.0",
        **variables,
    ):
        if headers:
            (tmp_path / "Python.h").touch()
        if triton is not True:
            monkeypatch.setitem(sys.modules, "triton", triton)
        monkeypatch.delenv("CC", raising=False)
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        stand_ins = {
            "sys": {"platform": platform, "executable": "python.exe", "base_prefix": "python_embeded"},
            "shutil": {"which": lambda name: name in programs},
            "sysconfig": {"get_path": lambda name: tmp_path, "get_config_var": lambda name: None},
            "torch": {
                "accelerator": SimpleNamespace(current_accelerator=lambda: kind and torch.device(kind)),
                "get_device_module": lambda device: SimpleNamespace(device_count=lambda: gpus),
                "version": SimpleNamespace(hip=None),
                "__version__": release,
            },
        }
        for name, attributes in stand_ins.items():
            monkeypatch.setattr(installation, name, SimpleNamespace(**attributes))

    installation.warn_if_gpu_unused.cache_clear()
    yield imitate
    installation.warn_if_gpu_unused.cache_clear()


def warnings_of(*ways_in):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for way_in in ways_in:
            way_in(nn.LayerNorm(8))
    return [warning for warning in caught if str(warning.message).startswith("fusenorm")]


WINDOWS = {"platform": "win32", "programs": ()}


@pytest.mark.parametrize(
    ("setup", "cause", "cure"),
    [
        (WINDOWS | {"triton": None}, "Triton is not installed", 'python.exe -m pip install "triton-windows==3.6.*"'),
        (WINDOWS | {"triton": None, "release": "2.13.0"}, "is not installed", '"triton-windows", in the release'),
        (WINDOWS | {"triton": object()}, "Triton cannot be imported", "Visual C++ Redistributable"),
        (WINDOWS | {"triton": None, "kind": "xpu"}, "is not installed", "that this PyTorch was built with"),
        (WINDOWS | {"headers": False}, "Python's headers", "include and libs"),
        ({"kind": None, "programs": ["nvidia-smi"]}, "a build for CPUs", "Install one for CUDA"),
        ({"triton": None}, "Triton is not installed", "reinstalling PyTorch"),
        ({"programs": ()}, "needs a C compiler", "Install gcc"),
        ({"headers": False}, "Python's headers", "python3-dev"),
        ({"TRITON_INTERPRET": "1"}, "TRITON_INTERPRET is set", "Unset it"),
        ({"kind": "mps"}, "Apple's GPUs", "can be left out"),
    ],
)
def test_patch_warns_once_with_the_cause_and_the_cure(machine, setup, cause, cure):
    machine(**setup)
    (warning,) = warnings_of(fusenorm.patch, fusenorm.patch)
    assert cause in str(warning.message) and cure in str(warning.message)
    assert warning.filename == __file__


def test_compile_gives_the_same_one_warning(machine):
    import fusenorm.compiler.blocks  # Dynamo looks for Triton as it is imported

    machine(**WINDOWS, triton=None)
    (warning,) = warnings_of(fusenorm.compile, fusenorm.compile)
    assert "triton-windows" in str(warning.message) and not warnings_of(fusenorm.patch)


@pytest.mark.parametrize(
    "setup", [{}, WINDOWS, {"programs": (), "CC": "cc"}, {"kind": None, "triton": None}, {"gpus": 0, "triton": None}]
)
def test_no_warning_where_kernels_run_or_there_is_no_gpu(machine, setup):
    machine(**setup)
    assert not warnings_of(fusenorm.patch)


def test_check_gives_the_advice(machine, monkeypatch, capsys):
    machine(kind=None, programs=["nvidia-smi"])
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert main(["check"]) == 0
    assert "This PyTorch is a build for CPUs" in capsys.readouterr().out
