"""Weight norm in both directions, and its parametrization."""

import copy

import pytest
import torch
from huggingface_hub import hf_hub_download
from safetensors import safe_open
from support import (
    BF16,
    DEVICE,
    DTYPES,
    FP16,
    FP32,
    GPU,
    Always,
    assert_same_bits,
    check,
    cuda_arithmetic,
    rand,
    tensor,
)
from torch import nn

import fusenorm
from fusenorm import reference
from fusenorm.compat.flaggems import weight_norm_interface
from fusenorm.dispatch import core
from fusenorm.eager import aten
from fusenorm.ops.weight.launch import weight_launches
from fusenorm.ops.weight.operands import WeightOperands
from fusenorm.runtime import tuning


def gain_for(v, dim):
    return rand(*(n if d == dim % v.ndim else 1 for d, n in enumerate(v.shape)), dtype=v.dtype)


def both_ways(function, v, g, dim, w_grad):
    v, g = v.detach().requires_grad_(), g.detach().requires_grad_()
    with torch.autograd.set_multithreading_enabled(False):  # `trace` sees its own thread
        w = function(v, g, dim)
        return w.detach(), *torch.autograd.grad(w, (v, g), w_grad)


def check_both_ways(v, dim, g=None, w_grad=None):
    """The weight and both gradients have PyTorch's bits, and came from kernels."""
    g = gain_for(v, dim) if g is None else g
    w_grad = rand(*v.shape, dtype=v.dtype) if w_grad is None else w_grad
    if GPU:
        want = both_ways(torch._weight_norm, v, g, dim, w_grad)
    else:
        with cuda_arithmetic():
            w, norms = aten.weight_norm_interface(v, g, dim)
            want = w, *aten.weight_norm_backward(w_grad, v, g, norms, dim)
    incoming = w_grad.clone()
    with fusenorm.trace() as calls:
        got = both_ways(fusenorm.weight_norm, v, g, dim, w_grad)
    assert [(call.op, call.path) for call in calls] == [("weight_norm", "kernel"), ("weight_norm_backward", "kernel")]
    for result, expected in zip((*got, w_grad), (*want, incoming), strict=True):
        assert_same_bits(result, expected)
    return got


def stages(v, dim):
    operands = WeightOperands(v, gain_for(v, dim))
    return [launch.arguments[-1].stage for launch in weight_launches(operands, dim != 0).launches]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("last", [False, True], ids=["first", "last"])
@pytest.mark.parametrize("shape", [(64, 1, 7), (5, 300), (9, 8, 3, 24), (130, 20)], ids=str)
def test_small_weights(shape, last, dtype):
    check_both_ways(rand(*shape, dtype=dtype), len(shape) - 1 if last else 0)


@pytest.mark.parametrize(
    ("shape", "dim", "expected"),
    [
        ((7,), 0, ["whole"]),
        ((1, 1), 1, ["whole"]),
        ((3, 512, 7), 0, ["whole"]),
        ((2, 8192), 0, ["whole"]),
        ((2, 20001), 0, ["whole"]),
        ((2, 32769), 0, ["sum", "scale"]),
        pytest.param((1, 70001), 0, ["sum", "scale"], marks=pytest.mark.whole_matrix),
        pytest.param((3, 40000), 0, ["sum", "scale"], marks=pytest.mark.whole_matrix),
        ((1000, 9), 1, ["whole"]),
        ((5001, 1), 1, ["sum", "scale"]),
        pytest.param((70001, 1), 1, ["sum", "scale"], marks=pytest.mark.whole_matrix),
        ((50, 101, 3), 2, ["sum", "scale"]),
        ((1100, 40), 1, ["sum", "scale"]),
    ],
    ids=str,
)
def test_rows_too_long_for_one_program_are_shared_out(shape, dim, expected):
    v = rand(*shape, dtype=FP32)
    assert stages(v, dim) == expected
    check_both_ways(v, dim)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [FP32, BF16], ids=str)
@pytest.mark.parametrize(
    ("shape", "dim"),
    [
        ((4096, 4096), 0), ((4096, 4096), 1), ((1024, 64, 128), 2), ((512, 512, 7), 0), ((1025, 1027), 1),
        ((300, 70000), 0), ((70000, 3), 0), ((3, 70000), 1), ((2, 3000001), 0),
    ],
    ids=str,
)  # fmt: skip
def test_large_weights(shape, dim, dtype):
    check_both_ways(rand(*shape, dtype=dtype), dim)


@pytest.mark.parametrize("dim", [0, 2])
def test_each_operand_has_its_own_strides(dim):
    def wide(*shape):
        return rand(*shape, dtype=FP32)

    g = wide(*((12, 1, 1) if dim == 0 else (1, 1, 16)))
    g = g[::2] if dim == 0 else g[..., ::2]
    for v in (wide(8, 5, 6).permute(2, 1, 0), wide(6, 5, 16)[..., ::2], wide(241)[1:].view(6, 5, 8)):
        check_both_ways(v, dim, g, wide(6, 5, 9)[..., 1:])
    check_both_ways(wide(6, 5, 8), dim, g, wide(1).expand(6, 5, 8))


@pytest.mark.parametrize("dim", [0, 1])
def test_offsets_beyond_32_bits(dim):
    v = torch.empty(2**31 + 64, dtype=BF16, device=DEVICE).as_strided((3, 8), (2**30, 1))
    check_both_ways(v.copy_(rand(3, 8)), dim)


@pytest.mark.parametrize("dim", [0, 1])
def test_special_values(dim):
    v = rand(8, 8, dtype=FP32)
    v[0, 0], v[1], v[2], v[3, 3], v[4] = torch.nan, 0.0, 1e-40, torch.inf, 1e18
    v[5] *= 1e-20
    v[6, ::2] = -0.0
    check_both_ways(v.T.contiguous() if dim else v, dim)


def test_squares_do_not_overflow_16_bits():
    v, g = tensor([[60000, 60000]], FP16), tensor([[1000]], FP16)
    w, v_grad, g_grad = check_both_ways(v, 0, g, tensor([[1000, 0]], FP16))
    assert w.tolist() == [[707, 707]]
    assert v_grad[0].tolist() == pytest.approx([5.89, -5.89], abs=0.01)
    assert g_grad.item() == 707


@pytest.mark.parametrize("dim", [1, -1, -2, -3])
def test_other_dimensions_are_pytorchs(dim):
    v, w_grad = rand(2, 3, 4, 5, dtype=FP32)
    g = rand(dtype=FP32) if dim == -1 else gain_for(v, dim)
    with fusenorm.trace() as calls:
        got = both_ways(fusenorm.weight_norm, v, g, dim, w_grad)
    assert [call.path for call in calls] == ["torch"]
    summed = [d for d in range(3) if dim == -1 or d != dim % 3]
    want = both_ways(lambda v, g, _: g * v / v.square().sum(summed, True).sqrt(), v, g, dim, w_grad)
    torch.testing.assert_close(got, want)


@pytest.mark.parametrize(("shape", "dim"), [((1, 0), 0), ((0, 4), 0), ((0, 4), 1), ((4, 0), 1)], ids=str)
def test_empty_weights(shape, dim):
    v = rand(*shape)
    with fusenorm.trace() as calls:
        w, v_grad, g_grad = both_ways(fusenorm.weight_norm, v, gain_for(v, dim), dim, v)
    assert (calls[0].path, w.shape, v_grad.shape) == ("torch", shape, shape)
    assert not g_grad.any()
    check("weight_norm", rand(2, 8), rand(2, 1))


def test_fp64_takes_the_torch_path():
    v = rand(3, 4, dtype=torch.float64).requires_grad_()
    given = v, gain_for(v, 0), 0, rand(3, 4, dtype=torch.float64)
    with fusenorm.trace() as calls:
        got = both_ways(fusenorm.weight_norm, *given)
    assert [call.path for call in calls] == ["torch"]
    assert all(map(torch.equal, got, both_ways(torch._weight_norm, *given)))


@pytest.mark.parametrize("dim", [0, 1])
def test_double_backward_is_pytorchs(dim):
    def penalty_gradient(function, path):
        v = start.clone().requires_grad_()
        with fusenorm.trace() as calls:
            w = function(v, v.sum(1 - dim, keepdim=True), dim)
        assert [call.path for call in calls] == path
        (v_grad,) = torch.autograd.grad(w.pow(3).sum(), v, create_graph=True)
        return torch.autograd.grad(v_grad.square().sum(), v)

    start = rand(4, 6, dtype=FP32)
    got, want = penalty_gradient(fusenorm.weight_norm, ["kernel"]), penalty_gradient(torch._weight_norm, [])
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("dim", [0, 1, 2])
def test_a_flat_g_means_the_same_everywhere(dim):
    v, g = rand(3, 3, 3, dtype=FP32).requires_grad_(), rand(3, dtype=FP32).requires_grad_()
    want = (v.movedim(dim, -1) * g / v.movedim(dim, 0).flatten(1).norm(dim=1)).movedim(-1, dim)
    want = want, *torch.autograd.grad(want.sum(), (v, g))
    interface = torch.compile(lambda *a: weight_norm_interface(*a)[0], fullgraph=True, backend="aot_eager")
    with fusenorm.trace() as calls:
        results = [function(v, g, dim) for function in (fusenorm.weight_norm, reference.weight_norm, interface)]
    assert [call.path for call in calls] == ["torch" if dim == 1 else "kernel", "kernel"]
    for w, create_graph in zip(results, (True, True, False), strict=True):
        torch.testing.assert_close((w, *torch.autograd.grad(w.sum(), (v, g), create_graph=create_graph)), want)


def test_a_weight_that_changed_before_the_backward_is_an_error():
    v, g = rand(4, 6), rand(4, 1).requires_grad_()
    w = fusenorm.weight_norm(v, g)
    v.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        w.sum().backward()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"g": lambda: rand(5, 1)}, ValueError, r"g of shape \[5, 1\].*v of shape \[4, 6\]"),
        ({"g": lambda: rand(4, 1, dtype=FP32)}, TypeError, "g is torch.float32, but v of torch.bfloat16"),
        ({"g": lambda: rand(4, 1).to("meta")}, ValueError, "g is on meta"),
        ({"g": lambda: 1.0}, TypeError, "g must be a tensor"),
        ({"v": lambda: rand(4, 6).long()}, TypeError, "v must be a floating-point"),
        ({"dim": lambda: 2}, ValueError, "dim=2 is not a dimension of v"),
        ({"dim": lambda: None}, TypeError, "dim must be an integer"),
    ],
)
def test_bad_operands_are_named(change, error, message):
    with pytest.raises(error, match=message):
        fusenorm.weight_norm(**{"v": rand(4, 6), "g": rand(4, 1)} | {name: make() for name, make in change.items()})


@pytest.mark.parametrize(("dim", "path"), [(0, "kernel"), (2, "kernel"), (1, "torch"), (None, "torch")])
def test_the_parametrization_swaps_state_dicts_with_pytorchs(dim, path):
    ours, theirs, ours_again = (
        apply(nn.Conv1d(4, 6, 3, device=DEVICE), dim=dim)
        for apply in (fusenorm.nn.weight_norm, nn.utils.parametrizations.weight_norm, fusenorm.nn.weight_norm)
    )
    theirs.load_state_dict(ours.state_dict())
    ours_again.load_state_dict(theirs.state_dict())
    with torch.no_grad(), cuda_arithmetic(), fusenorm.trace() as calls:
        for module in (ours, ours_again, copy.deepcopy(ours)):
            assert_same_bits(module.weight, theirs.weight)
    assert [call.path for call in calls] == [path] * 3

    x = rand(2, 4, 9, dtype=FP32)
    torch.testing.assert_close(*(torch.autograd.grad(m(x).square().sum(), [*m.parameters()]) for m in (ours, theirs)))
    weight = ours.weight.detach()
    nn.utils.parametrize.remove_parametrizations(ours, "weight")
    assert_same_bits(ours.weight, weight)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_the_parametrization_loads_the_older_state_dict():
    old = nn.utils.weight_norm(nn.Linear(8, 4, device=DEVICE))
    ours = fusenorm.nn.weight_norm(nn.Linear(8, 4, device=DEVICE))
    ours.load_state_dict(old.state_dict())
    with fusenorm.trace() as calls:
        torch.testing.assert_close(ours.weight, old.weight)
    assert calls[0].path == "kernel"


def test_plans_for_training_and_inference_are_kept_apart(fresh):
    v, g = rand(4, 8).requires_grad_(), rand(4, 1)
    for _ in range(2):
        with torch.no_grad():
            assert not fusenorm.weight_norm(v, g).requires_grad
        assert fusenorm.weight_norm(v, g).requires_grad
    assert [plan.call.path for plan in core._plans.values()] == ["kernel"] * 2


def test_the_positional_convolution_of_wav2vec2():
    """The weights are Meta's facebook/wav2vec2-base-960h (Apache-2.0)."""
    with safe_open(hf_hub_download("facebook/wav2vec2-base-960h", "model.safetensors"), "pt") as file:
        v, g = (file.get_tensor(f"wav2vec2.encoder.pos_conv_embed.conv.weight_{part}").to(DEVICE) for part in "vg")
    assert v.shape == (768, 48, 128)
    v = v if GPU else v[:24]  # the interpreter takes a minute over all the filters
    w_grad = rand(*v.shape, dtype=FP32)
    # The interpreter's time goes by the number of programs, so it gets wider ones.
    with tuning.trying({} if GPU else Always(128, 4)):
        got, want = check_both_ways(v, 2, g, w_grad), both_ways(torch._weight_norm, v, g, 2, w_grad)
    for result, expected in zip(got, want, strict=True):  # a CPU sums in another order
        torch.testing.assert_close(result, expected, rtol=1e-4, atol=1e-4 * expected.abs().max().item())
