"""Bad input raises an error that names the operand, on every path, before anything is written."""

import pytest
import torch
from support import BF16, DEVICE, FP32, check, rand

import fusenorm
from fusenorm import Norm, add_norm_modulate, gated_add, norm_modulate, norm_rope


def index(*shape):
    return torch.zeros(shape, dtype=torch.long, device=DEVICE)


@pytest.fixture(params=["kernel", "switched off"], autouse=True)
def path(request, monkeypatch):
    if request.param != "kernel":
        monkeypatch.setenv("FUSENORM_DISABLE", "1")
    return "kernel" if request.param == "kernel" else "torch"


ROW = {
    "x": (lambda: {"x": rand(2, 4, 8)}, ValueError, r"residual of shape \[2, 5, 8\].* x of shape \[2, 4, 8\]"),
    "x missing": (lambda: {"x": None}, TypeError, "x must be a tensor, not NoneType"),
    "residual missing": (lambda: {"residual": None}, TypeError, "residual must be a tensor"),
    "x integer": (lambda: {"x": index(2, 5, 8)}, TypeError, "x must be a floating-point tensor, not torch.int64"),
    "gate a number": (lambda: {"gate": 1}, TypeError, "gate must be a tensor, not int"),
    "gate short": (lambda: {"gate": rand(7)}, ValueError, r"gate of shape \[7\].*\[2, 5, 8\]"),
    "frames": (lambda: {"scale": rand(2, 2, 8)}, ValueError, r"scale of shape \[2, 2, 8\].*\[2, 5, 8\]"),
    "pair": (
        lambda: {"shift": (rand(8), rand(7))},
        ValueError,
        r"shift\[1\] of shape \[7\].*shift\[0\] of shape \[8\]",
    ),
    "triple": (lambda: {"shift": (rand(8),) * 3}, TypeError, "shift must be a tensor or a pair"),
    "list": (lambda: {"shift": [rand(8)] * 2}, TypeError, "shift must be a tensor, not list"),
    "device": (lambda: {"shift": rand(8).to("meta")}, ValueError, "shift is on meta, but x is on"),
    "weight": (lambda: {"norm": Norm("rms", rand(7))}, ValueError, r"norm.weight has shape \[7\].*\[2, 5, 8\]"),
    "bias": (lambda: {"norm": Norm("rms_unfused", None, rand(7))}, ValueError, r"norm.bias of shape \[7\]"),
    "norm": (lambda: {"norm": "layer"}, TypeError, "norm must be a Norm or an nn.Module, not str"),
    "subclass": (lambda: {"norm": type("Mine", (Norm,), {})("rms")}, TypeError, "norm is a Mine"),
    "out inference": (lambda: {"out": torch.inference_mode()(rand)(2, 5, 8)}, ValueError, "out is an inference tensor"),
    "module": (lambda: {"norm": torch.nn.LayerNorm(7, elementwise_affine=False)}, ValueError, r"norm.*7.*\[2, 5, 8\]"),
    "index float": (lambda: {"index": rand(2, 5)}, TypeError, "index must be an integer or bool tensor"),
    "index rank": (lambda: {"index": index(5)}, ValueError, r"index must be \[B or 1, L\]"),
    "index short": (lambda: {"index": index(2, 4), "gate": rand(2, 3, 8)}, ValueError, r"index of shape \[2, 4\]"),
    "index batch": (lambda: {"index": index(2, 5), "gate": rand(3, 3, 8)}, ValueError, "gate.*index.*batch size"),
    "table rank": (lambda: {"index": index(2, 5), "gate": rand(3, 8)}, ValueError, r"gate must be \[B or 1, K, D\]"),
    "rounding": (lambda: {"rounding": "never"}, ValueError, "rounding must be 'eager' or 'once'"),
    "rounding a list": (lambda: {"rounding": []}, ValueError, "rounding must be 'eager' or 'once'"),
    "out shape": (lambda: {"out": rand(5, 8)}, ValueError, r"out has shape \[5, 8\].*\[2, 5, 8\]"),
    "out dtype": (lambda: {"out": rand(2, 5, 8, dtype=FP32)}, TypeError, "out is torch.float32"),
    "out expanded": (lambda: {"out": rand(5, 8).expand(2, 5, 8)}, ValueError, "out overlaps itself"),
    "out windows": (lambda: {"out": rand(2, 12).unfold(1, 8, 1)}, ValueError, "out overlaps itself"),
    "gradient": (lambda: {"gate": rand(8).requires_grad_()}, ValueError, "residual_out=.*gate needs a gradient"),
}


@pytest.mark.parametrize("name", ROW)
def test_row_operands(name):
    change, error, message = ROW[name]
    written = torch.zeros(2, 5, 8, dtype=BF16, device=DEVICE)
    arguments = {"residual": rand(2, 5, 8), "x": rand(2, 5, 8), "norm": Norm("layer"), "residual_out": written}
    with pytest.raises(error, match=message):
        add_norm_modulate(**arguments | change())
    assert not written.any()


ROPE = {
    "x rank": (lambda: {"x": rand(5, 3, 8)}, ValueError, r"x must be \[B, L, H, Dh\]"),
    "too many pairs": (lambda: {"cos": rand(5, 1, 8)}, ValueError, r"cos of shape \[5, 1, 8\].*at most 4 pairs"),
    "cos short": (lambda: {"cos": rand(4, 1, 4)}, ValueError, r"cos of shape \[4, 1, 4\].*\[1, 5, 3, 4\]"),
    "sin batch": (lambda: {"sin": rand(2, 5, 1, 4)}, ValueError, r"sin of shape \[2, 5, 1, 4\] does not fit"),
    "sin missing": (lambda: {"sin": None}, TypeError, "sin must be a tensor"),
    "complex table": (lambda: {"cos": rand(5, 1, 4).cfloat()}, TypeError, "cos must be a floating-point tensor"),
    "complex bf16": (lambda: {"arithmetic": "complex"}, TypeError, "cos and sin.*torch.bfloat16"),
    "arithmetic": (lambda: {"arithmetic": "fast"}, ValueError, "arithmetic must be"),
    "weight": (lambda: {"norm": Norm("rms", rand(8)), "across_heads": True}, ValueError, r"norm.weight.*needs \[24\]"),
    "out": (lambda: {"out": rand(1, 5, 24)}, ValueError, r"out has shape \[1, 5, 24\]"),
}


@pytest.mark.parametrize("name", ROPE)
def test_rope_operands(name):
    change, error, message = ROPE[name]
    written = torch.zeros(1, 5, 3, 8, dtype=BF16, device=DEVICE)
    arguments = {"x": rand(1, 5, 3, 8), "cos": rand(5, 1, 4), "sin": rand(5, 1, 4), "interleaved": True, "out": written}
    with pytest.raises(error, match=message):
        norm_rope(**arguments | change())
    assert not written.any()


def test_scale_offset_must_be_a_number():
    with pytest.raises(TypeError, match="scale_offset must be a number"):
        norm_modulate(rand(8), None, scale=rand(8), scale_offset=rand(8))


def test_overlap_is_found_on_every_call_of_a_signature(path):
    storage = rand(12, 8)
    check("gated_add", storage[:4], rand(4, 8), out=storage[4:8], path=path)
    before = storage.clone()
    with pytest.raises(ValueError, match="out overlaps residual without being it"):
        gated_add(storage[:4], rand(4, 8), out=storage[1:5])
    with pytest.raises(ValueError, match="out overlaps gate without being it"):
        gated_add(rand(4, 8), rand(4, 8), storage[0], out=storage[:4])
    with pytest.raises(ValueError, match="out overlaps x without being it"):
        norm_modulate(storage[:8], Norm("rms"), out=storage[:8].T)
    with pytest.raises(ValueError, match="out overlaps residual_out"):
        add_norm_modulate(rand(12, 8), rand(12, 8), Norm("rms"), out=storage, residual_out=storage)
    assert torch.equal(storage, before)


def test_interleaved_views_do_not_overlap(path):
    q, k, v = rand(4, 3, 8).unbind(1)
    check("gated_add", q, k, out=v, path=path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kind": "batch"}, "kind must be"),
        ({"bias": torch.ones(1)}, "no bias"),
        ({"unit_offset": True}, "needs a weight"),
    ],
)
def test_norm_options(options, message):
    with pytest.raises(ValueError, match=message):
        Norm(**{"kind": "rms"} | options)


def test_patch_needs_a_model():
    with pytest.raises(TypeError, match=r"model_or_pipeline must be an nn\.Module"):
        fusenorm.patch("Wan-AI/Wan2.1-T2V-1.3B-Diffusers")


@pytest.mark.gpu
def test_operands_on_the_cpu_and_the_gpu():
    with pytest.raises(ValueError, match="residual is on cpu, but x is on cuda:0"):
        gated_add(rand(8).cpu(), rand(8))


def with_parameter(module, name, value):
    setattr(module, name, torch.nn.Parameter(value))
    return module


MISTAKES = {
    "a short weight": lambda nn: with_parameter(nn.LayerNorm(8), "weight", torch.ones(4))(torch.ones(2, 8)),
    "a flat weight": lambda nn: with_parameter(nn.RMSNorm((2, 4)), "weight", torch.ones(8))(torch.ones(2, 4)),
    "a turned bias": lambda nn: with_parameter(nn.LayerNorm((2, 4)), "bias", torch.ones(4, 2))(torch.ones(2, 4)),
    "a weight of two dimensions": lambda nn: with_parameter(nn.RMSNorm(8), "weight", torch.ones(2, 8))(torch.ones(8)),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_a_modules_error_is_caught_as_pytorchs_or_as_a_value_error(name):
    with pytest.raises(RuntimeError):
        MISTAKES[name](torch.nn)
    with pytest.raises(RuntimeError, match=r"(weight|bias) has shape") as caught:
        MISTAKES[name](fusenorm.nn)
    assert isinstance(caught.value, ValueError)


@pytest.mark.parametrize(
    ("call", "documented"),
    [
        (lambda ops: ops.gated_add(rand(2, 8), rand(2, 4)), ValueError),
        (lambda ops: ops.gated_add(rand(2, 8), rand(2, 8).to("meta")), ValueError),
        (lambda ops: ops.norm_modulate(rand(2, 8).long(), Norm("layer")), TypeError),
        (lambda ops: ops.group_norm(rand(2, 6, 4), 4), ValueError),
        (lambda ops: ops.weight_norm(rand(2, 8), rand(2), 2), ValueError),
    ],
)
def test_an_operations_error_is_caught_as_its_twins_too(call, documented):
    with pytest.raises(documented) as caught:
        call(fusenorm)
    twins = (RuntimeError, IndexError) if "dim=" in str(caught.value) else (RuntimeError,)
    with pytest.raises(twins):
        call(fusenorm.reference)
    assert all(isinstance(caught.value, kind) for kind in twins)
