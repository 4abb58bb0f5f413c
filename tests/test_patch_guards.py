"""How a patch is installed and guarded, and how it lives with what else is attached to a model."""

import copy
import functools
import pickle
import pickletools
import pkgutil
import weakref

import accelerate
import diffusers
import peft
import pytest
import torch
from diffusers.hooks import FirstBlockCacheConfig, HookRegistry, ModelHook, apply_first_block_cache
from diffusers.models.transformers import transformer_wan
from diffusers.models.transformers.transformer_wan import WanAttnProcessor, WanTransformerBlock
from support import BF16, DEVICE, FP32, GPU, assert_same_bits

import fusenorm
from fusenorm.bench.wan import TINY, TINY_TI2V
from fusenorm.patching import fingerprints
from fusenorm.patching.families import REWRITES

pytestmark = pytest.mark.usefixtures("plain_cpu")  # the interpreter would add only time
PATH = "kernel" if GPU else "torch"
NAMES = [f"blocks.{i}{part}" for i in range(2) for part in ("", ".attn1", ".attn2")]
OPERATIONS = 16  # in two blocks


@pytest.fixture
def model():
    return TINY.build(BF16, DEVICE)


def run(model, dtype=BF16):
    with torch.no_grad(), fusenorm.trace() as calls:
        return model(**TINY.inputs(dtype, DEVICE)).sample, calls


def check_same(model, want, operations=OPERATIONS):
    got, calls = run(model, want.dtype)
    assert_same_bits(got, want)
    assert [call.path for call in calls if hasattr(fusenorm, call.op)] == [PATH] * operations
    return [call for call in calls if not hasattr(fusenorm, call.op)]


def test_patching_changes_nothing_else_and_can_be_repeated_and_undone(model):
    def looks():
        return (
            str(model),
            [(k, id(v)) for k, v in model.state_dict(keep_vars=True).items()],
            [*map(type, model.modules())],
        )

    (want, _), before, attributes = run(model), looks(), [set(vars(module)) for module in model.modules()]
    for _ in range(2):
        report = fusenorm.patch(model, strict=True)
        assert (report.patched, report.skipped) == (NAMES, {})
        assert not check_same(model, want)
    assert looks() == before
    assert str(report).splitlines()[:2] == ["fusenorm: 6 modules patched, 0 skipped", "  blocks.*           2  fused"]
    assert not run(TINY.build(BF16, DEVICE))[1]  # other instances stay stock
    fusenorm.unpatch(model)
    check_same(model, want, operations=0)
    assert [set(vars(module)) for module in model.modules()] == attributes


def test_no_weight_is_kept(model):
    stock = copy.deepcopy(model)
    fusenorm.patch(model)
    run(model)
    state = {name: value * 1.25 for name, value in model.state_dict().items()}
    for each in (stock, model):
        each.load_state_dict(state, assign=True)
        each.to(FP32)
    check_same(model, run(stock, FP32)[0])


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_patched_and_uses_its_own_weights(model, duplicate):
    want, _ = run(model)
    fusenorm.patch(model)
    twin = duplicate(model)
    for parameter in model.parameters():
        parameter.zero_()
    check_same(twin, want)


def test_the_pickle_format(model):
    """Version 1 names one class of fusenorm. Stored models need it for good."""
    want, _ = run(model)
    fusenorm.patch(model)
    names = {name for op, name, _ in pickletools.genops(pickle.dumps(model, 2)) if op.name == "GLOBAL"}
    assert {name for name in names if "fusenorm" in name} == {"fusenorm.patching.installed Site"}
    getter, (site, method) = model.blocks[0].forward.__reduce__()
    assert (getter, site.__reduce__()[1], method) == (getattr, (model.blocks[0], 1), "forward")
    for module in map(model.get_submodule, NAMES):
        module.forward = pkgutil.resolve_name("fusenorm.patching.installed:Site")(module, 1).forward
    check_same(model, want)


def test_del_frees_the_weights_at_once():
    model = TINY.build(BF16, DEVICE)
    fusenorm.patch(model)
    run(model)
    weight = weakref.ref(model.blocks[0].attn1.to_q.weight)
    del model
    assert weight() is None


def test_a_pipeline(model):
    pipeline = diffusers.WanPipeline(None, None, None, diffusers.UniPCMultistepScheduler(), model, copy.deepcopy(model))
    want, _ = run(model)
    assert fusenorm.patch(pipeline).patched == [f"transformer{n}.{name}" for n in ("", "_2") for name in NAMES]
    check_same(pipeline.transformer_2, want)
    fusenorm.unpatch(pipeline)
    check_same(model, want, operations=0)


class Doubles(ModelHook):
    def post_forward(self, module, output):
        return output * 2


class Replaces(ModelHook):
    def new_forward(self, module, *args, **kwargs):
        return self.fn_ref.original_forward(*args, **kwargs) * 2


class AccelerateDoubles(accelerate.hooks.ModelHook):
    def post_forward(self, module, output):
        return output * 2


def diffusers_hook(hook, module, name="test"):
    HookRegistry.check_if_exists_or_initialize(module).register_hook(hook, name)


def stacked_hooks(model):
    accelerate.hooks.add_hook_to_module(model.blocks[0], AccelerateDoubles())
    diffusers_hook(Replaces(), model.blocks[0])
    diffusers_hook(Doubles(), model.blocks[0], "outer")


def removed_hooks(model):
    for module in (model.blocks[0], model.blocks[0].norm1):
        accelerate.hooks.add_hook_to_module(module, AccelerateDoubles())
        accelerate.hooks.remove_hook_from_module(module)


def lora(model):
    torch.manual_seed(0)
    model.add_adapter(peft.LoraConfig(r=2, target_modules=["to_q", "to_k", "to_out.0"], init_lora_weights=False))


def first_block_cache(model):
    apply_first_block_cache(model, FirstBlockCacheConfig(threshold=0))
    model.register_forward_pre_hook(lambda module, args: module._diffusers_hook.reset_stateful_hooks())
    forward = model.forward

    def in_context(**inputs):
        with model.cache_context("test"):
            return forward(**inputs)

    HookRegistry.check_if_exists_or_initialize(model)
    model.forward = in_context


def group_offload(**options):
    return lambda model: model.enable_group_offload(torch.device(DEVICE), **options)


ATTACHMENTS = {
    "diffusers hook": lambda model: diffusers_hook(Doubles(), model.blocks[0]),
    "diffusers new_forward": lambda model: diffusers_hook(Replaces(), model.blocks[0].attn1),
    "accelerate hook": lambda model: accelerate.hooks.add_hook_to_module(model.blocks[1], AccelerateDoubles()),
    "stacked hooks": stacked_hooks,
    "removed hooks": removed_hooks,
    "LoRA": lora,
    "FirstBlockCache": first_block_cache,
    "block offload": group_offload(offload_type="block_level", num_blocks_per_group=1),
    "leaf offload": group_offload(offload_type="leaf_level"),
    "sequential offload": lambda model: accelerate.cpu_offload(model, torch.device(DEVICE)),
    "fp8 storage": lambda model: model.enable_layerwise_casting(torch.float8_e4m3fn, BF16),
    "attention back end": lambda model: [
        m.set_attention_backend("_native_math") for m in model.blocks[0].children() if hasattr(m, "processor")
    ],
}


@pytest.mark.parametrize("patch_first", [False, True], ids=["attached first", "patched first"])
@pytest.mark.parametrize("name", ATTACHMENTS)
def test_attachments(model, name, patch_first):
    stock = copy.deepcopy(model)
    ATTACHMENTS[name](stock)
    want, _ = run(stock)
    if patch_first:
        fusenorm.patch(model)
    ATTACHMENTS[name](model)
    assert fusenorm.patch(model, strict=True).patched == NAMES
    got, calls = run(model)
    assert_same_bits(got, want)
    assert [call.path for call in calls if call.op == "norm_rope"] == [PATH] * 4
    hooks_on_norms = name in ("leaf offload", "sequential offload")
    assert hooks_on_norms or [call.path for call in calls] == [PATH] * OPERATIONS
    fusenorm.unpatch(model)
    check_same(model, want, operations=0)


def test_the_patch_outlives_a_hook_that_was_there_first(model):
    want, _ = run(model)
    diffusers_hook(Replaces(), model.blocks[0])
    fusenorm.patch(model)
    model.blocks[0]._diffusers_hook.remove_hook("test")
    check_same(model, want)


def test_a_global_hook_sees_every_norm(model):
    fusenorm.patch(model)
    seen = []
    with torch.nn.modules.module.register_module_forward_hook(lambda module, args, result: seen.append(module)):
        run(model)
    assert all(module in seen for name, module in model.named_modules() if "norm" in name)


class Halves(WanAttnProcessor):
    def __call__(self, *args, **kwargs):
        return super().__call__(*args, **kwargs) / 2


def test_a_custom_processor_is_left_alone(model):
    stock = copy.deepcopy(model)
    fusenorm.patch(model)
    for each in (stock, model):
        each.blocks[0].attn1.set_processor(Halves())
    want, _ = run(stock)
    assert [(call.op, "Halves" in call.reason) for call in check_same(model, want, 14)] == [("WanAttention", True)]
    with pytest.raises(RuntimeError, match=r"attn1 +1 +skipped.*Halves"):
        fusenorm.patch(stock, strict=True)
    check_same(stock, want, operations=0)
    assert list(fusenorm.patch(stock).skipped) == ["blocks.0.attn1"]
    check_same(stock, want, 14)


def test_a_replaced_forward_is_left_alone(model):
    forward = model.blocks[1].forward
    model.blocks[1].forward = lambda *args: forward(*args) * 2
    want, _ = run(model)
    assert fusenorm.patch(model).skipped == {"blocks.1": "something has replaced its forward"}
    check_same(model, want, 12)


def test_changed_source_is_skipped_and_reported(model, monkeypatch):
    original, early = WanTransformerBlock.forward, copy.deepcopy(model)
    fusenorm.patch(early)
    monkeypatch.setattr(WanTransformerBlock, "forward", functools.wraps(original)(lambda *args: original(*args) * 2))
    want, _ = run(model)
    report = fusenorm.patch(model)
    assert list(report.skipped) == ["blocks.0", "blocks.1"]
    assert "WanTransformerBlock.forward is not one that this fusenorm knows" in str(report)
    assert not check_same(model, want, 8)
    assert [call.op for call in check_same(early, want, 8)] == ["WanTransformerBlock"] * 2


def test_a_fingerprint_follows_the_code_and_not_its_prose():
    def variant(number):
        if number == 0:

            def f(x: int) -> int:
                """Prose."""
                return x + 1  # more prose

        elif number == 1:

            def f(x):
                return x + 1

        else:

            def f(x):
                return x + 1.0

        return fingerprints.fingerprint(f)

    assert variant(0) == variant(1) != variant(2)


def test_the_installed_diffusers_is_known():
    for name in {name for rewrite in REWRITES for name in rewrite.functions}:
        assert f"diffusers {diffusers.__version__}" in sum(fingerprints.known()[name].values(), [])  # noqa: RUF017


def test_attention_goes_through_diffusers_dispatch(model, monkeypatch):
    def recorded():
        seen = []

        def dispatch(*tensors, **options):
            seen.append(([(t.shape, t.stride()) for t in tensors], options))
            return tensors[0]

        monkeypatch.setattr(transformer_wan, "dispatch_attention_fn", dispatch)
        run(model)
        return seen

    monkeypatch.setattr(WanAttnProcessor, "_parallel_config", "the parallel configuration")
    want = recorded()
    fusenorm.patch(model)
    assert recorded() == want


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("wan", [TINY, TINY_TI2V], ids=["t2v", "ti2v"])
def test_training_keeps_every_gradient(wan, checkpointing):
    stock, model = (wan.build(FP32, DEVICE).requires_grad_().train() for _ in range(2))
    fusenorm.patch(model)
    with fusenorm.trace() as calls:
        for each in (stock, model):
            if checkpointing:
                each.enable_gradient_checkpointing()
            each.loss = each(**wan.inputs(FP32, DEVICE)).sample.square().mean()
    assert [(call.path, "needs a gradient" in call.reason) for call in calls] == [("torch", True)] * OPERATIONS
    assert_same_bits(model.loss, stock.loss)
    torch.testing.assert_close(*(torch.autograd.grad(each.loss, [*each.parameters()]) for each in (model, stock)))


def test_fp64_runs_the_stock_block():
    model = TINY.build(FP32, DEVICE).double()
    want, _ = run(model, torch.float64)
    fusenorm.patch(model)
    got, calls = run(model, torch.float64)
    assert_same_bits(got, want)
    assert {call.path for call in calls} == {"torch"}


def test_compile_repeated_blocks_compiles_the_stock_block(model):
    want, _ = run(model)
    fusenorm.patch(model)
    graphs = []
    model.compile_repeated_blocks(fullgraph=True, backend=lambda graph, inputs: graphs.append(graph) or graph)
    check_same(model, want, operations=0)
    assert len(graphs) == 1


def test_torch_compile_of_the_whole_model(model):
    want, _ = run(model)
    fusenorm.patch(model)
    check_same(torch.compile(model, fullgraph=True, backend="eager"), want, operations=0)
