"""Files that earlier releases wrote still open and work. Benchmark results are opened in `bench/test_bench.py`.

`helpers/stored_formats.py` wrote them, with PyTorch 2.11: those of `write_compiled` at bf37723, the rest at bc10e93.
"""

import json
from pathlib import Path

import pytest
import stored_formats
import torch
from stored_formats import D, Operations, operands
from support import DEVICE, FP32, assert_same_bits, cuda_arithmetic, rand

import fusenorm
from fusenorm.runtime import tuning

STORED = Path(__file__).parent / "stored"


def traced(function, *arguments):
    with cuda_arithmetic(), fusenorm.trace() as calls:
        return function(*arguments), [(call.op, call.path) for call in calls]


def test_a_pickled_model_is_still_patched():
    modules = torch.load(STORED / "pickle-1.pt", weights_only=False)["modules"].to(DEVICE)
    x, condition = rand(2, 3, D, dtype=FP32), rand(2, D, dtype=FP32)

    def run():
        return modules["adaln"](modules["layers"](x), condition), modules["weight"](condition[:, :1], condition)

    got, calls = traced(run)
    assert calls == [(op, "kernel") for op in ("weight_norm", *["norm_modulate"] * 5, "weight_norm")]
    fusenorm.unpatch(modules)
    want, calls = traced(run)
    assert len(calls) == 3  # the modules of `fusenorm.nn`
    for result, expected in zip(got, want, strict=True):
        assert_same_bits(result, expected)


def test_pickled_norms_keep_their_classes_and_options():
    norms, x = torch.load(STORED / "pickle-1.pt", weights_only=False)["norms"], torch.randn(3, D).bfloat16()
    for got, want in zip(norms, stored_formats.norms(norms[0].weight), strict=True):
        assert (type(got), repr(got)) == (type(want), repr(want))
        assert_same_bits(got(x), want(x))


@pytest.mark.skipif(torch.__version__ < "2.11", reason="PyTorch cannot load what a newer release exported")
def test_an_exported_program_runs_the_kernels():
    program, given = torch.export.load(STORED / "exported-1.pt2"), operands(DEVICE)
    (got, calls), (want, own_calls) = traced(program.module(), *given), traced(Operations(), *given)
    assert calls == own_calls
    assert {path for _, path in calls} == {"kernel"}
    for result, expected in zip(got, want, strict=True):
        assert_same_bits(result, expected)


def test_a_pickle_of_a_compiled_model_with_outer_sites_runs_and_can_be_compiled():
    model, x = torch.load(STORED / "pickle-1-outer-sites.pt", weights_only=False).to(DEVICE), rand(3, D, dtype=FP32)
    (stock := stored_formats.blocks().to(DEVICE)).load_state_dict(model.state_dict())
    assert_same_bits(model(x), stock(x))
    assert "forward" in vars(model) and fusenorm.compile(model, strict=True).compiled == ["0", "1"]


def test_a_pickle_of_a_compiled_model_is_patched_and_can_be_compiled():
    model, x = torch.load(STORED / "pickle-1-compiled.pt", weights_only=False).to(DEVICE), rand(3, D, dtype=FP32)
    (stock := stored_formats.blocks().to(DEVICE)).load_state_dict(model.state_dict())
    got, calls = traced(model, x)
    assert_same_bits(got, traced(stock, x)[0])
    assert {op for op, _ in calls} == {"Sequential"}
    assert fusenorm.compile(model, strict=True).compiled == ["0", "1"]


@pytest.mark.skipif(torch.__version__ < "2.11", reason="PyTorch cannot load what a newer release exported")
def test_an_exported_program_on_feature_maps_runs_the_kernels():
    program = torch.export.load(STORED / "exported-1-feature-maps.pt2").module().to(DEVICE)
    given = stored_formats.feature_maps(DEVICE)
    got, calls = traced(program, *given)
    assert calls == [(op, "kernel") for op in ("group_norm", "channel_norm", "norm_modulate")]
    for result, expected in zip(got, traced(stored_formats.FeatureMaps().to(DEVICE), *given)[0], strict=True):
        assert_same_bits(result, expected)


def test_stored_operator_calls_give_the_stored_results():
    """They came from a CPU's own arithmetic, so their last bits may differ."""
    stored = torch.load(STORED / "operator-calls-1.pt")
    assert {text.partition("(")[0] for _, text, *_ in stored} == {"row", "rope", "axis_rope", "weight", "gradient"}
    for operator, text, lists, want in stored:
        lists = [[t.to(DEVICE) for t in tensors] for tensors in lists]
        returned, calls = traced(getattr(torch.ops.fusenorm, operator), text, *lists)
        assert [path for _, path in calls] == ["kernel"], text
        got = [t.cpu() for t in stored_formats.results_of(returned, lists)]
        torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)


def test_a_tuning_file_still_reaches_every_kernel(monkeypatch):
    file = STORED / "tuning-1-kernels.json"
    with tuning.trying({}) as rules:
        stored_formats.tuned_launches()
    assert set(rules) == set(json.loads(file.read_text())["devices"][stored_formats.TUNED_DEVICE])
    monkeypatch.setattr(tuning, "_stored", lambda: tuning._read(file))
    monkeypatch.setattr(tuning, "identity", lambda _: stored_formats.TUNED_DEVICE)
    assert {launch.warps for launch in stored_formats.tuned_launches()} == {stored_formats.TUNED_WARPS}
