"""`fusenorm.compat.fastvideo` against its contract."""

import sys
from types import SimpleNamespace

import pytest
import torch
from support import BF16, DEVICE, FP16, FP32, TOKENS, as_tuple, assert_same_bits, check_contract, cuda_arithmetic, rand
from torch import nn

import fusenorm
from fusenorm import Norm, reference
from fusenorm.bench import contracts
from fusenorm.compat.fastvideo import (
    fused_norm_mod,
    fused_norm_mod_supported,
    fused_path_supported,
    fused_residual_norm_mod,
)

L, H = TOKENS, 192


@pytest.fixture(autouse=True)
def inference():
    with torch.no_grad():
        yield


class Subclass(nn.LayerNorm):
    def forward(self, x):
        weight, bias = (None if t is None else t.float() for t in (self.weight, self.bias))
        return nn.functional.layer_norm(x.float(), self.normalized_shape, weight, bias, self.eps).to(x.dtype)


def layer_norm(affine, cls=nn.LayerNorm, width=H):
    norm = cls(width, 1e-6, affine, device=DEVICE).requires_grad_(False)
    for parameter in norm.parameters():
        parameter.normal_()
    return norm


def operands(**changes):
    streams = {"residual": rand(2, L, H), "x": rand(2, L, H)}
    return streams | {name: rand(2, 1, H) for name in ("gate", "shift", "scale")} | {"norm": layer_norm(True)} | changes


@pytest.mark.parametrize("affine", [False, True])
@pytest.mark.parametrize("tables", [None, BF16, FP32], ids=str)
@pytest.mark.parametrize("gate", [1, BF16, FP32], ids=str)
def test_each_gate_and_table_dtype(gate, tables, affine):
    given = operands(gate=gate if gate == 1 else rand(2, 1, H, dtype=gate), norm=layer_norm(affine, Subclass))
    given |= {name: tables and rand(2, 1, H, dtype=tables) for name in ("shift", "scale")}
    assert fused_path_supported(**given)
    out, residual_out = check_contract(fused_residual_norm_mod, **given)
    assert len({t.data_ptr() for t in (out, residual_out, given["residual"], given["x"])}) == 4


def test_tables_of_each_shape():
    tables = {"gate": rand(1, L, H, dtype=FP32), "shift": rand(2, L, H), "scale": rand(1, 1, H, dtype=FP32)}
    check_contract(fused_residual_norm_mod, **operands(**tables))


def test_what_the_original_declined():
    half = {name: rand(2, L, H, dtype=FP16) for name in ("residual", "x", "gate", "shift", "scale")}
    wide = {name: rand(1, 2, 10240) for name in half} | {"norm": layer_norm(False, width=10240)}
    for given in (operands(**half), operands(x=rand(2, L, 2 * H)[..., H:]), wide):
        assert fused_path_supported(**given)
        check_contract(fused_residual_norm_mod, **given)

    given = operands(norm=nn.RMSNorm(H, 1e-6, device=DEVICE, dtype=BF16).requires_grad_(False))
    assert fused_path_supported(**given)
    with cuda_arithmetic(), fusenorm.trace() as calls:
        got = fused_residual_norm_mod(**given)
        want = reference.add_norm_modulate(**given | {"norm": Norm("rms", given["norm"].weight)})
    assert calls[0].path == "kernel"
    assert_same_bits(torch.stack(got), torch.stack(want))
    assert torch.compile(fused_residual_norm_mod, fullgraph=True, backend="eager")(**given)[1].equal(want[1])


@torch.enable_grad()
def test_gradients_and_torch_compile():
    given = operands(x=rand(2, L, H).requires_grad_())
    assert fused_path_supported(**operands()) is False  # its callers then expect eager's dtypes
    out, _ = check_contract(fused_residual_norm_mod, **given)
    assert torch.autograd.grad(out.square().sum(), given["x"])[0].any()
    compiled = torch.compile(fused_residual_norm_mod, fullgraph=True, backend="eager")
    assert_same_bits(compiled(**given)[0], out)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda: {"gate": 2}, "gate must be a tensor or the number 1"),
        (lambda: {"gate": None}, "gate must be a tensor or the number 1"),
        (lambda: {"shift": None}, "shift and scale must both"),
        (lambda: {"scale": rand(2, 1, H - 1)}, r"scale of shape \[2, 1, 191\]"),
        (lambda: {"x": rand(3, L, H)}, r"x of shape \[3"),
        (lambda: {"x": "x"}, "x must be a tensor"),
        (lambda: {"gate": rand(2, 1, H).to("meta")}, "gate is on meta"),
        (lambda: {"norm": layer_norm(False, width=8)}, "norm has width 8"),
        (lambda: {"norm": nn.Tanh()}, "norm is a Tanh"),
        (lambda: {"norm": None}, "norm must be an nn.Module"),
    ],
)
def test_operands_that_do_not_fit(change, message):
    given = operands(**change())
    assert fused_path_supported(**given) is False
    with pytest.raises((TypeError, ValueError), match=message):
        fused_residual_norm_mod(**given)


@pytest.mark.parametrize("switch", ["FASTVIDEO_DISABLE_FUSED_NORM", "FUSENORM_DISABLE"])
def test_the_switches(switch, monkeypatch):
    monkeypatch.setenv(switch, "1")
    assert fused_path_supported(**operands()) is False


@pytest.mark.parametrize("on", [False, True])
def test_the_switch_of_each_revision_of_its_envs(on, monkeypatch):
    given = operands()
    for envs in (
        SimpleNamespace(FASTVIDEO_DISABLE_FUSED_NORM=not on),
        SimpleNamespace(FASTVIDEO_ENABLE_FUSED_NORM=SimpleNamespace(get=lambda: on)),
    ):
        monkeypatch.setitem(sys.modules, "fastvideo.envs", envs)
        assert fused_path_supported(**given) is on
        assert fused_norm_mod_supported(*[given[name] for name in ("x", "shift", "scale", "norm")]) is on


def test_the_question_can_be_compiled():
    compiled = torch.compile(lambda given: given["x"] + fused_path_supported(**given), fullgraph=True, backend="eager")
    assert_same_bits(compiled(given := operands()), given["x"] + (DEVICE == "cuda"))


def assert_fused(function, want):
    with cuda_arithmetic(), fusenorm.trace() as calls:
        for got, expected in zip(as_tuple(function()), as_tuple(want()), strict=True):
            assert_same_bits(got, expected)
    assert [call.path for call in calls] == ["kernel"]


def per_token(table):
    return table.expand(-1, -1, 2, -1).flatten(1, 2)


@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
def test_tables_with_a_row_per_frame(dtype):
    tables = {"gate": rand(2, 3, 1, H, dtype=dtype), "scale": rand(1, 3, 1, H, dtype=dtype)}
    given = operands(residual=rand(2, 6, H), x=rand(2, 6, H), shift=rand(2, 6, H), **tables)
    expanded = given | {name: per_token(t) for name, t in tables.items()}
    assert fused_path_supported(**given)
    assert_fused(lambda: fused_residual_norm_mod(**given), lambda: contracts.fused_residual_norm_mod(**expanded))
    assert not fused_path_supported(**given | {"gate": rand(2, 4, 1, H)})


@pytest.mark.parametrize("widened", [False, True])
@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
def test_the_form_with_no_residual(dtype, widened):
    x, (shift, scale), norm = rand(2, 6, H), rand(2, 2, 3, 1, H, dtype=dtype), layer_norm(True, Subclass)
    assert fused_norm_mod_supported(x, shift, scale, norm)
    assert_fused(
        lambda: fused_norm_mod(x, shift, scale, norm, ln_input_fp32=widened),
        lambda: (norm(x.float() if widened else x) * (1 + per_token(scale)) + per_token(shift)).to(BF16),
    )
    assert not fused_norm_mod_supported(x, shift, scale, nn.RMSNorm(H))
    with pytest.raises(ValueError, match=r"fused_norm_mod: scale of shape \[2, 3, 1, 191\]"):
        fused_norm_mod(x, shift, scale[..., 1:], norm, ln_input_fp32=widened)


@pytest.mark.gpu
@pytest.mark.parametrize("cls", [nn.LayerNorm, Subclass])
def test_under_autocast_only_the_subclass_rounds_its_result(cls):
    residual, x, _, shift, scale, norm = operands(norm=layer_norm(True, cls)).values()
    with torch.autocast("cuda", BF16):
        assert_fused(
            lambda: fused_residual_norm_mod(residual, x, 1, shift, scale, norm)[0],
            lambda: (norm(residual + x) * (1 + scale) + shift).to(BF16),
        )


def test_a_cpu_is_not_supported_but_works(plain_cpu):
    given = {name: value.cpu() for name, value in operands().items()}
    assert fused_path_supported(**given) is False
    check_contract(fused_residual_norm_mod, **given, path="torch")
