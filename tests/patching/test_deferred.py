"""Code that runs in a scope computes what it does outside one, whatever it does with its tensors."""

import pytest
import torch
import torch.nn.functional as F
from support import BF16, DEVICE, FP16, FP32, GPU, as_tuple, assert_same_bits, cuda_arithmetic, rand

import fusenorm
from fusenorm.ops.convolution import launch, plan, trial
from fusenorm.patching.deferred.scope import OPEN, run_deferred
from fusenorm.patching.deferred.tensor import Deferred


def check(program, *inputs):
    """`program` gets a deferred feature map, a convolution, and copies of the inputs. Returns the trace."""
    x, weight, bias = rand(2, 8, 3, 4, 6), rand(8, 8, 3, 3, 3) / 16, rand(8)

    def run(x, *inputs):
        return program(F.conv3d(x, weight, bias, 1, 1), lambda t: F.conv3d(t, weight, bias), *inputs)

    with torch.no_grad(), cuda_arithmetic():
        want = run(x, *(t.clone() for t in inputs))
        with fusenorm.trace() as calls:
            got = run_deferred(run, x.device, (x, *(t.clone() for t in inputs)), {})
    for result, expected in zip(as_tuple(got), as_tuple(want), strict=True):
        assert (type(result), result.stride()) == (torch.Tensor, expected.stride())
        assert_same_bits(result, expected)
    assert any(call.path == "kernel" for call in calls)
    return [call.op for call in calls if call.op != "convolution"]


FUSED = {
    "zeros": lambda h, conv: conv(F.pad(F.silu(h), (1, 1, 2, 0, 2, 0))),
    "replicated": lambda h, conv: conv(F.pad(F.silu(h), (1, 2, 1, 1, 2, 0), "replicate")),
    "reflected": lambda h, conv: conv(F.pad(F.silu(h), (2, 1, 0, 3, 1, 1), "reflect")),
    "one frame": lambda h, conv: conv(F.pad(h[:, :, :1], (1, 1, 1, 1, 2, 0))),
    "upsampled": lambda h, conv: conv(F.interpolate((h + h).float(), scale_factor=(1, 2, 4)).to(BF16)),
    "a norm": lambda h, conv: conv(F.silu(F.normalize((h + h).float(), dim=1).to(BF16) * 3 + 0.0)),
    "a rounded norm": lambda h, conv: conv(F.silu(F.normalize(h + h, dim=1) * 3 + 0)),
    "in place": lambda h, conv: conv(F.dropout(F.silu(rms(h, 1), inplace=True), training=False, inplace=True)),
    "moved nowhere": lambda h, conv: conv(F.silu(h.to(device=h.device))),
    "a norm over the last": lambda h, conv: conv(rms(h.movedim(1, -1), -1).movedim(-1, 1)),
}


def rms(x, dim):
    return (x * torch.rsqrt(x.to(FP32).pow(2).mean(dim, keepdim=True) + 1e-6)).to(x.dtype)


@pytest.mark.parametrize("name", FUSED)
def test_the_work_between_two_convolutions_is_one_pass(name):
    """The other two passes lay out the input and the result."""
    assert len(check(FUSED[name])) <= 3


OTHERS = {
    "circular": lambda h, conv: conv(F.pad(h, (1, 1, 1, 1, 1, 1), "circular")),
    "padded with ones": lambda h, conv: conv(F.pad(h, (1, 1), value=1)),
    "padded with negative zeros": lambda h, conv: F.pad(h, (1, 1), value=-0.0),
    "cropped": lambda h, conv: F.pad(h, (-1, 1)),
    "tripled": lambda h, conv: F.interpolate(h, scale_factor=3),
    "almost doubled": lambda h, conv: F.interpolate(h, scale_factor=(1, 1, 2.15)),
    "trilinear": lambda h, conv: F.interpolate(h, scale_factor=2, mode="trilinear"),
    "indexed": lambda h, conv: (h[1], h[True], h[:, [1, 0]], h[:, (1, 0)], h[..., ::2], h[:, :, :0]),
    "repeated": lambda h, conv: (h.repeat(1, 1, 2, 1, 1), h[:, :, :1].repeat(1, 1, 2, 1, 1)),
    "joined": lambda h, conv: (torch.cat([h, F.silu(h)], 1), torch.cat([h, h.float()], -1), torch.stack([h, h])),
    "alpha": lambda h, conv: h.add(h, alpha=2),
    "wider": lambda h, conv: (h + h.float(), h * h.float()[:1, :, :1, :1, :1], h.half(), h.double()),
    "broadcast": lambda h, conv: (h[:, :1] + h, h + h[:1], h * h, 2 - h, h / 3),
    "a statistic alone": lambda h, conv: (h**2, h.pow(2).mean(1, keepdim=True) + 1, (h**2).mean(1, True) * 2),
    "another's statistic": lambda h, conv: (h + 1) * torch.rsqrt(h.float().pow(2).mean(1, True) + 1e-6),
    "a narrow rsqrt": lambda h, conv: h * torch.rsqrt(h.pow(2).mean(1, True) + 1e-6),
    "a norm left in fp32": lambda h, conv: F.normalize(h.float(), dim=1),
    "a norm used twice": lambda h, conv: (y := F.group_norm(h, 2), conv(F.silu(y)), y + h),
    "an addend used again": lambda h, conv: (conv(rms(h + F.silu(h), 1)), h, conv(rms(h + h, 1))),
    "the bits": lambda h, conv: h.view(torch.int16).float(),
    "questions": lambda h, conv: torch.tensor([*h.stride(), h.size(-1), h.is_contiguous(), h[1:].storage_offset()]),
}


@pytest.mark.parametrize("name", OTHERS)
def test_other_calls_get_eagers_tensors(name):
    check(OTHERS[name])


def through_a_view(h, conv, other):
    h[:, :2] *= 2
    return h


def after_a_view_was_taken(h, conv, other):
    view = h[:, :, 1:]
    h += 1
    return view


def after_a_clone(h, conv, other):
    clone, later = h.clone(), F.silu(h)
    F.silu(h, inplace=True)
    return clone, later, h


def in_place_with_aliases(h, conv, other):
    view = (base := h + h)[:, :2]
    F.silu(view, inplace=True)
    later = (again := F.silu(h))[:, :2]
    F.silu(again, inplace=True)
    clone = F.silu((kept := F.silu(h)).clone(), inplace=True)
    return base, later, kept, clone


def between_two_uses(h, conv, other):
    h += 1
    first = conv(torch.cat([h, h], 2)), conv(h)
    h += 1
    return *first, torch.cat([h, h], 2)


def to_an_operand(h, conv, other):
    later = h + other
    other.view(-1).zero_()
    return later


def by_out(h, conv, other):
    later = F.pad(other, (1, 1)), h + other
    torch.neg(other, out=other)
    return later


@pytest.mark.parametrize(
    "program",
    [
        through_a_view,
        after_a_view_was_taken,
        after_a_clone,
        in_place_with_aliases,
        between_two_uses,
        to_an_operand,
        by_out,
    ],
)
def test_a_write_is_seen_by_views_and_not_by_earlier_results(program):
    check(program, rand(2, 8, 3, 4, 6))


def test_a_tensor_that_outlives_the_scope_keeps_its_values_and_little_memory():
    kept, x, weight = [], rand(1, 8, 6, 4, 4), rand(8, 8, 3, 3, 3)

    def program(x):
        kept.extend([F.pad(x, (1, 1)), (y := F.silu(F.group_norm(x, 2)))[:, :, -2:].clone()])
        return F.conv3d(y, weight)

    with cuda_arithmetic():
        program(x)
        run_deferred(program, x.device, (x,), {})
    x.zero_()
    assert [type(t) for t in kept[2:]] == [Deferred] * 2
    assert kept[3].value.stored().t.untyped_storage().nbytes() == kept[1].nbytes
    for got, want in zip(kept[2:], kept[:2], strict=True):
        assert_same_bits(got + 0, want + 0)


def test_a_kept_slice_holds_no_more_than_its_base_would_and_stays_deferred():
    kept, held, x, weight = [], [], rand(1, 8, 2, 4, 4), rand(8, 8, 3, 3, 3)

    def program(x):
        for _ in range(2):
            x = F.silu(F.group_norm(x, 2))
            kept.append(x[:, :, -2:])
            x = F.conv3d(F.pad(x, (0, 0, 0, 0, 2, 0)), weight, padding=(0, 1, 1))
        if type(first := kept[-2]) is Deferred:
            held.append(first.value.work)
        return x

    with cuda_arithmetic(), fusenorm.trace() as calls:
        assert_same_bits(run_deferred(program, x.device, (x,), {}), program(x))
    assert [call.path for call in calls if call.op == "group_norm"] == ["kernel"] * 2
    assert [type(t) for t in kept[:2]] == [Deferred] * 2 and held[0].t.untyped_storage().nbytes() == x.nbytes
    for got, want in zip(kept[:2], kept[2:], strict=True):
        assert_same_bits(got + 0, want + 0)
        assert got.stride() == want.stride()


@pytest.mark.parametrize("other", [lambda y: y, lambda y: y[:, :, :2]], ids=["its base", "another slice"])
def test_a_kept_slice_still_shares_its_memory_with_what_else_is_kept(other):
    kept, x = [], rand(1, 8, 3, 4, 4)
    with cuda_arithmetic(), fusenorm.trace() as calls:
        run_deferred(lambda x: kept.extend([(y := F.group_norm(x, 2))[:, :, 1:], other(y)]), x.device, (x,), {})
    assert {call.path for call in calls if call.op == "group_norm"} == {"kernel"}
    kept[0].fill_(7)
    assert (kept[1][:, :, 1] == 7).all() and not (kept[1][:, :, 0] == 7).any()


def test_two_kept_tensors_with_the_same_numbers_do_not_share_their_data():
    kept, x = [], rand(1, 8, 3, 4, 4)
    with cuda_arithmetic(), fusenorm.trace() as calls:
        run_deferred(lambda x: kept.extend([(y := F.group_norm(x, 2))[:, :, -3:], y.clone()]), x.device, (x,), {})
        assert {call.path for call in calls if call.op == "group_norm"} == {"kernel"}
        kept[0].as_subclass(torch.Tensor).zero_()
        assert_same_bits(kept[1] + 0, F.group_norm(x, 2) + 0)


def test_an_error_is_pytorchs_and_closes_the_scope():
    with pytest.raises(RuntimeError, match="must match"):
        check(lambda h, conv: h)
        run_deferred(lambda x: F.pad(x, (1, 1)) + x, torch.device(DEVICE, 0 if GPU else None), (rand(1, 2, 3, 4),), {})
    assert not OPEN


def test_a_spelling_with_another_order_is_refused(monkeypatch):
    """Reversing the channels changes the order of the sums and nothing else, which few bf16 results would show."""

    def in_fp32(x, weight, bias, geometry):
        y = F.unfold(x.float().flatten(2, 3), 1).mT.contiguous()[..., None, :] * weight.float().flatten(1)
        y = sum(y.unbind(-1)).mT.reshape(len(x), -1, *x.shape[2:]).to(x.dtype)
        return y if bias is None else y + bias.view(-1, 1, 1, 1)

    x, weight = rand(1, 64, 2, 4, 4), rand(8, 64, 1, 1, 1)
    monkeypatch.setattr(launch, "run_cudnn", in_fp32)
    monkeypatch.setattr(trial, "_milliseconds", lambda call, device: 0.0)  # or a busy GPU may refuse an equal one
    for flipped in (False, True):
        monkeypatch.setattr(plan, "_choices", {})
        spelled = lambda _, x, w, dims=[1] * flipped: in_fp32(x.flip(dims), w.flip(dims), None, None)  # noqa: E731
        monkeypatch.setattr(launch, "run_variant", spelled)
        with fusenorm.trace() as calls:
            got = run_deferred(F.conv3d, x.device, (x, weight), {})
        assert [call.op for call in calls if call.path != "kernel"] == ["convolution"] * flipped
        assert_same_bits(got, in_fp32(x, weight, None, None))


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize(
    ("channels", "filters", "kernel", "zero_frames"),
    [(16, 16, (3, 3, 3), 0), (8, 3, (3, 3, 3), 2), (16, 32, (3, 1, 1), 0), (2, 4, (1, 3, 3), 0)],
)
def test_another_order_of_taps_is_refused_with_few_channels(channels, filters, kernel, zero_frames, dtype, monkeypatch):
    """A tensor core adds 16 channels in one step, so two halves of them cancel exactly in any order of taps."""

    def tap_by_tap(x, weight, bias, geometry, order=list):
        x = F.pad(x, [n for n in reversed(geometry.padding) for _ in "ab"]).double()
        for dim, size in enumerate(weight.shape[2:], 2):
            x = x.unfold(dim, size, 1)
        terms = torch.einsum("bc...k,fck->kbf...", x.flatten(weight.ndim), weight.double().flatten(2))
        return sum(order(terms.float().unbind())).to(dtype)

    def program(x, weight):
        return F.conv3d(F.pad(x, (1, 1, 1, 1, zero_frames, 0)), weight)

    x, weight = rand(1, channels, 3 - zero_frames, 4, 6, dtype=dtype), rand(filters, channels, *kernel, dtype=dtype)
    monkeypatch.setattr("fusenorm.ops.convolution.trial._milliseconds", lambda *args: 0.0)  # the GPU may be busy
    for order in (list, reversed):
        monkeypatch.setattr(plan, "_choices", {})
        monkeypatch.setattr(
            launch,
            "run_cudnn",
            lambda x, w, *rest, own=order: tap_by_tap(x, w, *rest, list if w.is_contiguous() else own),
        )
        with fusenorm.trace() as calls:
            run_deferred(program, x.device, (x, weight), {})
        assert [call.op for call in calls if call.path != "kernel"] == ["convolution"] * (order is reversed)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize(("channels", "filters"), [(16, 16), (16, 8), (8, 8), (8, 3), (3, 16)])
@pytest.mark.parametrize("frames", [1, 2])
def test_a_small_convolution_that_passed_its_trial_equals_cudnn_on_many_inputs(frames, channels, filters, dtype):
    def program(x, weight):
        return F.conv3d(F.pad(x, (1, 1, 1, 1, 2, 0)), weight)

    for _ in range(300):
        x, weight = rand(1, channels, frames, 4, 6, dtype=dtype), rand(filters, channels, 3, 3, 3, dtype=dtype)
        with fusenorm.trace() as calls:
            got = run_deferred(program, x.device, (x, weight), {})
        assert "kernel" in [call.path for call in calls]
        assert_same_bits(got, program(x, weight))
        if any(call.op == "convolution" for call in calls):
            pytest.skip("no spelling passed the trial, so this was eager's own call")
        assert {call.path for call in calls} == {"kernel"}


@pytest.mark.gpu
def test_a_scope_can_be_captured_in_a_cuda_graph():
    x, weight = rand(1, 32, 16, 16), rand(32, 32, 3, 3)

    def program(x):
        return F.conv2d(F.silu(F.group_norm(F.conv2d(x, weight), 4)), weight)

    run_deferred(program, x.device, (x,), {})
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()), fusenorm.trace() as calls:
        got = run_deferred(program, x.device, (x,), {})
    x.normal_()
    graph.replay()
    assert ("group_norm", "kernel") in [(call.op, call.path) for call in calls]
    assert_same_bits(got, program(x))
