"""Other libraries inspect, rebind, replace and copy a module's `forward`. A patched one must bear all of it."""

import copy
import gc
import inspect
import pickle
import warnings
import weakref
from types import MethodType

import accelerate
import pytest
import torch
import transformers
from accelerate.state import AcceleratorState
from diffusers.models.normalization import AdaLayerNormContinuous
from diffusers.models.transformers.transformer_wan import WanTransformerBlock
from support import BF16, DEVICE, FP32, GPU, assert_same_bits, is_operation, rand
from tiny import TINY, assert_same_results, run
from torch import nn
from torch.nn.utils import parametrizations, parametrize
from transformers.models.llama import modeling_llama
from transformers.models.llama.modeling_llama import LlamaRMSNorm

import fusenorm

pytestmark = pytest.mark.usefixtures("plain_cpu")  # the interpreter would add only time
PATH = "kernel" if GPU else "torch"
D = 32


def patched_norm():
    report = fusenorm.patch(module := LlamaRMSNorm(D).to(DEVICE, BF16).requires_grad_(False))
    return module, report


def traced(module, *inputs):
    """The result, and the path of each operation."""
    with torch.no_grad(), fusenorm.trace() as calls:
        return module(*inputs), [call.path for call in calls if is_operation(call)]


@pytest.mark.parametrize("family", ["wan", "llama"])
def test_the_signature_is_the_stock_one(family):
    model = TINY[family].build(BF16, DEVICE)
    want = [inspect.signature(module.forward) for module in model.modules()]
    assert fusenorm.patch(model).patched
    assert [inspect.signature(module.forward) for module in model.modules()] == want


@pytest.mark.parametrize("duplicate", [lambda m: m._replicate_for_data_parallel(), copy.copy], ids=["replica", "copy"])
@pytest.mark.parametrize("loaded", [False, True])
def test_a_shallow_copy_is_patched_and_has_its_own_weights_and_settings(duplicate, loaded):
    (module, _), x = patched_norm(), rand(3, D)
    module = pickle.loads(pickle.dumps(module)) if loaded else module
    twin = duplicate(module)
    twin._parameters = {}
    twin.weight, twin.variance_epsilon = rand(D), 0.5
    assert_same_bits(module(x), LlamaRMSNorm.forward(module, x))
    del module
    got, paths = traced(twin, x)
    assert_same_bits(got, LlamaRMSNorm.forward(twin, x))
    assert paths == [PATH]


@pytest.mark.gpu
def test_data_parallels_replicas():
    (module, _), x = patched_norm(), rand(3, D)
    (replica,) = nn.parallel.replicate(module, [0])
    replica.weight = replica.weight * 2
    got, paths = traced(replica, x)
    assert_same_bits(got, module(x) * 2)
    assert paths == [PATH]


def test_a_deep_copy_of_a_parametrized_module_is_patched():
    module, x = nn.GroupNorm(2, D).to(DEVICE), rand(1, D, 3, dtype=FP32)
    fusenorm.patch(parametrize.register_parametrization(module, "weight", nn.Tanh()))
    twin = copy.deepcopy(module)
    del module
    gc.collect()
    with fusenorm.trace() as calls:
        assert_same_bits(copy.copy(twin.forward)(x), nn.GroupNorm.forward(twin, x))
    assert [call.path for call in calls] == ["torch"]


def test_a_forward_that_is_borrowed_from_another_patched_module_is_called():
    module, other = (AdaLayerNormContinuous(D, 8, norm_type="rms_norm").to(DEVICE) for _ in range(2))
    other.norm.eps, inputs = 0.5, (rand(1, 3, D, dtype=FP32), rand(1, 8, dtype=FP32))
    fusenorm.patch(other)
    module.norm.forward = other.norm.forward
    want = module(*inputs)
    fusenorm.patch(module)
    assert_same_bits(module(*inputs), want)


@pytest.fixture
def accelerator():
    yield accelerate.Accelerator(cpu=not GPU, mixed_precision="bf16")
    AcceleratorState._reset_state(reset_partial_state=True)


def test_accelerate_rebinds_the_forward_and_unwraps_it(accelerator):
    stock, h = WanTransformerBlock(D, 16, 2).to(DEVICE), rand(1, 4, D, dtype=FP32)
    inputs = h, h, rand(1, 6, D, dtype=FP32), None
    fusenorm.patch(block := copy.deepcopy(stock))
    stock, block = accelerator.prepare(stock, block)

    def check(fused):
        got, paths = traced(block, *inputs)
        assert_same_bits(got, traced(stock, *inputs)[0])
        assert paths[-1:] == [PATH] * fused

    check(fused=True)
    assert "" in fusenorm.patch(block, strict=True).patched
    twin = copy.deepcopy(block)
    for each in (stock, block):
        accelerator.unwrap_model(each, keep_fp32_wrapper=False)
    check(fused=True)
    for each in (block, twin):
        fusenorm.unpatch(each)
    check(fused=False)
    assert not traced(twin, *inputs)[1]


@pytest.mark.parametrize("patch_first", [False, True], ids=["cached first", "patched first"])
def test_cache_dit(patch_first):
    cache_dit = pytest.importorskip("cache_dit")
    example = TINY["wan"]

    def results(before, after):
        before(model := example.build(BF16, DEVICE))
        pattern = cache_dit.ForwardPattern.Pattern_2
        config = cache_dit.DBCacheConfig(
            Fn_compute_blocks=1, max_warmup_steps=1, residual_diff_threshold=1, num_inference_steps=3
        )
        adapter = cache_dit.BlockAdapter(transformer=model, blocks=model.blocks, forward_pattern=pattern)
        cache_dit.enable_cache(adapter, cache_config=config)
        after(model)
        runs = [run(example, model, example.inputs(BF16, DEVICE)) for _ in range(3)]
        return [t for each, _ in runs for t in each], [[c.path for c in calls if is_operation(c)] for _, calls in runs]

    want, _ = results(id, id)
    got, paths = results(*((fusenorm.patch, id) if patch_first else (id, fusenorm.patch)))
    assert_same_results(got, want)
    assert (paths[0], paths[1]) == ([PATH] * 17, [PATH] * 9)  # the cache skips the second block


def kernelize(module):
    kernels = pytest.importorskip("kernels")
    with kernels.use_kernel_mapping({}, inherit_mapping=False):
        kernels.kernelize(module, mode=kernels.Mode.INFERENCE, device="cuda")


def test_a_layer_that_kernels_has_no_kernel_for_stays_patched(monkeypatch):
    monkeypatch.setattr(LlamaRMSNorm, "kernel_layer_name", "RMSNorm", raising=False)
    module, report = patched_norm()
    for _ in range(2):
        kernelize(module)
        assert traced(module, rand(3, D))[1] == [PATH] and "No longer patched" not in str(report)
    fusenorm.unpatch(module)
    assert "forward" not in vars(module)


REMOVALS = {
    "deleted": lambda module: delattr(module, "forward"),
    "replaced": lambda module: setattr(module, "forward", MethodType(_doubled, module)),
}


@pytest.mark.parametrize("name", REMOVALS)
def test_a_patch_is_not_undone_in_silence(name, monkeypatch):
    monkeypatch.delattr(LlamaRMSNorm, "kernel_layer_name", raising=False)
    module, report = patched_norm()
    with pytest.warns(UserWarning, match="LlamaRMSNorm was removed or replaced"):
        REMOVALS[name](module)
    assert "No longer patched" in str(report)
    vars(module).pop("forward", None)
    assert "No longer patched" not in str(fusenorm.patch(module))
    assert traced(module, rand(3, D))[1] == [PATH]


def test_wrapping_unpatching_and_freeing_give_no_warning():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        modules = [patched_norm()[0] for _ in range(3)]
        accelerate.hooks.add_hook_to_module(modules[0], accelerate.hooks.ModelHook())
        fusenorm.unpatch(modules[1])
        del modules
        gc.collect()
    assert not [warning for warning in caught if "fusenorm" in str(warning.message)]


def _doubled(self, hidden_states):
    return hidden_states * 2


def _zeros(self, hidden_states, *args, **kwargs):
    return hidden_states * 0, None


def _unchanged(self, hidden_states, *args):
    return hidden_states


@pytest.mark.parametrize("inside", [False, True], ids=["the function", "its code"])
@pytest.mark.parametrize(
    ("family", "cls", "other"),
    [
        ("wan", WanTransformerBlock, _unchanged),
        ("llama", LlamaRMSNorm, _doubled),
        ("llama", modeling_llama.LlamaMLP, _doubled),
        ("llama", modeling_llama.LlamaAttention, _zeros),
    ],
)
def test_a_forward_that_is_replaced_after_the_first_call(family, cls, other, inside, monkeypatch):
    """Reloading tools, such as IPython's, replace the code inside a function."""
    example = TINY[family]
    stock, model, inputs = example.build(BF16, DEVICE), example.build(BF16, DEVICE), example.inputs(BF16, DEVICE)
    fusenorm.patch(model)
    before, _ = run(example, model, inputs)
    if inside:
        monkeypatch.setattr(inspect.unwrap(cls.forward), "__code__", other.__code__)
    else:
        monkeypatch.setattr(cls, "forward", other)
    got, _ = run(example, model, inputs)
    assert_same_results(got, run(example, stock, inputs)[0])
    assert not torch.equal(got[0], before[0])


def test_a_transformers_pipeline():
    model = TINY["llama"].build(BF16, DEVICE).model
    pipeline = transformers.FeatureExtractionPipeline(model)
    assert "model.norm" in fusenorm.patch(pipeline).patched
    assert traced(model.norm, rand(3, model.config.hidden_size))[1] == [PATH]
    fusenorm.unpatch(pipeline)
    assert not traced(model.norm, rand(3, model.config.hidden_size))[1]
    with pytest.raises(TypeError, match=r"must be an nn\.Module .* not str"):
        fusenorm.patch("a name")


def test_a_parametrized_module_is_freed():
    """Its class is made for it, and refers to it. So no cache may hold a class."""
    module = AdaLayerNormContinuous(D, 8, norm_type="rms_norm").to(DEVICE)
    parametrizations.weight_norm(module.linear)
    parametrize.register_parametrization(module.norm, "weight", nn.Tanh())
    report = fusenorm.patch(module)
    assert traced(module, rand(1, 3, D, dtype=FP32), rand(1, 8, dtype=FP32))[1]
    weights = [weakref.ref(p) for p in module.parameters()]
    del module
    gc.collect()
    assert report.patched and all(weight() is None for weight in weights)
