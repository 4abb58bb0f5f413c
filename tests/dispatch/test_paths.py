"""Which path runs, what `trace` says about it, and that the result is the same on each."""

import os
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import BF16, DEVICE, FP32, GPU, KINDS, TOKENS, affine, assert_same_bits, check, rand
from torch.autograd import forward_ad

import fusenorm
from fusenorm import Norm, reference
from fusenorm.dispatch import core, exactness
from fusenorm.runtime import device, launch

L = TOKENS


def check_all(norm, width, path, dtype=BF16, **options):
    """The three operations that have a norm."""
    residual, x = rand(2, 2, L, width, dtype=dtype)
    tables = {"scale": (rand(width, dtype=FP32), rand(2, 1, width)), "shift": rand(width, dtype=dtype)}
    check("norm_modulate", x, norm, path=path, **options)
    check("norm_modulate", x, norm, path=path, scale_offset=0.5, **tables, **options)
    check("add_norm_modulate", residual, x, norm, gate=rand(width), path=path, **tables, **options)
    check("norm_rope", x[:, :, None], rand(L, 1, 3), rand(L, 1, 3), interleaved=False, norm=norm, path=path)


def reason(function, *args, **kwargs):
    with fusenorm.trace() as calls:
        function(*args, **kwargs)
    return calls[0].reason


@pytest.mark.parametrize("rounding", ["eager", "once"])
@pytest.mark.parametrize("upcast", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_an_odd_width_takes_the_split_path(kind, upcast, rounding):
    check_all(affine(kind, 130, upcast=upcast), 130, "split", rounding=rounding)
    assert "width 130" in reason(fusenorm.norm_modulate, rand(L, 130), Norm(kind))


@pytest.mark.parametrize("width", [65535, 131072])
def test_the_split_path_has_no_widest_row(width):
    check("add_norm_modulate", rand(1, width), rand(1, width), Norm("rms_unfused"), scale=rand(width), path="split")


def test_other_norms_that_take_the_split_path():
    check_all(Norm("layer", None, rand(64)), 64, "split")
    check_all(Norm("layer", rand(65)[1:]), 64, "split")
    check("norm_modulate", rand(L, 4, 64), Norm("rms_unfused", rand(4, 64)), path="split")
    check("norm_modulate", rand(2, 3, 2, 64).to(memory_format=torch.channels_last), Norm("rms"), path="split")
    check("norm_modulate", rand(L, 64), Norm("layer"), scale=rand(2, 1, 64), path="split")
    check("add_norm_modulate", rand(L, 64), rand(L, 64), None, scale=rand(2, 1, 64), path="split")


def test_layouts_that_change_pytorchs_code_without_looking_it():
    check("norm_modulate", rand(2, 4, 128, 1).permute(0, 3, 1, 2), Norm("rms"), path="split")
    check("norm_modulate", rand(16).as_strided((1, 3, 8), (2, 0, 2)), Norm("rms_unfused"), path="split")
    x = rand(512).as_strided((3, 3, 1, 8), (1, 3, 144, 18))
    check("add_norm_modulate", rand(3, 1, 1, 8), x, Norm("rms"), path="split")


def test_an_rms_module_under_autocast_is_called(monkeypatch):
    norm, x = Norm.from_module(torch.nn.RMSNorm(64, device=DEVICE).requires_grad_(False)), rand(L, 64)
    check("norm_modulate", x, norm, scale=x)
    monkeypatch.setattr(torch.cuda.amp.common, "amp_definitely_not_available", lambda: False)
    with torch.autocast("cuda", torch.float16):
        check("norm_modulate", x, norm, scale=x, path="split")


@pytest.mark.parametrize("dtype", [BF16, torch.float64], ids=["kernel", "torch"])
def test_results_share_no_memory(dtype):
    x, path = rand(L, 64, dtype=dtype), "kernel" if dtype == BF16 else "torch"
    results = check("norm_modulate", x, None, path=path), *check("add_norm_modulate", x, x, None, path=path)
    assert len({t.data_ptr() for t in (x, *results)}) == 4


def test_the_split_path_fuses_the_work_around_the_norm(fresh):
    tables = {
        "gate": rand(1, 2, 130),
        "scale": rand(1, 2, 130),
        "index": torch.ones(1, L, dtype=torch.int32, device=DEVICE),
    }
    check("add_norm_modulate", rand(1, L, 130), rand(1, L, 130), Norm("layer"), **tables, path="split")
    planned = {(plan.call.op, plan.call.path) for plan in core._plans.values()}
    assert planned == {("add_norm_modulate", "split"), ("gated_add", "kernel"), ("norm_modulate", "kernel")}


def test_a_gpu_of_unknown_order_takes_the_split_path(fresh, monkeypatch):
    monkeypatch.setattr(exactness, "facts", lambda _: device.Facts(unknown_order="not known here"))
    check_all(affine("layer", 64), 64, "split")
    check("gated_add", rand(L, 64), rand(L, 64))


def test_fp64_takes_the_torch_path():
    check_all(affine("layer", 64, torch.float64), 64, "torch", dtype=torch.float64)
    assert reason(fusenorm.gated_add, rand(8), rand(8, dtype=torch.float64)) == "x is torch.float64"


def test_the_switch_is_read_on_every_call(monkeypatch):
    for value, path in (("", "kernel"), ("1", "torch"), ("0", "kernel")):
        monkeypatch.setenv("FUSENORM_DISABLE", value)
        check_all(Norm("rms"), 64, path)


def test_a_cpu_takes_the_torch_path(plain_cpu):
    x = rand(L, 64).cpu()
    check("norm_modulate", x, Norm("layer"), scale=x[0], out=x.clone(), path="torch")
    assert reason(fusenorm.gated_add, x, x) == "the tensors are on cpu"


def test_meta_tensors():
    x = torch.empty(2, 64, device="meta")
    assert fusenorm.norm_modulate(x, Norm("layer"), shift=x[0], out=torch.empty_like(x)).shape == (2, 64)


@pytest.mark.parametrize("shape", [(0, 7168), (2, 0, 64), (3, 0)], ids=str)
def test_empty_input(shape):
    for kind in KINDS:
        check("add_norm_modulate", rand(*shape), rand(*shape), Norm(kind), scale=rand(shape[-1]), path="torch")
    check("norm_rope", rand(2, 0, 3, 8), rand(0, 1, 4), rand(0, 1, 4), interleaved=True, path="torch")
    nobody = torch.zeros(0, 3, dtype=torch.long, device=DEVICE)
    check("gated_add", rand(0, 3, 8), rand(0, 3, 8), rand(1, 2, 8), index=nobody, path="torch")
    check("gated_add", rand(8), rand(8))


def test_operands_whose_memory_does_not_say_what_they_mean():
    x, z = rand(L, 64, dtype=FP32), torch.complex(*rand(2, 64, dtype=FP32))
    check("gated_add", x, x, z.imag)
    check("gated_add", x, x, z.conj().imag, path="torch")
    check("gated_add", x.bfloat16(), x.bfloat16(), rand(dtype=FP32), path="torch")
    check("gated_add", x.bfloat16(), x.bfloat16(), torch.tensor(0.3), path="torch")

    class Subclass(torch.Tensor):
        pass

    check("gated_add", x, x.as_subclass(Subclass), path="torch")


@pytest.mark.parametrize("needy", range(7))
def test_input_that_needs_a_gradient_keeps_it(needy):
    tensors = [rand(2, 1, 64, dtype=FP32) for _ in range(5)] + [rand(64, dtype=FP32), rand(2, 1, 16, dtype=FP32)]
    tensors[needy].requires_grad_()
    residual, x, gate, table, temb, weight, cos = tensors

    def gradient(ops):
        y, h = ops.add_norm_modulate(residual, x, Norm("layer", weight), gate=gate, scale=(table, temb))
        y = ops.norm_rope(ops.gated_add(h, y)[None], cos, cos, interleaved=True)
        return torch.autograd.grad(y.square().sum(), tensors[needy])[0]

    with fusenorm.trace() as calls:
        got = gradient(fusenorm)
    assert [call.path for call in calls[:3]] == ["kernel"] * 3
    torch.testing.assert_close(got, gradient(reference), rtol=1e-4, atol=1e-4)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            check("add_norm_modulate", residual, x, Norm("layer", weight), gate=gate, scale=(table, temb))


def test_transforms_and_jit_trace_see_the_reference():
    def function(x):
        return fusenorm.norm_modulate(x, Norm("rms_unfused"), scale=x)

    def expected(x):
        return reference.norm_modulate(x, Norm("rms_unfused"), scale=x)

    x, other = rand(2, 3, 64, dtype=FP32)
    function(x)  # leaves a plan for the kernel path
    with fusenorm.trace() as calls:
        torch.testing.assert_close(torch.vmap(function)(x), expected(x))
        if jit := hasattr(torch.jit, "trace"):  # torch 2.16 has none
            assert_same_bits(torch.jit.trace(function, x, check_trace=False)(other), expected(other))
        with forward_ad.dual_level():
            dual = forward_ad.make_dual(x, other)
            assert_same_bits(*(forward_ad.unpack_dual(f(dual)).tangent for f in (function, expected)))
    assert [call.path for call in calls] == ["torch"] * (2 + jit)


def test_the_sign_of_a_zero_offset_counts():
    dtype, path = (BF16, "kernel") if GPU else (torch.float64, "torch")  # the interpreter drops an argument's sign
    x, scale = rand(L, 8, dtype=dtype), torch.full((8,), -0.0, dtype=dtype, device=DEVICE)
    for offset in (0.0, -0.0, 0, -0.0):
        check("norm_modulate", x, None, scale=scale, scale_offset=offset, path=path)


def test_traces_nest_and_end():
    x = rand(8)
    with fusenorm.trace() as outer:
        fusenorm.gated_add(x, x)
        with fusenorm.trace() as inner:
            fusenorm.norm_modulate(x, None)
    fusenorm.gated_add(x, x)
    assert [call.op for call in outer] == ["gated_add", "norm_modulate"]
    assert inner == outer[1:]


def test_the_first_call_from_eight_threads_at_once(fresh):
    inputs, norm = rand(8, L, 192), affine("layer", 192)
    with ThreadPoolExecutor(8) as pool:
        assert len(list(pool.map(lambda x: check("norm_modulate", x, norm), inputs))) == 8


def test_a_kernel_that_cannot_be_built_leaves_the_torch_path(fresh, monkeypatch):
    def refuse(*args):
        raise OSError("no C compiler")

    monkeypatch.setattr(launch, "facts", lambda _: device.Facts())
    monkeypatch.setattr(launch, "_compiled", {})
    monkeypatch.setattr(launch, "_compile_and_load", refuse)
    with pytest.warns(UserWarning, match="no C compiler"):
        check_all(Norm("rms"), 64, "torch")
        check_all(Norm("rms", upcast=True), 130, "split", rounding="once")
        x = rand(5, 8)
        check("gated_add", x, x, path="torch")
    operand = weakref.ref(x)
    del x
    assert operand() is None


def test_without_triton_or_diffusers():
    code = """if True:
        import sys, torch
        sys.modules["triton"] = sys.modules["diffusers"] = None
        import fusenorm
        assert "torch._dynamo" not in sys.modules and "sympy" not in sys.modules  # which take seconds to import
        x = torch.ones(2, 8, device="cuda" if torch.cuda.is_available() else "cpu")
        with fusenorm.trace() as calls:
            print(fusenorm.gated_add(x, x).sum().item(), calls[0].reason, fusenorm.patch(torch.nn.LayerNorm(8)).patched)
    """
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, env=environment)
    assert result.stdout == "32.0 Triton is not installed ['']\n", result.stderr


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
def test_autocast_changes_nothing(kind):
    with torch.autocast("cuda", BF16):
        check_all(affine(kind, 64), 64, "kernel")


@pytest.mark.gpu
def test_a_side_stream():
    x, stream = torch.zeros(L, 64, device=DEVICE), torch.cuda.Stream()
    check("gated_add", x, x)
    with torch.cuda.stream(stream), fusenorm.trace() as calls:
        torch.cuda._sleep(200_000_000)  # a launch on any other stream would run ahead of the fill
        y = fusenorm.gated_add(x.fill_(1), x)
    stream.synchronize()
    assert calls[0].path == "kernel"
    assert (y == 2).all()
