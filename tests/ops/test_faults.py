"""Faults that kernels of this kind are known for, in every operation and compat function, and on every path."""

import contextlib
import itertools
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import offline
import pytest
import torch
from calls import CALLS, FEATURE_CALLS, each
from gradients import check_gradients
from guarded import Guards
from support import (
    BF16,
    DEVICE,
    FP16,
    FP32,
    GPU,
    KINDS,
    Always,
    affine,
    as_tuple,
    assert_same_bits,
    check,
    check_contract,
    cuda_arithmetic,
    rand,
    tensor,
)

import fusenorm
from fusenorm import Norm, reference
from fusenorm.compat import fastvideo, flaggems, flashinfer_bench, sglang, wangp
from fusenorm.dispatch import core, exactness
from fusenorm.runtime import device, launch, tuning
from fusenorm.runtime.launch import variant_of

D = 48
IN_PLACE = [call for call in CALLS if call.in_place]

on_each_path = pytest.mark.parametrize(
    ("call", "path"),
    [
        pytest.param(call, path, id=f"{call.name}-{path}")
        for call in CALLS
        for path in sorted({"kernel", call.unknown_order, "torch"})
    ],
    indirect=["path"],
)


@pytest.fixture(params=["kernel", "split", "torch"])
def path(request, monkeypatch):
    """The path of an operation with a norm. No plan is left from earlier tests, so each call is a first one."""
    monkeypatch.setattr(core, "_plans", {})
    if request.param == "split":
        monkeypatch.setattr(exactness, "facts", lambda _: device.Facts(unknown_order="not known here"))
    elif request.param == "torch":
        monkeypatch.setenv("FUSENORM_DISABLE", "1")
    return request.param


def without_norm(path):
    return "kernel" if path == "split" else path


def on_cpu(*shape, dtype=BF16):
    return torch.zeros(shape, dtype=dtype)


def test_every_public_function_has_a_call():
    functions = [getattr(m, name) for m in (fastvideo, flaggems, flashinfer_bench, sglang, wangp) for name in m.__all__]
    functions += [getattr(fusenorm, name) for name in reference.__all__ if name.islower()]
    in_their_own_files = {fastvideo.fused_path_supported, fastvideo.fused_norm_mod_supported, fastvideo.fused_norm_mod}
    in_their_own_files |= {wangp.mean_square_scale_, wangp.square_div_}
    assert set(functions) - {call.function for call in CALLS + FEATURE_CALLS} == in_their_own_files


def normalised(values, norm, path):
    """norm(values), from each operation that has a norm."""
    heads, angles = values.view(1, 1, 1, -1), {"cos": tensor([1]), "sin": tensor([0]), "interleaved": True}
    yield check("norm_modulate", values, norm, path=path)
    yield check("add_norm_modulate", values, 0 * values, norm, path=path)[0]
    yield check("norm_rope", heads, norm=norm, path=path, **angles).flatten()


def test_padding_stays_out_of_the_variance(path):
    for repeats, taken in ((1, "split" if path == "kernel" else path), (4, path)):  # the kernel needs 4 to divide
        for y in normalised(tensor([1, 2, 3] * repeats), Norm("layer", eps=0), taken):
            assert y.tolist() == pytest.approx([-1.2247, 0, 1.2247] * repeats, abs=1e-4)


@pytest.mark.parametrize("kind", ["rms", "rms_unfused"])
class TestKnownValues:
    """Each row is given twice, since PyTorch's fused order is known only where 4 divides the width."""

    def test_squares_are_not_taken_in_16_bits(self, kind, path):
        for y in normalised(tensor([300, 400] * 2, FP16), Norm(kind, eps=0), path):
            assert y.tolist() == pytest.approx([0.8486, 1.1318] * 2, abs=1e-4)

    def test_a_strided_weight(self, kind, path):
        for y in normalised(tensor([3, 4] * 2), Norm(kind, tensor([1, 9, 2, 9] * 2)[::2], eps=0), path):
            assert y.tolist() == pytest.approx([0.8485, 2.2627] * 2, abs=1e-4)

    def test_an_fp32_weight_on_bf16(self, kind, path):
        for y in normalised(tensor([1, 1] * 2, BF16), Norm(kind, tensor([2, 3] * 2), eps=0), path):
            assert (y.tolist(), y.dtype) == ([2, 3] * 2, BF16)

    @pytest.mark.parametrize(("rounding", "first"), [("eager", 0.447265625), ("once", 0.44921875)])
    def test_where_the_sum_is_rounded(self, kind, rounding, first, path):
        residual, x = tensor([2**-8, 0] * 2, BF16), tensor([1, 3] * 2, BF16)
        assert check("add_norm_modulate", residual, x, Norm(kind, eps=0), rounding=rounding, path=path)[0][0] == first


def test_tables_of_zeros_are_no_shortcut(path):
    x, zero = tensor([[[1] * 4]]), tensor([[[0] * 4]])
    assert not check("norm_modulate", x, Norm("rms"), scale=zero, shift=zero, scale_offset=0, path=path).any()
    assert not check_contract(sglang.fuse_scale_shift_kernel, x, zero, zero, 0, path=without_norm(path)).any()
    assert check("gated_add", x, x * torch.inf, zero, path=without_norm(path)).isnan().all()


def test_mixed_tables_and_streams(path):
    tables = {"gate": rand(D), "scale": rand(D), "shift": rand(D, dtype=FP32)}
    for dtype in (BF16, FP32):
        results = check("add_norm_modulate", rand(2, D, dtype=dtype), rand(2, D), Norm("rms"), **tables, path=path)
        assert [t.dtype for t in results] == [dtype] * 2


@pytest.mark.parametrize("size", [72, 80, 96])
def test_partial_rope_leaves_the_other_channels(size, path):
    x, norm = torch.arange(1.0, size + 1, device=DEVICE).view(1, 1, 1, size), Norm("rms", eps=0)
    want = tensor([-2, 1, *range(3, size + 1)]) / x.square().mean().sqrt()
    y = check("norm_rope", x, tensor([0]), tensor([1]), interleaved=True, norm=norm, path=path)
    torch.testing.assert_close(y.flatten(), want)


@each()
@pytest.mark.parametrize("sizes", [(0, 3, 7168), (2, 0, 64)], ids=str)
def test_empty_input(call, sizes):
    shapes = [t.shape for t in call.expected(call.make(rand, 1, 1, sizes[2]))]
    results = call.run(call.make(rand, *sizes), "torch")
    assert [(t.numel(), t.ndim, t.shape[-1]) for t in results] == [(0, len(s), s[-1]) for s in shapes]
    assert check("gated_add", tensor([1]), tensor([2])) == 3


@on_each_path
def test_special_values_stay_in_their_rows(call, path):
    def spoiled(*shape, dtype=BF16):
        t = rand(*shape, dtype=dtype)
        if t.numel() == 9 * D and shape[0] != 1:
            rows = t.view(9, D)
            rows[0, 5], rows[1, 0], rows[2], rows[3, ::2] = torch.nan, torch.inf, 0.0, -0.0
            rows[4], rows[5, -1] = 1e18, 1e30
            rows[6] *= 1e-39
        return t

    results = call.check(call.make(spoiled, 3, 3, D), path)  # and B == L, so a table could be taken the wrong way
    rows = results[0].reshape(9, D)
    assert rows[0].isnan().any() and rows[7:].isfinite().all()


@on_each_path
def test_each_operand_has_its_own_strides(call, path):
    guards, steps = Guards(), itertools.count(1)

    def strided(*shape, dtype=BF16):
        step = next(steps)
        strides = torch.empty([n + step for n in shape], device="meta").stride()
        return guards.holding(rand(*shape, dtype=dtype), [(1 + step % 3) * s for s in strides], 8 * step)

    arguments = call.make(strided, 2, 2, D)
    if call.in_place:
        guards.allow(arguments["x"])
    with guards:
        call.check(arguments, path)
    guards.assert_intact()


def test_chunks_of_one_projection(path):
    shift, scale, gate, *_ = rand(2, 1, 6 * D).chunk(6, 2)
    for given in (shift, shift.contiguous()):
        check("add_norm_modulate", *rand(2, 2, 2, D), Norm("layer"), gate=gate, scale=scale, shift=given, path=path)


def test_in_place_on_the_last_channels(path):
    whole = rand(2, 2, 6)
    before, last = whole.clone(), whole[..., 4:]
    check("norm_modulate", last, Norm("rms_unfused"), out=last, path=path)
    check("gated_add", last, last, out=last, path=without_norm(path))
    head = last[:, :, None]
    check("norm_rope", head, rand(1), rand(1), interleaved=False, norm=Norm("rms_unfused"), out=head, path=path)
    check_contract(wangp.scale_shift, last, *rand(2, 2, 1, 2), True, path=without_norm(path))
    assert torch.equal(whole[..., :4], before[..., :4])


def starting_at(start, make=rand):
    """Makes tensors that differ in their address alone. Vectors stay aligned, or PyTorch's order would change."""

    def new(*shape, dtype=BF16):
        return make(*shape[:-1], shape[-1] + 8, dtype=dtype)[..., start * (len(shape) > 1) :][..., : shape[-1]]

    return new


@each()
def test_a_misaligned_call_gets_a_kernel_of_its_own(call):
    def both():
        for start in (0, 1):
            call.function(**call.make(starting_at(start, on_cpu), 2, 2, D))

    aligned, misaligned = offline.launches_of(both)
    assert variant_of(aligned) != variant_of(misaligned)


@pytest.mark.gpu
@each(CALLS + FEATURE_CALLS)
def test_a_misaligned_call_after_an_aligned_one(call):
    for start in (0, 1):
        call.check(call.make(starting_at(start), 2, 9, D))


@each()
def test_lengths_17_18_and_19_share_one_kernel(call):
    launches = [one for n in (17, 18, 19) for one in offline.launches_of(call.function, **call.make(on_cpu, 1, n, D))]
    assert (len(launches), len(set(map(variant_of, launches)))) == (3, 1)


def refusals(call, spoil):
    """For each tensor argument in turn: (its name, its spoiled form, the error). Nothing may be written."""
    arguments = call.make(rand, 2, 5, D)
    tensors = {name: t for name, t in arguments.items() if isinstance(t, torch.Tensor)}
    before = [t.clone() for t in tensors.values()]
    for name, t in tensors.items():
        if (spoiled := spoil(name, t)) is not None:
            with pytest.raises(ValueError) as error:
                call.function(**arguments | {name: spoiled})
            yield name.removeprefix("saved_"), spoiled, str(error.value)
    assert all(map(torch.equal, tensors.values(), before))


@each([call for call in CALLS if call.function is not wangp.split_rope])  # whose tables are tested with its layout
def test_an_operand_that_is_one_short_is_named_with_both_shapes(call, path):
    def shorten(name, t):
        dim = 0 if t.shape[-1] == 1 or name in ("cos", "sin") else 1 if name == "rope" else -1
        return None if name in ("x", "v", "saved_v", "hidden_states") else t.narrow(dim, 1, t.shape[dim] - 1)

    for name, spoiled, message in refusals(call, shorten):
        assert name in message and str(list(spoiled.shape)) in message
        assert len(set(re.findall(r"\[[\d, ]+\]", message))) >= 2, message


@each(
    [call for call in CALLS + FEATURE_CALLS if call.function is not flashinfer_bench.run]
)  # whose contract moves its operands
def test_an_operand_on_another_device_is_named(call, path):
    for name, _, message in refusals(call, lambda _, t: t.to("meta")):
        assert f"{name} is on meta" in message


@each(IN_PLACE)
def test_in_place_on_a_tensor_that_overlaps_itself_or_a_table(call, path):
    arguments = call.make(rand, 2, 2, D)
    with pytest.raises(ValueError, match="x overlaps itself"):
        call.function(**arguments | {"x": arguments["x"][:1].expand_as(arguments["x"])})
    storage = rand(4 * D)
    before = storage.clone()
    with pytest.raises(ValueError, match=r"overlaps .* without being it"):
        call.function(**call.make(lambda *shape: storage[: torch.Size(shape).numel()].view(shape), 2, 2, D))
    assert torch.equal(storage, before)


def test_a_rope_output_that_overlaps_is_refused(path):
    storage, angles = rand(1, 3, 2, 8), {"cos": rand(4), "sin": rand(4), "interleaved": True, "norm": Norm("rms")}
    before = storage.clone()
    with pytest.raises(ValueError, match="out overlaps x without being it"):
        fusenorm.norm_rope(storage[:, :2], out=storage[:, 1:], **angles)
    with pytest.raises(ValueError, match="out overlaps itself"):
        fusenorm.norm_rope(rand(1, 3, 2, 8), out=storage[:, :1].expand(1, 3, 2, 8), **angles)
    assert torch.equal(storage, before)


@contextlib.contextmanager
def no_synchronisation():
    with contextlib.ExitStack() as stack:
        if GPU:
            torch.cuda.set_sync_debug_mode("error")
            stack.callback(torch.cuda.set_sync_debug_mode, "default")
        yield


@pytest.mark.parametrize("path", ["kernel", "split"], indirect=True)
@pytest.mark.parametrize("op", ["gated_add", "norm_modulate", "add_norm_modulate"])
def test_an_index_outside_the_table_gives_nan_and_no_synchronisation(op, path):
    index, path = tensor([[0, 2, -1, 1, 2**40]], torch.long), without_norm(path) if op == "gated_add" else path
    given = {"x": rand(1, 5, D)} | ({} if op == "gated_add" else {"norm": Norm("rms"), "shift": rand(1, 2, D)})
    given |= {} if op == "norm_modulate" else {"residual": rand(1, 5, D), "gate": rand(1, 2, D)}
    want = check(op, **given, index=index.clamp(0, 1), path=path)
    with no_synchronisation(), cuda_arithmetic(), fusenorm.trace() as calls:
        got = getattr(fusenorm, op)(**given, index=index)
    assert calls[0].path == path
    for result, expected in zip(as_tuple(got), as_tuple(want), strict=True):
        assert result[0, [1, 2, 4]].isnan().all()
        assert_same_bits(result[0, [0, 3]], expected[0, [0, 3]])


@pytest.mark.parametrize("entry", [-1, 2])
def test_an_index_outside_the_table_is_an_error_in_the_reference(entry, plain_cpu):
    """On a CPU, because a GPU would report it by losing its context."""
    x, out = on_cpu(1, 1, D) + 1, on_cpu(1, 1, D)
    for ops in (reference, fusenorm):
        with pytest.raises((IndexError, RuntimeError), match="out of bounds"):
            ops.gated_add(x, x, on_cpu(1, 2, D), index=torch.tensor([[entry]]), out=out)
    assert not out.any()


def test_an_index_whose_table_the_backward_does_not_read():
    x, index = rand(2, 3, D, dtype=FP32).requires_grad_(), tensor([[0, 1, 2], [2, 2, 0]], torch.long)
    check_gradients("norm_modulate", x=x, norm=Norm("rms"), shift=rand(2, 3, D, dtype=FP32), index=index)


@pytest.mark.gpu
@each(CALLS + FEATURE_CALLS)
@pytest.mark.parametrize("sizes", [(70000, 2), (2, 70000)], ids=str)
def test_more_rows_than_a_grid_axis_holds(call, sizes):
    call.check(call.make(rand, *sizes, D))


@pytest.mark.gpu
def test_more_frames_or_heads_than_a_grid_axis_holds():
    x, tables = rand(2, 140000, D), rand(2, 2, 70000, D)
    check_contract(wangp.scale_shift, x, *tables, False)
    check_contract(sglang.fuse_scale_shift_kernel, x, *tables[:, :, :, None])
    check("norm_rope", rand(1, 2, 70000, 8), *rand(2, 70000, 4), interleaved=True)


@pytest.mark.gpu
@pytest.mark.parametrize("across_heads", [False, True], ids=["per head", "across heads"])
@pytest.mark.parametrize("interleaved", [True, False], ids=["interleaved", "halves"])
def test_in_place_rope_with_72_heads_and_8_warps(interleaved, across_heads, monkeypatch):
    monkeypatch.setattr(core, "_plans", {})
    source, angles, norm = rand(1, 1031, 72, 80), rand(2, 1031, 1, 24), affine("rms", 80 * 72 if across_heads else 80)
    with tuning.trying(Always(4, 8)):
        for _ in range(20):
            x = source.clone()
            check("norm_rope", x, *angles, interleaved=interleaved, norm=norm, across_heads=across_heads, out=x)


@pytest.mark.gpu
def test_in_place_with_more_threads_than_elements(monkeypatch):
    """Several warps then hold each element, and one could store before another has loaded."""
    monkeypatch.setattr(core, "_plans", {})
    with tuning.trying(Always(1, 8)):
        for _ in range(10):
            for call in IN_PLACE:
                call.check(call.make(rand, 4, 4099, D))
            for kind in KINDS:
                residual, x = rand(2, 16411, D)
                check("add_norm_modulate", residual, x, Norm(kind), out=residual, residual_out=x)


@each(CALLS + FEATURE_CALLS if GPU else CALLS[3:5])
def test_the_first_call_from_eight_threads_at_once(call, fresh, monkeypatch):
    monkeypatch.setattr(launch, "_compiled", {})
    barrier = threading.Barrier(8)

    def first(arguments):
        want = call.expected(arguments)
        barrier.wait(60)
        return zip(call.run(arguments), want, strict=True)

    with ThreadPoolExecutor(8) as pool:
        for pairs in pool.map(first, [call.make(rand, 2, 9 if GPU else 1, D) for _ in range(8)]):
            for result, expected in pairs:
                assert_same_bits(result, expected)


@pytest.mark.gpu
@each(CALLS + FEATURE_CALLS)
def test_a_side_stream(call):
    made, stream = [], torch.cuda.Stream()
    arguments = call.make(lambda *shape, **dtype: made.append(rand(*shape, **dtype)) or made[-1], 2, 9, D)
    call.check(arguments)
    want, values = call.expected(arguments), [t.clone() for t in made]
    for t in made:
        t.zero_()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(100_000_000)  # a launch on any other stream would run ahead of the copies
        for t, source in zip(made, values, strict=True):
            t.copy_(source)
        got = call.run(arguments)
    torch.cuda.synchronize()
    for result, expected in zip(got, want, strict=True):
        assert_same_bits(result, expected)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@each(CALLS + FEATURE_CALLS)
def test_tensors_on_a_gpu_that_is_not_current(call):
    with torch.cuda.device(0):
        results = call.check(call.make(lambda *shape, **dtype: rand(*shape, **dtype).to("cuda:1"), 2, 9, D))
        assert ({t.device.index for t in results}, torch.cuda.current_device()) == ({1}, 0)


def test_a_launch_makes_its_gpu_current_and_takes_that_gpus_stream(monkeypatch):
    (described,), current, seen = offline.launches_of(fusenorm.gated_add, residual=on_cpu(8), x=on_cpu(8)), [0], []

    @contextlib.contextmanager
    def made_current(index):
        current.append(index)
        yield
        current.pop()

    compiled = mock.Mock(run=lambda *arguments: seen.append((current[-1], arguments[3])))
    monkeypatch.setattr(launch, "facts", lambda _: device.Facts())
    monkeypatch.setattr(launch, "compiled_for", lambda *_: compiled)
    monkeypatch.setattr(launch, "current_device", lambda: current[-1])
    monkeypatch.setattr(launch, "current_stream", lambda index: f"stream of {index}")
    monkeypatch.setattr(torch.cuda, "device", made_current)
    slots = [slot for slot, view in enumerate(described.views) if view is not None]
    launch.launcher_of(described, torch.device("cuda", 1), slots)([0] * len(slots))
    assert (seen, current) == ([(1, "stream of 1")], [0])


@pytest.mark.parametrize("rounding", ["eager", "once"])
def test_bf16_keeps_its_range_beside_fp16(rounding):
    """Neither bf16 value fits in fp16, but the results do."""
    x, large, small = (tensor([value] * 8, dtype) for value, dtype in ((-60000, FP16), (2**16, BF16), (2**-30, BF16)))
    assert check("gated_add", x, large, rounding=rounding)[0] == 5536
    assert check("norm_modulate", x, None, shift=large, rounding=rounding)[0] == 5536
    assert check("norm_modulate", x, None, scale=small, scale_offset=0, rounding=rounding)[0] < 0
    assert check("norm_modulate", x / 2**16, None, scale=large, rounding=rounding)[0] == -60000
