"""`fusenorm.compile`: what it finds, what it notices afterwards, and how it is undone."""

import copy
import gc
import inspect
import pickle
import weakref

import pytest
import torch
from compiling import back_end
from support import BF16, DEVICE, FP32, GPU, assert_same_bits, rand
from tiny import TINY, assert_same_results
from torch import nn

import fusenorm
from fusenorm.recognition.blocks import repeated_blocks


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.linear = nn.LayerNorm(16), nn.Linear(16, 16)

    def forward(self, x, scale=1.0):
        return x + self.linear(self.norm(x)) * scale


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(Block() for _ in range(3))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x, scale=0.5)
        return x


@pytest.fixture(autouse=True)
def as_for_users(request):
    if not GPU:
        request.getfixturevalue("plain_cpu")
    with back_end(real=GPU or "real_inductor" in request.node.name, emulated=False), torch.no_grad():
        yield


def pair(dtype=BF16, **settings):
    stock = Model().to(DEVICE, dtype)
    model = copy.deepcopy(stock)
    return stock, model, fusenorm.compile(model, **{"strict": True} | settings)


def check(stock, model, x):
    with fusenorm.trace() as calls:
        assert_same_bits(model(x), stock(x))
    return [call.path for call in calls if call.op in ("graph", "Block")]


def test_a_model_goes_through_real_inductor_once_for_its_class():
    stock, model, report = pair(FP32)
    assert check(stock, model, rand(2, 5, 16, dtype=FP32)) == ["kernel"] * 3
    assert report.patched == report.compiled == ["layers.0", "layers.1", "layers.2"]
    assert [(graph.name, graph.state) for graph in report.graphs] == [("Block", "equal")]
    assert "layers.*     3" in str(report) and "1 equal to eager, 0 left eager" in str(report)


def test_new_lengths_compile_once_more():
    stock, model, report = pair()
    for length in (5, 7, 9, 33):
        assert check(stock, model, rand(2, length, 16)) == ["kernel"] * 3
    assert [graph.state for graph in report.graphs] == ["equal"] * 2


def doubled(module, inputs, output):
    return 2 * output


def with_lora(model):
    peft = pytest.importorskip("peft")
    torch.manual_seed(1)
    peft.inject_adapter_in_model(peft.LoraConfig(r=2, target_modules=["linear"], init_lora_weights=False), model)


CHANGES = {
    "hook inside": lambda model: model.layers[1].norm.register_forward_hook(doubled),
    "hook on the block": lambda model: model.layers[1].register_forward_hook(doubled),
    "weight written": lambda model: model.layers[2].linear.weight.mul_(3),
    "weight moved": lambda model: setattr(weight := model.layers[2].linear.weight, "data", weight * 3),
    "module replaced": lambda model: setattr(model.layers[0], "norm", nn.Tanh()),
    "forward replaced": lambda model: setattr(model.layers[1].linear, "forward", torch.sin),
    "setting": lambda model: setattr(model.layers[1].norm, "eps", 0.5),
    "lora": with_lora,
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_later_change_is_never_missed(change):
    (stock, model, _), x = pair(), rand(2, 5, 16)
    before = [model(x) for _ in range(3)][-1]
    for each in (stock, model):
        CHANGES[change](each)
    for _ in range(3):
        assert check(stock, model, x) == ["kernel"] * 3
    assert not torch.equal(model(x), before)


def test_a_global_hook_is_never_missed():
    (stock, model, _), x = pair(), rand(2, 5, 16)
    model(x)
    with nn.modules.module.register_module_forward_hook(doubled):
        assert check(stock, model, x) == ["torch"] * 3


def test_reaching_dynamos_limit_is_reported():
    with torch._dynamo.config.patch(recompile_limit=1):
        stock, model, report = pair(strict=False)
    model(rand(5, 16))
    with pytest.warns(UserWarning, match="Dynamo has reached its limit of 1 graphs"):
        assert check(stock, model, rand(2, 5, 16)) == ["torch"] * 3
    assert [graph.state for graph in report.graphs] == ["equal", "eager"] and "its limit" in str(report)


def test_unpatch_undoes_it():
    (stock, model, _), x = pair(), rand(2, 5, 16)
    assert inspect.signature(model.layers[0].forward) == inspect.signature(stock.layers[0].forward)
    model(x)
    fusenorm.unpatch(model)
    assert check(stock, model, x) == []
    assert [vars(module).keys() for module in model.modules()] == [vars(module).keys() for module in stock.modules()]


def test_copies_work_and_nothing_outlives_the_model():
    (stock, model, _), x = pair(), rand(2, 5, 16)
    model(x)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_same_bits(twin(x), stock(x))
    weight = weakref.ref(model.layers[2].linear.weight)
    del model
    gc.collect()
    assert weight() is None


def test_a_model_with_no_blocks_is_compiled_whole():
    model, x = Block().to(DEVICE, BF16), rand(5, 16)
    want, report = model(x), fusenorm.compile(model, strict=True)
    assert_same_bits(model(x), want)
    assert report.compiled == [""] and [graph.state for graph in report.graphs] == ["equal"]


def test_a_block_whose_forward_was_replaced_is_named():
    model = Model()
    model.layers[1].forward = torch.sin
    with pytest.raises(RuntimeError, match=r"layers.\*.*replaced its forward"):
        fusenorm.compile(model, strict=True)
    assert "forward" not in vars(model.layers[0])
    assert list(fusenorm.compile(model).skipped) == ["layers.1"]
    with pytest.raises(TypeError, match="cuda_graphs must be True or False"):
        fusenorm.compile(model, cuda_graphs="yes")


def test_a_known_family_has_both_ways():
    example = TINY["wan"]
    model, inputs = example.build(BF16, DEVICE), example.inputs(BF16, DEVICE)
    want, report = example.run(model, inputs), fusenorm.compile(model, strict=True)
    with fusenorm.trace() as calls:
        assert_same_results(example.run(model, inputs), want)
    assert report.compiled == ["blocks.0", "blocks.1"] and "add_norm_modulate" in {call.op for call in calls}


def test_blocks_are_the_outermost_that_are_not_stages():
    model = nn.ModuleDict(
        {"stages": nn.ModuleList([Model(), Model()]), "head": nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))}
    )
    assert list(repeated_blocks(model)) == [f"stages.{i}.layers.{j}" for i in range(2) for j in range(3)]


OFFLOADS = {
    "blocks": lambda model: model.enable_group_offload(DEVICE, offload_type="block_level", num_blocks_per_group=1),
    "leaves": lambda model: model.enable_group_offload(DEVICE, offload_type="leaf_level"),
    "sequential": lambda model: pytest.importorskip("accelerate").cpu_offload(model.cpu(), torch.device(DEVICE)),
}


@pytest.mark.whole_matrix
@pytest.mark.parametrize("offload", OFFLOADS)
def test_offloading_keeps_working(offload, monkeypatch):
    monkeypatch.setattr(fusenorm.entry, "_fuses_all_of", lambda block: False)
    example = TINY["wan"]
    model, inputs = example.build(BF16, DEVICE), example.inputs(BF16, DEVICE)
    want, report = example.run(model, inputs), fusenorm.compile(model)
    OFFLOADS[offload](model)
    for _ in range(2):
        assert_same_results(example.run(model, inputs), want)
    assert {graph.state for graph in report.graphs} == ({"equal"} if offload == "blocks" else set())
    assert offload == "blocks" or any("offloading" in reason for reason in report.not_fused)
