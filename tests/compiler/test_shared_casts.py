"""Calls with no gradient under autocast, which keeps its casts of trainable weights. See also `test_training.py`."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from compiling import back_end
from programs import WARM_UP, Block, as_stock, assert_same, graph_paths, randn, warmed
from support import BF16, DEVICE, FP32
from tiny import TINY, changed
from tiny_conv import UNETS
from torch import nn

import fusenorm
from fusenorm.compiler.backend import backend
from fusenorm.compiler.shared_casts import UNSAVED
from fusenorm.runtime.autocast import KEEPS_CASTS_IN_ANY_MODE

pytestmark = pytest.mark.usefixtures("plain_cpu")

STEPS = {
    "only its cast": lambda block, x: block.linear(x.sin()).cos(),
    "the weight too": lambda block, x: block.linear(F.embedding(x.argmax(-1), block.linear.weight)),
    "its dtype too": lambda block, x: block.linear(x).type_as(block.linear.weight).sin(),
    "through steps that do nothing": lambda block, x: F.linear(x, block.linear.weight.to(x.dtype).contiguous()).sin(),
    "a cast of its own too": lambda block, x: block.linear(x) * block.linear.bias.to(BF16),
}


def around_a_write(model, call):
    """The second call of each region has the first one's casts, and a new region has new ones."""
    found = []
    for _ in range(WARM_UP):
        with torch.autocast(DEVICE, BF16):
            found.append(call())
            for weight in model.parameters():
                weight.data.mul_(0.75)
            found.append(call())
    return found


@pytest.mark.parametrize("name", STEPS)
def test_a_weight_that_is_written_to_inside_a_region_keeps_its_old_cast(name):
    def program(use):
        model, lengths = use(Block(STEPS[name])), itertools.cycle((2, 3, 4))
        return [around_a_write(model, lambda: model(randn(next(lengths), 8))) for _ in range(2)]

    as_stock(program).assert_all_compiled()


@pytest.mark.parametrize("name", ["qwen3", "unet"])
def test_that_holds_in_whole_models(name):
    example = next(iter(UNETS.values())) if name == "unet" else changed(TINY[name], use_cache=False)

    def program(use):
        model, inputs = use(example.build(FP32, DEVICE).requires_grad_()), example.inputs(FP32, DEVICE)
        return around_a_write(model, lambda: model(**inputs)[0])

    as_stock(program, cuda_graphs=False).assert_all_compiled()


@pytest.mark.parametrize("mode", [None, "reduce-overhead"])
@torch.no_grad()
def test_and_under_the_back_end_through_real_inductor(mode):
    def run(use):
        torch.manual_seed(0)
        call = use(model := Block(STEPS["the weight too"]))
        return around_a_write(model, lambda: call(randn(4, 8)))

    want = run(lambda model: model)
    with back_end(real=True, emulated=False), fusenorm.trace() as calls:
        assert_same(run(lambda model: torch.compile(model, backend=backend, mode=mode, fullgraph=True)), want)
    assert graph_paths(calls[-1:]) == {"kernel"}


@pytest.mark.no_wait
def test_and_in_code_that_a_worker_has_compiled(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))

    def program(use):
        model, found = use(Block(STEPS["the weight too"])), []
        for _ in range(4):
            found += around_a_write(model, lambda: model(randn(4, 8)))
            fusenorm.runtime.workers.wait()
        return found

    ran = as_stock(program, real=True, cuda_graphs=False)
    assert ran.compiled and ran.states == {"equal"} and list(tmp_path.glob("fusenorm/*"))


WRITES = {
    "through data": lambda weight: weight.data.mul_(0.9),
    "in place": lambda weight: weight.clamp_(-0.2, 0.2).mul_(1.1),
    "by assignment": lambda weight: setattr(weight, "data", torch.renorm(weight.data, 2, 0, 0.3) * 1.1),
}


@pytest.mark.parametrize("name", WRITES)
def test_a_block_that_writes_to_a_weight_ahead_of_its_cast_is_refused(name):
    def steps(block, x):
        WRITES[name](block.linear.weight)
        return block.linear(x)

    def program(use):
        model = use(Block(steps))
        return around_a_write(model, lambda: model(randn(4, 8)))

    with pytest.warns(UserWarning, match="autocast casts a weight of its once"):
        assert as_stock(program).states == {"eager"}


@pytest.mark.skipif(KEEPS_CASTS_IN_ANY_MODE, reason="this release keeps them there too")
@pytest.mark.parametrize("first", [False, True])
def test_inference_mode_keeps_no_cast_and_has_a_graph_of_its_own(first):
    def program(use):
        model, x, found = use(Block(STEPS["only its cast"])), randn(4, 8), []
        for is_inference in (first, not first):
            with torch.inference_mode() if is_inference else torch.no_grad():
                found += around_a_write(model, lambda: model(x))
        return found

    (ran := as_stock(program)).assert_all_compiled()
    assert len(ran.graphs) == 2


@pytest.mark.skipif(not KEEPS_CASTS_IN_ANY_MODE, reason="this release keeps none there")
def test_casts_that_are_kept_in_inference_mode_leave_the_block_stock():
    def program(use):
        model = use(Block(STEPS["only its cast"]))
        with torch.inference_mode():
            return around_a_write(model, lambda: model(randn(4, 8)))

    assert as_stock(program).reasons.keys() == {UNSAVED}


def test_a_pass_with_no_gradient_leaves_the_casts_for_the_one_that_trains():
    """A cast's age decides when its term is added to the weight's others."""

    def program(use):
        model, found = use(Block(lambda block, x: block.linear(x.sin()).float(), gain=nn.Parameter(randn(8)))), []
        for _ in range(2 * WARM_UP):
            with torch.autocast(DEVICE, BF16):
                with torch.no_grad():
                    target = model(randn(4, 8))
                penalty = sum(weight.square().sum() + weight.abs().sum() for weight in model.parameters())
                loss = (model(randn(4, 8) * model.gain) - target).square().sum() + 0.3 * penalty
            found += torch.autograd.grad(loss, [*model.parameters()])
        return found

    ran = as_stock(program, grad=True, wait=True)
    assert ran.compiled and ran.states == {"equal"}


def test_a_call_that_cannot_be_given_the_casts_runs_stock():
    def program(use):
        model = use(Block(STEPS["only its cast"]))
        with torch.autocast(DEVICE, BF16):
            found = warmed(model, x := randn(4, 8))
            with torch.autograd.graph.disable_saved_tensors_hooks("not here"):
                return found, model(x)

    ran = as_stock(program, cuda_graphs=False)
    assert ran.compiled and ran.reasons == {UNSAVED: 1}
