"""Turing, and GPUs whose summation orders are not known. Each is imitated on the device under test."""

import logging

import pytest
import torch
import triton
from support import DEVICE, FP32, KINDS, TOKENS, affine, assert_same_bits, check, cuda_arithmetic, rand
from triton.backends.compiler import GPUTarget

import fusenorm
from fusenorm import Norm, reference
from fusenorm.bench.case import Maker
from fusenorm.bench.cases import CASES
from fusenorm.dispatch import selfcheck
from fusenorm.eager import aten
from fusenorm.runtime import device, launch

L = TOKENS


@pytest.fixture
def inexact():
    fusenorm.configure(exact=False)
    yield
    fusenorm.configure(exact=True)


@pytest.mark.parametrize(
    ("kind", "hip", "capability", "expected"),
    [
        ("cuda", None, (9, 0), (False, False, True, False)),
        ("cuda", None, (7, 5), (False, False, False, True)),
        ("cuda", None, (8, 6), (False, False, True, True)),
        ("cuda", None, (12, 0), (False, False, True, True)),
        ("cuda", "7.0", (9, 5), (False, True, True, True)),
        ("xpu", None, None, (False, True, True, True)),
        ("mps", None, None, (True, False, True, False)),
        ("cpu", None, None, (True, False, True, False)),
    ],
    ids=["hopper", "turing", "ampere", "blackwell", "amd", "xpu", "mps", "cpu"],
)
def test_the_facts_of_each_device(kind, hip, capability, expected, plain_cpu, monkeypatch):
    monkeypatch.setattr(triton, "__version__", "3.6.0")
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: None if kind == "cpu" else torch.device(kind))
    facts = device.facts(torch.device(kind))
    assert (bool(facts.no_kernels), bool(facts.unknown_order), facts.packed_bf16, facts.untested) == expected


def test_with_an_unknown_order_weight_norm_is_pytorchs(imitate):
    imitate(unknown_order="not known here")
    check("weight_norm", rand(4, 8), rand(4, 1), path="torch")


@pytest.mark.parametrize("kind", KINDS)
def test_exact_false_allows_the_kernel_and_is_as_close_to_fp64(kind, imitate, inexact):
    """With no GPU, eager really does sum in another order."""
    imitate(unknown_order="not known here")
    x, scale, norm = rand(32, 1536), rand(1536), affine(kind, 1536)
    with fusenorm.trace() as calls:
        got = fusenorm.norm_modulate(x, norm, scale=scale)
        fusenorm.weight_norm(x[:2], x[:2, :1])
    assert [(call.path, call.reason[:11]) for call in calls] == [("kernel", "exact=False")] * 2
    wide = Norm(kind, norm.weight.double(), None if norm.bias is None else norm.bias.double())
    exact, eager = reference.norm_modulate(x.double(), wide, scale=scale), reference.norm_modulate(x, norm, scale=scale)
    assert (got - exact).norm() <= 1.001 * (eager - exact).norm()

    fusenorm.configure(exact=True)
    check("norm_modulate", x, norm, scale=scale, path="split")


def test_configure_takes_only_a_bool():
    with pytest.raises(TypeError, match="exact must be True or False"):
        fusenorm.configure(exact="no")


@pytest.mark.parametrize("dim", [0, 1])
def test_another_weight_norm_in_pytorch_leads_to_the_torch_path(dim, imitate, monkeypatch):
    imitate(interpreted=False)
    interface = aten.weight_norm_interface

    def backwards(v, g, dim):
        w, norms = interface(v.flip(1 - dim), g, dim)
        return w.flip(1 - dim), norms

    monkeypatch.setattr(aten, "weight_norm_interface", backwards)
    with pytest.warns(UserWarning, match="weight norm of the .* dimension differs"):
        check("weight_norm", rand(8, 8), rand(1, 8) if dim else rand(8, 1), dim, path="torch")


@pytest.mark.gpu
def test_tritons_public_launcher_which_other_back_ends_take(fresh, monkeypatch):
    monkeypatch.setattr(launch, "_compiled", {})
    check("gated_add", rand(L, 64), rand(L, 64))
    assert {compiled.fusenorm_direct for compiled in launch._compiled.values()} == {True}
    monkeypatch.setattr(launch, "_compiled", {})
    monkeypatch.setattr(launch, "load_directly", lambda compiled, types: compiled.no_such_name)
    check("add_norm_modulate", rand(L, 64), rand(L, 64), Norm("layer"), gate=rand(64))
    check("norm_rope", rand(1, L, 2, 64), rand(L, 1, 32), rand(L, 1, 32), interleaved=True, norm=affine("rms", 64))
    check("weight_norm", rand(2, 2**20), rand(2, 1))
    assert not any(compiled.fusenorm_direct for compiled in launch._compiled.values())


@pytest.mark.gpu
def test_each_compile_is_logged_with_its_duration(fresh, monkeypatch, caplog):
    monkeypatch.setattr(launch, "_compiled", {})
    with caplog.at_level(logging.INFO, "fusenorm"):
        for rows in (17, 18, 19):
            check("gated_add", rand(rows, 64), rand(rows, 64))
    (message,) = (record.getMessage() for record in caplog.records if record.name == "fusenorm")
    assert message.startswith("compiled a row kernel") and message.endswith(" s")


@pytest.fixture
def turing(imitate, monkeypatch):
    """Switches to the kernels' sm75 code. The driver builds their PTX for the GPU at hand."""
    compile_variant = launch.compile_variant

    def for_turing(variant):
        compiled = compile_variant(variant, GPUTarget("cuda", 75, 32))
        assert ".target sm_75" in compiled.asm["ptx"]
        compiled.kernel = compiled.asm["ptx"].encode() + b"\0"
        return compiled

    def switch():
        imitate(packed_bf16=False, untested=True)
        monkeypatch.setattr(launch, "compile_variant", for_turing)
        monkeypatch.setattr(launch, "_compiled", {})
        monkeypatch.setattr(selfcheck, "_verdicts", {})

    return switch


@pytest.mark.gpu
@pytest.mark.parametrize(
    "case", [c for c in CASES if not any(n in c.name for n in ("118800", "x 5120", "11949"))], ids=lambda c: c.name
)
def test_turings_code_gives_the_same_bits(case, turing):
    def results():
        with fusenorm.trace() as calls:
            got = case.fused(**case.make(Maker("cuda")))
        assert [call.path for call in calls] == ["kernel"]
        return got if isinstance(got, tuple) else (got,)

    native = results()
    turing()
    for got, want in zip(results(), native, strict=True):
        assert_same_bits(got, want)
    assert launch._compiled
    torch.cuda.empty_cache()


@pytest.mark.gpu
def test_turings_code_rounds_every_bf16_value_as_pytorch_does(turing):
    turing()
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16, device=DEVICE).view(torch.bfloat16)
    residual, x, gate = (torch.stack([every[torch.randperm(2**16)] for _ in range(16)]) for _ in range(3))
    with cuda_arithmetic():
        check("add_norm_modulate", residual, x, None, gate=gate, scale=x, shift=gate)
        check("gated_add", residual, x, gate.to(FP32))
