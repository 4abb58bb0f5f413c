"""Under torch.compile and torch.export, rewritten blocks keep their operations. Dynamo gets leaves as they were."""

import copy
import io
from collections import Counter

import pytest
import torch
from diffusers.models.attention import BasicTransformerBlock
from diffusers.models.normalization import AdaLayerNormContinuous, RMSNorm
from offline import launches_of
from support import BF16, DEVICE, GPU, assert_same_bits, rand
from tiny import DIFFUSION, TINY, assert_same_results, changed
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers.models.llama.modeling_llama import LlamaRMSNorm

import fusenorm
from fusenorm.bench.case import tensors_in
from fusenorm.patching.installed import Site
from fusenorm.runtime import launch

pytestmark = pytest.mark.usefixtures("plain_cpu")  # the interpreter would add only time
PATH = "kernel" if GPU else "torch"
D = 64


def slow(*names):
    """Tracing a model takes seconds, so most are left to the machine with a GPU."""
    return [pytest.param(name, marks=pytest.mark.gpu) for name in names]


@pytest.fixture(autouse=True)
def nothing_compiled():
    torch.compiler.reset()
    with torch.compiler.config.patch(force_disable_caches=True):
        yield


class Graphs(list):
    """A back end that keeps each graph and runs it as it is, so that the rest of the model keeps its bits too."""

    def __call__(self, graph, inputs):
        self.append(graph)
        return graph

    __hash__, __eq__ = object.__hash__, object.__eq__


def run(model, *args, **inputs):
    """The results, and the trace without what is left to a compiler: activations, and under Dynamo the leaves."""
    with torch.no_grad(), fusenorm.trace() as calls:
        results = list(tensors_in(model(*args, **inputs)))
    calls = [call for call in calls if "as quick" not in call.reason]
    return results, [(call.op, call.path) for call in calls if call.op != "activation"]


def without_leaves(model):
    """The model, with its blocks alone patched."""
    blocks = fusenorm.patch(model).blocks
    fusenorm.unpatch(model)
    for module in map(model.get_submodule, blocks):
        module.forward = Site(module).forward
    return model


def patched(family, **config):
    example = changed(TINY[family], **config)
    fusenorm.patch(model := example.build(BF16, DEVICE), strict=True)
    return model, example.inputs(BF16, DEVICE) | ({"use_cache": False} if "Causal" in example.cls else {})


def assert_same_run(got, want):
    assert_same_results(got[0], want[0])
    assert got[1] == want[1]
    assert {path for _, path in got[1]} == {PATH}


def test_wans_blocks_share_one_graph_at_any_length():
    longer = changed(TINY["wan"], {"grid": (2, 2, 5), "text": 9}).inputs(BF16, DEVICE)
    (model, inputs), graphs = patched("wan"), Graphs()
    twin = copy.deepcopy(model)
    model.compile_repeated_blocks(fullgraph=True, dynamic=True, backend=graphs)
    for each in (inputs, longer):
        assert_same_run(run(model, **each), run(twin, **each))
    assert [graph.code.count("fusenorm.compute") for graph in graphs] == [8]
    if not GPU:
        with torch.no_grad():
            first, second = (set(map(launch.variant_of, launches_of(model, **each))) for each in (inputs, longer))
        assert first == second != set()


@pytest.mark.parametrize("family", ["llama", *slow(*(name for name in TINY if name not in ("llama", "wav2vec2")))])
def test_a_whole_model_is_one_graph(family):
    config = {"num_hidden_layers": 1} if family == "llama" else {}
    model, inputs = patched(family, **config)
    torch.manual_seed(0)
    want = run(without_leaves(patched(family, **config)[0]), **inputs)
    torch.manual_seed(0)
    got = run(torch.compile(model, fullgraph=True, backend=Graphs()), **inputs)
    assert_same_results(got[0], want[0])
    assert sorted(got[1]) == sorted(want[1])
    assert {path for op, path in got[1] if hasattr(fusenorm, op)} == ({PATH} if family in DIFFUSION else set())


@pytest.mark.parametrize("family", ["flux", *slow("wan", "ltx", "llama")])
def test_an_exported_model_saves_and_loads(family):
    model, inputs = patched(family, **{"num_layers": 1, "num_single_layers": 1} if family == "flux" else {})
    inputs["return_dict"], file = False, io.BytesIO()
    torch.export.save(torch.export.export(model, (), inputs), file)
    file.seek(0)
    assert_same_run(run(torch.export.load(file).module(), **inputs), run(model, **inputs))


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["wan", "wan_ti2v", "flux", "qwen_image_edit", "ltx"])
def test_inductor_runs_the_kernels_and_a_second_length_compiles_none(family):
    example = changed(DIFFUSION[family], {"grid": (2, 4, 4), "text": 24})
    fusenorm.patch(model := example.build(BF16, DEVICE))
    twin = without_leaves(copy.deepcopy(model))
    model.compile_repeated_blocks(fullgraph=True, dynamic=True)
    for sizes in ({}, {"grid": (2, 4, 7), "text": 37}):
        inputs, before = changed(example, sizes).inputs(BF16, DEVICE), len(launch._compiled)
        got, ran = run(model, **inputs)
        assert not sizes or len(launch._compiled) == before
        want, expected = run(twin, **inputs)
        assert Counter(ran) >= Counter(expected)  # the leaves outside the blocks are not compiled
        assert {path for _, path in ran} == {"kernel"}
        torch.testing.assert_close(got, want, rtol=0.05, atol=0.1)  # Inductor rounds the rest in its own way


def test_a_training_step_is_traced_from_the_stock_code():
    (model, inputs), graphs = patched("wan"), Graphs()
    stock = copy.deepcopy(model.requires_grad_())
    fusenorm.unpatch(stock)
    model.compile_repeated_blocks(fullgraph=True, backend=graphs)
    with sdpa_kernel(SDPBackend.MATH):
        for each in (model, stock):
            each(**inputs).sample.float().square().mean().backward()
    assert graphs and not any("ops.fusenorm" in graph.code for graph in graphs)
    assert_same_results(*([weight.grad for weight in each.parameters()] for each in (model, stock)))


class Holder(nn.Module):
    """A module whose graph is shared by all that look alike, as a repeated block's is."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner.to(DEVICE, BF16).requires_grad_(False)

    def forward(self, *args, **kwargs):
        return self.inner(*args, **kwargs)


def block(norm=None):
    """A rewritten block, and its inputs."""
    module = BasicTransformerBlock(D, 2, 8)
    module.norm1 = norm or module.norm1
    return Holder(module), (rand(1, 3, D),)


@pytest.mark.parametrize("change", ["hook", "forward", "eps"])
@torch._dynamo.config.patch(skip_nnmodule_hook_guards=False)  # without it, Dynamo misses a stock model's hooks too
def test_a_block_that_differs_does_not_reuse_the_graph(change):
    first, inputs = block(RMSNorm(D, 1e-6))
    second = copy.deepcopy(first)
    if change == "forward":
        second.inner.norm1.forward = torch.tanh
    fusenorm.patch(nn.ModuleList([first, second]))
    if change == "hook":
        second.inner.norm1.register_forward_hook(lambda module, args, y: y * 2)
    elif change == "eps":
        second.inner.norm1.eps = 0.5
    compiled = torch.compile(Holder.forward, fullgraph=True, backend=(graphs := Graphs()))
    for each in (first, second):
        (got,), ran = run(compiled, each, *inputs)
        assert_same_bits(got, run(each, *inputs)[0][0])
        assert ("add_norm_modulate", PATH) in ran
    assert len(graphs) == 2


@torch._dynamo.config.patch(recompile_limit=1)
def test_each_class_has_a_limit_of_graphs_to_itself():
    model, x = Holder(nn.Sequential(nn.LayerNorm(D), nn.RMSNorm(D))), rand(3, D)
    fusenorm.patch(model)
    want, graphs = run(model, x), Graphs()
    for norm in model.inner:
        norm.compile(fullgraph=True, backend=graphs)
    assert_same_results(run(model, x)[0], want[0])
    assert len(graphs) == 2


def test_a_norm_that_cannot_be_fused_runs_its_own_code_and_says_so():
    class Indirect(LlamaRMSNorm):
        variance_epsilon = property(lambda self: self.eps, lambda self, eps: setattr(self, "eps", eps))

    model, inputs = block(Indirect(D))
    assert "inner.norm1" in fusenorm.patch(model).patched
    (got,), ran = run(torch.compile(model, fullgraph=True, backend=Graphs()), *inputs)
    assert_same_bits(got, run(model, *inputs)[0][0])
    assert ran == [("Indirect", "torch"), ("add_norm_modulate", PATH)]


class AddsAndModulates(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.adaln, self.rms = nn.LayerNorm(D), AdaLayerNormContinuous(D, 8), LlamaRMSNorm(D)

    def forward(self, x, branch, condition):
        return self.rms(self.adaln(self.norm(x + branch) * (1 + branch), condition))


def test_the_compiler_gets_the_same_graph_from_patched_leaves():
    """So it fuses them with their neighbours, as it does in the stock model."""
    model, graphs = Holder(AddsAndModulates()), Graphs()
    for prepare in (lambda model: None, fusenorm.patch):
        prepare(model)
        torch.compiler.reset()
        run(torch.compile(model, fullgraph=True, backend=graphs), rand(1, 3, D), rand(1, 3, D), rand(1, 8))
    stock, ours = ([node.target for node in g.graph.nodes if node.op.startswith("call")] for g in graphs)
    assert ours == stock != []


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("apply", [nn.utils.weight_norm, nn.utils.parametrizations.weight_norm], ids=["hook", "new"])
def test_weight_norm(apply):
    fusenorm.patch(model := nn.Sequential(apply(nn.Linear(D, 8, device=DEVICE))))
    x = rand(3, D).float()
    got, ran = run(torch.compile(lambda x: model(x), fullgraph=True, backend=Graphs()), x)
    assert not ran
    assert_same_run((got, [("weight_norm", PATH)]), run(model, x))
