"""fusenorm's own convolution: its order on the CPU, its compiled code, and cuDNN's bits on a Hopper."""

import itertools
import math
import re
from unittest import mock

import gluon_on_cpu
import mock_driver
import offline
import pytest
import torch
import torch.nn.functional as F
import triton
from filelock import FileLock
from hypothesis import given, settings
from hypothesis import strategies as st
from support import BF16, DEVICE, assert_same_bits

import fusenorm
from fusenorm.ops.convolution import launch, plan, trial
from fusenorm.ops.convolution.hopper import Problem, blocks_for, convolution_launch, run_kernel
from fusenorm.ops.convolution.operands import Convolution, Geometry, cudnn_settings
from fusenorm.ops.convolution.tiling import BLOCKS, quickest, tilings
from fusenorm.ops.pointwise import functions
from fusenorm.runtime.device import is_tested_hopper, processors
from fusenorm.runtime.launch import CompileFailure, launcher_of, variant_of
from fusenorm.runtime.layout import Memory
from fusenorm.runtime.waiting import Postponed

SAME, CAUSAL = ((0, 0), (1, 1), (1, 1)), ((2, 0), (1, 1), (1, 1))
TILINGS = [tiling for block in BLOCKS for filters in (3, 16, 32, 96) for tiling in tilings(block, filters)]
GPU = torch.device(DEVICE, 0)

needs_gluon = pytest.mark.skipif(not triton.__version__.startswith("3.6."), reason="the kernel is for Triton 3.6")
on_a_hopper = pytest.mark.skipif(not is_tested_hopper(GPU), reason="needs a Hopper")


def name_of(tiling):
    return f"{tiling.block} channels, {tiling.width} filters, {tiling.strips} strips"


def last(t):
    return t.contiguous(memory_format=torch.channels_last_3d)


def dense(shape, dtype=BF16):
    return Memory.dense(shape, dtype)


def convolution_of(x, weight, padding, dtype=BF16, **geometry):
    padded = (*x[:2], *(n + sum(pad) for n, pad in zip(x[2:], padding, strict=True)))
    plain = Geometry((1,) * len(padding), (0,) * len(padding), (1,) * len(padding))
    return Convolution(dense(padded, dtype), dense(weight, dtype), False, plain._replace(**geometry))


def order_sensitive(x, weight, padding, device):
    return map(last, trial._order_sensitive_inputs(device, convolution_of(x, weight, padding), padding)[:2])


def made_up_time(call, device):
    return 1.0 if call.func is launch.run_variant and call.args[0].block else 2.0


def simulated(x, weight, padding, tiling, is_upright=False, earlier=0, source=gluon_on_cpu.SOURCE):
    parts = last(x[:, :, :earlier] if earlier else x), last(x[:, :, earlier:])
    problem = Problem.of(x.dtype, earlier, parts[1].shape, weight.shape, padding)
    out = last(torch.full(problem.result(), math.nan, dtype=x.dtype))
    gluon_on_cpu.simulate(convolution_launch(problem, tiling, is_upright, 2), out, *parts, weight, source)
    return out


@pytest.mark.parametrize(
    ("x", "weight", "padding", "block", "is_upright", "earlier"),
    [
        ((1, 96, 4, 9, 66), (96, 96, 3, 3, 3), SAME, 32, False, 2),
        ((2, 72, 2, 67, 3), (3, 72, 3, 3, 3), CAUSAL, 32, True, 1),
        ((1, 128, 1, 7, 5), (200, 128, 1, 3, 3), ((0, 0), (0, 2), (2, 0)), 64, False, 0),
    ],
)
def test_it_adds_in_cudnns_order(x, weight, padding, block, is_upright, earlier):
    x, weight = order_sensitive(x, weight, padding, torch.device("cpu"))
    tiling = max(tilings(block, len(weight)), key=lambda tiling: (tiling.width <= len(weight), tiling.width))
    got = simulated(x, weight, padding, tiling, is_upright, earlier)
    assert torch.equal(got, gluon_on_cpu.in_cudnns_order(x, weight, padding, block))
    assert not torch.equal(got, gluon_on_cpu.in_cudnns_order(x, weight, padding, 96 - block))


def test_the_simulation_sees_a_buffer_that_is_released_too_soon():
    x, weight = order_sensitive((1, 128, 1, 8, 2), (8, 128, 1, 3, 3), SAME, torch.device("cpu"))
    hasty = gluon_on_cpu.SOURCE.replace("_wait(pending, T.strips * parts)", "_wait(pending, 2 * T.strips * parts)")
    got = simulated(x, weight, SAME, next(tilings(32, 8)), source=hasty)
    assert not torch.equal(got, gluon_on_cpu.in_cudnns_order(x, weight, SAME, 32))


def widest_launch(tiling):
    problem = Problem(BF16, 2, (1, 192, 4, 480, 832), (tiling.width, 192, 3, 3, 3), SAME)
    return convolution_launch(problem, tiling, False, 132)


@needs_gluon
@pytest.mark.parametrize("tiling", [
    pytest.param(t, id=name_of(t), marks=[pytest.mark.whole_matrix] * (t.width * t.strips < 384 and t != TILINGS[0]))
    for t in TILINGS
])  # fmt: skip
def test_its_code_fits_a_hopper_and_has_no_way_to_race(compiler, compiling_process, tiling):
    """Triton's own pipeline races on a reshaped tile: it loads the next into registers that products still read."""
    code = compiler(90, widest_launch(tiling))
    assert code.shared_bytes <= offline.SHARED_BYTES[90]
    assert code.spilled_bytes <= 8  # two values of the entry, which the loop over the taps does not read
    ptx = compiling_process(offline.ptx, 90, variant_of(widest_launch(tiling)))
    operands = re.findall(r"wgmma\.mma_async\S+ \{[^}]*\}, (\S+), (\S+),", ptx)
    assert len(operands) == ptx.count("wgmma.mma_async") == 2 * tiling.strips * tiling.parts * tiling.block // 16
    assert all(name.startswith("%rd") for pair in operands for name in pair)  # descriptors of shared memory
    # Each release follows a wait for the products, and then a barrier of all four warps.
    names = {"wgmma.mma_async": "m", "wgmma.wait_group": "w", "bar.sync": "b", "mbarrier.arrive.shared": "r"}
    steps = "".join(names[name] for name in re.findall("|".join(map(re.escape, names)), ptx))
    assert steps.count("r") == 8 and "r" not in re.sub("wb[br]*", "", steps)


@needs_gluon
@mock_driver.mocks_the_driver
def test_the_driver_gets_its_descriptors_and_its_twelve_warps(compiling_process):
    each = widest_launch(TILINGS[0])
    [seen] = compiling_process(mock_driver.launched, each, {slot: 4096 * (slot + 1) for slot in range(7)})
    assert (seen.grid, seen.block, seen.parameters[0]) == ((132, 1, 1), (384, 1, 1), 4096)
    assert seen.parameters[-4:-2] == [72, 1]  # the last of its sizes, before two that Triton adds


def test_it_is_offered_only_what_it_can_compute(monkeypatch):
    def blocks(x=(1, 64, 3, 8, 8), weight=(64, 64, 3, 3, 3), padding=SAME, **options):
        return blocks_for(GPU, convolution_of(x, weight, padding, **options), padding)

    monkeypatch.setattr("fusenorm.ops.convolution.hopper.is_tested_hopper", lambda device: True)
    assert blocks() == blocks((1, 64, 8, 8), (64, 64, 3, 3), SAME[1:]) == (64, 32)
    assert blocks((1, 96, 3, 8, 8), (64, 96, 3, 3, 3)) == blocks(weight=(3, 64, 3, 3, 3)) == (32, 64)
    assert not blocks(dtype=torch.float32) and not blocks((1, 3, 3, 8, 8), (64, 3, 3, 3, 3))
    assert not blocks(stride=(1, 2, 2)) and not blocks(dilation=(1, 2, 2)) and not blocks(groups=2)
    assert not blocks(output_padding=(0, 0, 0)) and not blocks(weight=(64, 64, 3, 1, 1))
    assert not blocks(padding=((3, 0), (1, 1), (1, 1)))


@pytest.fixture
def rivals(monkeypatch):
    """The trial on the CPU, where a stand-in for the kernel is equal with blocks of 32. Returns a function for it."""

    def stand_in(block, earlier, x, weight, padding):
        return launch.run_cudnn(trial._padded(x, padding).contiguous(), weight.contiguous(), None, plain) + (
            block != 32
        )

    convolution = convolution_of((1, 64, 3, 4, 4), (64, 64, 3, 3, 3), SAME)
    plain = convolution.geometry
    monkeypatch.setattr(plan, "_choices", {})
    monkeypatch.setattr(trial, "blocks_for", lambda *args: BLOCKS)
    monkeypatch.setattr(trial, "prepared", lambda *args: None)
    monkeypatch.setattr(trial, "_milliseconds", made_up_time)
    monkeypatch.setattr(launch, "run_kernel", stand_in)
    return lambda: plan.choice_for(torch.device("cpu"), convolution, SAME, ())


def test_the_block_that_is_equal_is_taken(rivals):
    assert (rivals().variant.block, rivals().variant.padding, rivals().rivals) == (32, SAME, ())


@pytest.mark.parametrize("ms", [2.0, 0.1])
def test_it_is_not_taken_where_it_is_no_faster(rivals, monkeypatch, ms):
    monkeypatch.setattr(trial, "_milliseconds", lambda call, device: ms)
    assert not getattr(rivals().variant, "block", 0) and not rivals().rivals


def test_it_is_not_taken_for_less_than_its_launch_costs_the_host(rivals, monkeypatch):
    monkeypatch.setattr(trial, "_milliseconds", lambda *call: 0.5 + 0.02 * made_up_time(*call))
    assert not getattr(rivals().variant, "block", 0) and not rivals().rivals


@pytest.mark.parametrize("error", [Postponed, CompileFailure])
def test_cudnn_runs_until_it_is_compiled_and_for_good_if_that_fails(rivals, monkeypatch, error):
    with monkeypatch.context() as meanwhile:
        meanwhile.setattr(trial, "prepared", mock.Mock(side_effect=error("not now")))
        assert not getattr(rivals().variant, "block", 0)
    assert getattr(rivals().variant, "block", 0) == (32 if error is Postponed else 0)


@on_a_hopper
@pytest.mark.parametrize(("filters", "dtype"), [(96, BF16), (96, torch.float16), (3, BF16)])
def test_wans_largest_layers_have_cudnns_bits_and_take_it_if_it_is_faster(filters, dtype, monkeypatch):
    monkeypatch.setattr(plan, "_choices", {})
    monkeypatch.setattr(trial, "_milliseconds", made_up_time)
    x, weight = (
        torch.randn(shape, dtype=dtype, device=GPU) for shape in ((1, 96, 6, 480, 832), (filters, 96, 3, 3, 3))
    )
    choice = plan.choice_for(GPU, convolution_of(x.shape, weight.shape, SAME, dtype), SAME, cudnn_settings())
    with fusenorm.trace() as calls:
        got = launch.run_variant(choice.variant, last(x[:, :, 2:]), weight, last(x[:, :, :2]))
    assert [(call.op, call.path) for call in calls] == [("convolution", "kernel")]
    assert_same_bits(got.contiguous(), F.conv3d(F.pad(x, (1, 1, 1, 1)), weight))


def whole_numbers(*shape):
    """Their sums are exact in any order."""
    return last(torch.randint(-2, 3, shape, device=GPU).to(BF16))


def exactly(x, weight, padding):
    padded = F.pad(x, [n for pad in reversed(padding) for n in pad]).movedim(1, -1).float()
    (*_, frames, height, width), taps = (
        Problem.of(x.dtype, 0, x.shape, weight.shape, padding).result(),
        weight.shape[2:],
    )
    products = (
        padded[:, t : t + frames, h : h + height, w : w + width] @ weight[:, :, t, h, w].T.float()
        for t, h, w in itertools.product(*map(range, taps))
    )
    return sum(products).movedim(-1, 1).to(x.dtype)


@on_a_hopper
@settings(max_examples=30, deadline=None)
@given(st.data())
def test_any_size_batch_and_padding(data):
    def draw(low, high):
        return data.draw(st.integers(low, high))

    depth, channels, filters = draw(1, 3), 8 * draw(1, 20), data.draw(st.sampled_from([3, 12, 96, 100, 200]))
    padding = ((draw(0, depth - 1), draw(0, 1)), *((draw(0, 2), draw(0, 2)) for _ in range(2)))
    x = whole_numbers(draw(1, 3), channels, draw(depth, 5), draw(3, 140), draw(3, 140))
    weight, count = whole_numbers(filters, channels, depth, 3, 3), draw(0, x.shape[2] - 1)
    earlier = last(x[:, :, :count]) if count else None
    got = run_kernel(data.draw(st.sampled_from(BLOCKS)), earlier, last(x[:, :, count:]), weight, padding)
    assert torch.equal(got, exactly(x, weight, padding))


@on_a_hopper
@pytest.mark.parametrize("tiling", TILINGS, ids=name_of)
def test_a_thousand_runs_beside_other_work_have_the_same_bits(tiling):
    other, busy = torch.cuda.Stream(), torch.randn(2**22, device=GPU)
    for (height, width), is_upright in ((33, 70), False), ((130, 209), True), ((240, 416), False):
        x, weight = whole_numbers(1, 128, 3, height, width), whole_numbers(tiling.width, 128, 3, 3, 3)
        want, problem = last(exactly(x, weight, SAME)), Problem.of(BF16, 0, x.shape, weight.shape, SAME)
        run = launcher_of(convolution_launch(problem, tiling, is_upright, processors(GPU)), GPU, range(7))
        out, differing = torch.empty_like(want), torch.zeros((), dtype=torch.bool, device=GPU)
        for _ in range(334):
            with torch.cuda.stream(other):
                busy.neg_()
            run([t.data_ptr() for t in (out.fill_(math.nan), x, x, x, x, weight, weight)])
            differing |= (out != want).any()
        other.synchronize()
        assert not differing


@on_a_hopper
def test_more_than_2_to_the_31_elements(tmp_path_factory):
    """Every frame is the same, so the first two results hold all that there is to expect."""
    with FileLock(tmp_path_factory.getbasetemp().parent / "huge.lock"):
        frame, weight = whole_numbers(1, 96, 1, 481, 833), whole_numbers(96, 96, 2, 3, 3)
        padding, x = ((1, 0), *SAME[1:]), last(frame.expand(2, -1, 29, -1, -1))
        got, want = run_kernel(32, None, x, weight, padding), exactly(x[:1, :, :2], weight, padding)
        assert got.numel() > 2**31
        assert all(torch.equal(got[i, :, t], want[0, :, min(t, 1)]) for i in range(2) for t in range(29))


def test_a_large_map_gets_the_largest_tiles():
    assert [(t.width, t.strips) for t, _ in (quickest(32, n, 4, 480, 832, 132) for n in (96, 3))] == [(96, 4), (8, 4)]


@pytest.mark.parametrize(("shape", "kernels"), [((40, 24, 3, 3, 3), 1), ((40, 24, 1, 3, 3), 0), ((8, 8, 3, 3, 3), 0)])
def test_a_large_weight_with_many_taps_is_made_channels_last_by_a_kernel(shape, kernels, monkeypatch):
    def pointwise(*args, traced):
        return functions.pointwise(*args)

    monkeypatch.setattr(launch, "_LARGE_WEIGHT", 2000)
    monkeypatch.setattr(launch, "pointwise", pointwise)
    weight = torch.randn(shape, device=DEVICE).to(BF16)
    with fusenorm.trace() as calls:
        got = launch._channels_last(weight)
    assert_same_bits(got, last(weight))
    assert got.stride() == last(weight).stride() and [call.path for call in calls] == ["kernel"] * kernels
