"""What each rank checks of patched models, against the stock model in the same set-up."""

import copy
import functools
import os
import warnings
from unittest import mock

import replaying
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from compiling import back_end
from diffusers import ContextParallelConfig, FluxTransformer2DModel, WanTransformer3DModel  # noqa: F401, before the fork
from programs import Block
from ranks import case
from support import BF16, FP32
from tiny import TINY, assert_same_results, changed, run
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

import fusenorm
from fusenorm.patching.installed import NEEDS_GRADIENT
from fusenorm.runtime.device import facts
from fusenorm.sites.steps import Steps

SMALL = {"num_attention_heads": 2, "num_layers": 1}  # Ulysses gives each rank a head
EXAMPLES = {
    "wan": changed(TINY["wan"], {"batch": 1, "grid": (1, 2, 2), "text": 2}, **SMALL),
    "flux": changed(TINY["flux"], {"batch": 1, "grid": (1, 1, 2), "text": 2}, **SMALL, num_single_layers=1),
}
OPERATIONS = {"norm_modulate", "add_norm_modulate", "gated_add", "norm_rope"}


def pair(example, dtype, prepare, when):
    """The stock and the patched model, both prepared. `when` says if the patch comes "before" that, or "after"."""
    stock = example.build(dtype, "cpu").requires_grad_()
    model = copy.deepcopy(stock)
    if when == "before":
        assert not fusenorm.patch(model).skipped
    stock, model = prepare(stock), prepare(model)
    if when == "after":
        assert not fusenorm.patch(model).skipped
    return stock, model


def same_inputs(example, dtype=FP32):
    return example.inputs(dtype, "cpu") | {"return_dict": False}  # the hooks of context parallelism need a tuple


def own_inputs(example, dtype):
    """Each rank has other data."""
    inputs = same_inputs(example, dtype)
    return inputs | {"hidden_states": inputs["hidden_states"] + dist.get_rank()}


def assert_fused(calls):
    """Every operation of the blocks took the kernel. Other records are of norms outside them."""
    assert {call.op for call in calls if call.path == "kernel"} >= OPERATIONS, calls
    assert all(call.path == "kernel" or "Norm" in call.op for call in calls), calls


def check_inference(example, stock, model, inputs):
    (want, unfused), (got, calls) = run(example, stock, inputs), run(example, model, inputs)
    assert not unfused
    assert_fused(calls)
    assert_same_results(got, want)
    return got


def check_training(stock, model, inputs, steps=1):
    """Both end with the same losses and gradients. Returns the model's trace."""
    found = []
    for each in (stock, model):
        optimiser, losses = torch.optim.SGD(each.parameters(), 0.01), []
        with fusenorm.trace() as calls:
            for _ in range(steps):
                optimiser.zero_grad()
                (loss := each(**inputs)[0].float().square().mean()).backward()
                losses.append(loss.detach())
                optimiser.step()
        gradients = [p.grad for p in each.parameters() if p.grad is not None]
        found.append([*losses, *(t.to_local() if isinstance(t, DTensor) else t for t in gradients)])
    assert_same_results(found[1], found[0])
    assert steps > 1 or {call.reason for call in calls} == {NEEDS_GRADIENT}, calls
    return calls


def sharded(model):
    mesh, policy = init_device_mesh("cpu", (2,)), MixedPrecisionPolicy(BF16, FP32)
    blocks = [module for module in model.modules() if type(module).__name__.endswith("TransformerBlock")]
    for module in (*blocks, model):
        fully_shard(module, mesh=mesh, mp_policy=policy)
    assert all(isinstance(p, DTensor) for p in model.parameters())
    return model


@case("wan-before", "flux-after")
def fsdp2(variant):
    name, when = variant.split("-")
    example = EXAMPLES[name]
    stock, model = pair(example, FP32, sharded, when)
    inputs = own_inputs(example, BF16)
    check_training(stock, model, inputs)
    check_inference(example, stock, model, inputs)
    fusenorm.unpatch(model)
    assert not run(example, model, inputs)[1]


@case("before", "after")
def ddp(when):
    example = EXAMPLES["wan"]
    stock, model = pair(example, FP32, DistributedDataParallel, when)
    check_training(stock, model, own_inputs(example, FP32))
    mine = model.module.blocks[0].scale_shift_table.grad
    dist.broadcast(first := mine.clone(), 0)
    assert torch.equal(mine, first)


@case("fsdp2", "ddp")
def a_compiled_model_trains(variant):
    example = changed(EXAMPLES["wan"], num_layers=2)
    model = copy.deepcopy(stock := example.build(FP32, "cpu").requires_grad_())
    prepare, dtype = (sharded, BF16) if variant == "fsdp2" else (DistributedDataParallel, FP32)
    with back_end(real=False, emulated=False, stock_first=True), mock.patch.dict(os.environ, TRITON_INTERPRET="0"):
        facts.cache_clear()
        report = fusenorm.compile(model)
        calls = check_training(prepare(stock), prepare(model), own_inputs(example, dtype), steps=4)
    facts.cache_clear()
    assert [call.path for call in calls if call.op == "graph"][-2:] == ["kernel"] * 2, calls
    assert [graph.state for graph in report.graphs] == ["equal"], report


def context_parallel(model, ring=1, ulysses=1):
    """diffusers picks an accelerator for the rank, which it then does not use, and divides by the number of them."""
    mesh = init_device_mesh("cpu", (ring, ulysses), mesh_dim_names=("ring", "ulysses"))
    with mock.patch("torch.accelerator.device_count", lambda: 1):
        model.enable_parallelism(config=ContextParallelConfig(ring_degree=ring, ulysses_degree=ulysses, mesh=mesh))
    return model


def assert_close_to_one_process(example, got, inputs):
    """The ranks really did attend to each other's tokens."""
    torch.testing.assert_close(got, run(example, example.build(FP32, "cpu"), inputs)[0], rtol=1e-4, atol=1e-4)


@case("wan-before", "wan-after", "flux-before")
def ulysses(variant):
    name, when = variant.split("-")
    example = EXAMPLES[name]
    stock, model = pair(example, FP32, functools.partial(context_parallel, ulysses=2), when)
    inputs = same_inputs(example)
    assert_close_to_one_process(example, check_inference(example, stock, model, inputs), inputs)
    if variant == "wan-after":
        check_training(stock, model, inputs)


@case()
def ring():
    """A ring needs log-sum-exps, which no back end of diffusers returns on a CPU. So one is lent the CPU's kernel."""

    def flash(return_debug_mask, **arguments):
        y, sums = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(**arguments)
        return y, sums, None, None, 0, 0, None, None, None

    def prepare(model):
        for module in model.modules():
            if hasattr(module, "processor"):
                module.set_attention_backend("_native_flash")
        return context_parallel(model, ring=2)

    example = EXAMPLES["wan"]
    inputs = same_inputs(example)
    with mock.patch.object(torch.ops.aten, "_scaled_dot_product_flash_attention", flash):
        got = check_inference(example, *pair(example, FP32, prepare, "after"), inputs)
    assert_close_to_one_process(example, got, inputs)


@case("in place", "functional")
def ranks_that_choose_differently(variant):
    """One rank is compiled from its first call, and the other from its fourth. Their blocks sum over both."""

    def steps(block, x):
        y = block.linear(x)
        if variant == "functional":
            return funcol.all_reduce(y, "sum", dist.group.WORLD) + x
        dist.all_reduce(y)
        return y + x

    stock = torch.nn.Sequential(Block(steps), Block(steps))
    model, x = copy.deepcopy(stock), torch.randn(2, 8) + dist.get_rank()
    with torch.no_grad(), replaying.replays(compiles=True), warnings.catch_warnings(record=True):
        for call in range(16):
            if call == 3 * dist.get_rank():
                report = fusenorm.compile(model, wait=True, cuda_graphs=True)
            assert torch.equal(model(x), stock(x))
    assert ["communicates" in graph.reason for graph in report.graphs] == [True] * len(report.graphs) != []
    assert {choice.way for choice in report.choices} == {"no replay"}


@case()
def ranks_whose_training_steps_choose_differently():
    """The second rank's steps turn out quicker stock. Their blocks scale by a sum over both."""

    def steps(block, x):
        return block.linear(x).tanh() * funcol.all_reduce(x.detach(), "sum", dist.group.WORLD)

    stock = torch.nn.Sequential(Block(steps), Block(steps))
    model, x = copy.deepcopy(stock), (torch.randn(2, 8) + dist.get_rank()).requires_grad_()
    with mock.patch.object(Steps, "takes_stock", lambda *_: dist.get_rank() == 1), warnings.catch_warnings(record=True):
        report = fusenorm.compile(model, wait=True)
        for _ in range(4):
            assert torch.equal(*(torch.autograd.grad(own(x).sum(), x)[0] for own in (model, stock)))
    assert all("communicates" in graph.reason for graph in report.graphs) and (report.graphs or dist.get_rank())
