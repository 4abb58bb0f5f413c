"""What people stack on a model, attached before `patch` and after it. The twin that is compared with stays stock."""

import copy
import pickle

import accelerate
import diffusers
import peft
import pytest
import torch
import transformers
from diffusers.hooks import HookRegistry, ModelHook
from diffusers.models.transformers.transformer_flux import FluxAttnProcessor, FluxIPAdapterAttnProcessor
from support import BF16, DEVICE, FP32, GPU, assert_same_bits, is_operation, rand
from tiny import DIFFUSION, OTHERS, TINY, assert_same_results, repeats, run

import fusenorm
from fusenorm.patching.installed import NEEDS_GRADIENT

pytestmark = pytest.mark.usefixtures("plain_cpu")  # the interpreter would add only time
PATH = "kernel" if GPU else "torch"
either_order = pytest.mark.parametrize("patch_first", [False, True], ids=["attached first", "patched first"])


def blocks(model):
    return getattr(model, "transformer_blocks", None) or model.blocks


def attentions(model):
    return [module for module in model.modules() if hasattr(module, "processor")]


def check_attached(family, attach, patch_first, passes=lambda model: [{}], dtype=BF16):
    """`attach` may return the model to use. `passes` yields the further inputs of each pass. Returns the trace."""
    example = TINY[family]

    def attached(model):
        torch.manual_seed(0)
        return result if isinstance(result := attach(model), torch.nn.Module) else model

    def results(model):
        runs = [run(example, model, example.inputs(dtype, DEVICE) | more) for more in passes(model)]
        return [t for each, _ in runs for t in each], [call for _, calls in runs for call in calls]

    (want, calls), model = results(attached(example.build(BF16, DEVICE))), example.build(BF16, DEVICE)
    assert not calls
    if patch_first:
        fusenorm.patch(model)
    model = attached(model)
    if not patch_first:
        fusenorm.patch(model)
    got, calls = results(model)
    assert_same_results(got, want)
    assert {call.path for call in calls if is_operation(call)} == {PATH}
    assert family not in DIFFUSION or any(call.op == "norm_rope" for call in calls)
    fusenorm.unpatch(model)
    got, after = results(model)
    assert_same_results(got, want)
    assert not after
    return [call for call in calls if "as quick at this size" not in call.reason]


class Doubles(ModelHook):
    def post_forward(self, module, output):
        return output * 2 if isinstance(output, torch.Tensor) else tuple(t * 2 for t in output)


class Replaces(ModelHook):
    def new_forward(self, module, *args, **kwargs):
        return Doubles().post_forward(module, self.fn_ref.original_forward(*args, **kwargs))


class AccelerateDoubles(accelerate.hooks.ModelHook):
    post_forward = Doubles.post_forward


def diffusers_hook(hook, module, name="test"):
    HookRegistry.check_if_exists_or_initialize(module).register_hook(hook, name)


def stacked_hooks(model):
    accelerate.hooks.add_hook_to_module(blocks(model)[0], AccelerateDoubles())
    diffusers_hook(Replaces(), blocks(model)[0])
    diffusers_hook(Doubles(), blocks(model)[0], "outer")


def removed_hooks(model):
    for module in blocks(model)[0].modules():
        accelerate.hooks.add_hook_to_module(module, AccelerateDoubles())
        accelerate.hooks.remove_hook_from_module(module)


def lora(*steps):
    def attach(model):
        model.add_adapter(peft.LoraConfig(r=2, target_modules=["to_q", "to_k", "to_out.0"], init_lora_weights=False))
        for step in steps:
            getattr(model, step)()

    return attach


def math_attention(model):
    for module in attentions(model):
        module.processor._attention_backend = "_native_math"


# These leave every norm plain, so nothing falls back.
HARMLESS = {
    "diffusers hook": lambda model: diffusers_hook(Doubles(), blocks(model)[0]),
    "diffusers new_forward": lambda model: diffusers_hook(Replaces(), attentions(blocks(model))[0]),
    "stacked hooks": stacked_hooks,
    "removed hooks": removed_hooks,
    "LoRA": lora(),
    "LoRA, fused": lora("fuse_lora"),
    "LoRA, unloaded": lora("unload_lora"),
    "block offload": lambda model: model.enable_group_offload(
        DEVICE, offload_type="block_level", num_blocks_per_group=1
    ),
    "fp8 storage": lambda model: model.enable_layerwise_casting(torch.float8_e4m3fn, BF16),
    "attention back end": math_attention,
    "deepcopy": copy.deepcopy,
    "pickle": lambda model: pickle.loads(pickle.dumps(model)),
}


@either_order
@pytest.mark.parametrize("name", HARMLESS)
@pytest.mark.parametrize("family", ["wan", "flux", "qwen_image_edit", *repeats("hunyuan_video", "ltx2")])
def test_what_leaves_everything_fused(family, name, patch_first):
    calls = check_attached(family, HARMLESS[name], patch_first)
    assert all(is_operation(call) for call in calls)


@either_order
@pytest.mark.parametrize("family", [family for family in TINY if family != "oobleck"])
def test_sequential_cpu_offload(family, patch_first):
    """Each norm's weight arrives in its own hook, so it is called. The norm's own patch then runs inside that."""
    calls = check_attached(family, lambda m: accelerate.cpu_offload(m.cpu(), torch.device(DEVICE)), patch_first)
    assert all("hooks" in call.reason for call in calls if not is_operation(call))


@either_order
@pytest.mark.parametrize("family", TINY)
def test_whole_model_cpu_offload(family, patch_first):
    check_attached(family, lambda m: accelerate.cpu_offload_with_hook(m.cpu(), torch.device(DEVICE))[0], patch_first)


@either_order
@pytest.mark.parametrize("family", ["wan", "flux", "hunyuan_video", "ltx"])
def test_leaf_offload(family, patch_first):
    def attach(model):
        model.enable_group_offload(DEVICE, offload_type="leaf_level", use_stream=GPU)

    check_attached(family, attach, patch_first, lambda model: [{}, {}])


@either_order
@pytest.mark.parametrize("family", ["flux", "llama", "wav2vec2"])
def test_a_cast(family, patch_first):
    check_attached(family, lambda model: torch.nn.Module.to(model, FP32), patch_first, dtype=FP32)


@either_order
@pytest.mark.parametrize("duplicate", ["deepcopy", "pickle"])
@pytest.mark.parametrize("family", ["llama", "t5", "oobleck"])
def test_copies_of_patched_leaves(family, duplicate, patch_first):
    def attach(model):
        for module in model.modules():
            if "weight" in vars(module):  # the older weight norm leaves a weight with a graph, which cannot be copied
                module.weight = module.weight.detach()
        return HARMLESS[duplicate](model)

    check_attached(family, attach, patch_first)


@either_order
def test_peft_wraps_a_norm_that_it_trains(patch_first):
    config = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["input_layernorm"], init_lora_weights=False)
    calls = check_attached("llama", lambda model: peft.inject_adapter_in_model(config, model).eval(), patch_first)
    assert sum(call.op == "norm_modulate" for call in calls) == 5


CACHES = {
    "first block": lambda now: diffusers.FirstBlockCacheConfig(threshold=0.5),
    "pyramid": lambda now: diffusers.PyramidAttentionBroadcastConfig(2, current_timestep_callback=now),
    "faster": lambda now: diffusers.FasterCacheConfig(
        spatial_attention_timestep_skip_range=(-1, 799), current_timestep_callback=now,
        attention_weight_callback=lambda _: 0.5, is_guidance_distilled=True, tensor_format="BCHW",
    ),
    "taylor": lambda now: diffusers.TaylorSeerCacheConfig(cache_interval=2, disable_cache_before_step=2),
    "magnitude": lambda now: diffusers.MagCacheConfig(mag_ratios=torch.ones(5), num_inference_steps=5),
}  # fmt: skip


@either_order
@pytest.mark.parametrize("name", CACHES)
def test_cache_hooks(name, patch_first):
    def attach(model):
        model.enable_cache(CACHES[name](lambda: model.now))

    def passes(model):
        model._reset_stateful_cache()
        for step in range(5):
            model.now = 800 - step
            with model.cache_context("test"):
                yield {"timestep": torch.full((2,), model.now / 1000, device=DEVICE)}

    calls = check_attached("flux", attach, patch_first, passes)
    assert sum(call.op == "norm_rope" for call in calls) < 5 * 12  # the cache skipped something


@either_order
@pytest.mark.parametrize("family", ["wan", "flux", "flux2"])
def test_fused_projections(family, patch_first):
    calls = check_attached(family, lambda model: model.fuse_qkv_projections(), patch_first)
    assert all(is_operation(call) for call in calls)


@either_order
@pytest.mark.parametrize("family", ["flux", "qwen_image", "ltx"])
def test_a_custom_processor_is_called_and_the_rest_stays_fused(family, patch_first):
    def attach(model):
        module = attentions(blocks(model))[0]

        class Custom(type(module.processor)):
            def __call__(self, attn, hidden_states, *args, **kwargs):
                return super().__call__(attn, hidden_states / 2, *args, **kwargs)

        module.set_processor(Custom())

    calls = check_attached(family, attach, patch_first)
    assert ["Custom" in call.reason for call in calls if not is_operation(call)] == [True] * patch_first


@either_order
def test_ip_adapter_and_controlnet_inputs(patch_first):
    def attach(model):
        for block in blocks(model):
            block.attn.set_processor(FluxIPAdapterAttnProcessor(96, 20, device=DEVICE, dtype=BF16))

    residuals = {"controlnet_block_samples": [rand(2, 6, 96)], "controlnet_single_block_samples": [rand(2, 6, 96)]}
    image = [rand(2, 4, 20)]

    def passes(model):
        return [residuals | {"joint_attention_kwargs": {"ip_hidden_states": image}}]

    calls = check_attached("flux", attach, patch_first, passes)
    assert sum(call.op == "norm_rope" for call in calls) == 4  # the single blocks keep the stock processor
    assert sum(call.op == "add_norm_modulate" for call in calls) == 4


def test_an_unknown_keyword_reaches_the_stock_code():
    def passes(model):
        return [{"joint_attention_kwargs": {"novel": 1}}, {}]

    calls = check_attached("flux", lambda model: None, True, passes)
    assert {call.reason for call in calls if call.op == "FluxAttention"} == {"it was given novel"}


@either_order
def test_hooks_that_write_to_their_input(patch_first):
    def attach(model):
        kept = []
        model.single_transformer_blocks[0].register_forward_hook(lambda module, args, out: kept.append(out[1]))
        model.single_transformer_blocks[1].norm.register_forward_pre_hook(lambda module, args: args[0].mul_(2))
        model.norm_out.register_forward_hook(lambda module, args, out: out + kept.pop())

    check_attached("flux", attach, patch_first)


@either_order
@pytest.mark.parametrize("family", [*DIFFUSION, "qwen3", "wav2vec2"])
def test_training_with_gradient_checkpointing(family, patch_first):
    example = TINY[family]
    stock, model = (example.build(FP32, DEVICE).requires_grad_() for _ in range(2))
    if patch_first:
        fusenorm.patch(model)
    for each in (stock, model):
        each.gradient_checkpointing_enable() if family in OTHERS else each.enable_gradient_checkpointing()
    fusenorm.patch(model)

    def loss_and_gradients(each):
        torch.manual_seed(0)
        loss = each.train(family != "wav2vec2")(**example.inputs(FP32, DEVICE))[0].square().mean()
        return loss, torch.autograd.grad(loss, [*each.parameters()], allow_unused=True)

    with fusenorm.trace() as calls:
        (loss, got), (stock_loss, want) = loss_and_gradients(model), loss_and_gradients(stock)
    assert NEEDS_GRADIENT in {call.reason for call in calls}
    assert {call.op for call in calls if call.op.endswith("_backward")} <= {"weight_norm_backward"}
    assert_same_bits(loss, stock_loss)
    torch.testing.assert_close(got, want)


@pytest.mark.parametrize("family", ["flux", "llama", "oobleck"])
def test_save_pretrained(family, tmp_path):
    example = TINY[family]
    model = example.build(FP32, DEVICE)
    model.save_pretrained(tmp_path / "stock")
    assert fusenorm.patch(model).patched
    model.save_pretrained(tmp_path / "patched")
    for file in (tmp_path / "stock").iterdir():
        assert (tmp_path / "patched" / file.name).read_bytes() == file.read_bytes()


def test_a_pipelines_every_component_is_patched_and_restored():
    vae = diffusers.AutoencoderOobleck(**TINY["oobleck"].config)
    parts = {"transformer": TINY["flux"].build(BF16, DEVICE), "text_encoder_2": TINY["t5"].build(BF16, DEVICE)}
    clip = transformers.CLIPTextModel(transformers.CLIPTextConfig(hidden_size=16, num_hidden_layers=1, vocab_size=8))
    pipeline = diffusers.FluxPipeline(None, None, clip, None, tokenizer_2=None, **parts)
    pipeline.register_modules(vae=vae)
    modules = [m for part in (vae, clip, *parts.values()) for m in part.modules()]

    def state():
        return [(set(vars(m)), [set(vars(hook)) for hook in m._forward_pre_hooks.values()]) for m in modules]

    before, report = state(), fusenorm.patch(pipeline, strict=True)
    assert {name.partition(".")[0] for name in report.patched} == {"vae", "text_encoder", *parts}
    assert fusenorm.patch(pipeline) == report
    assert state() != before
    fusenorm.unpatch(pipeline)
    assert state() == before
    assert isinstance(pipeline.transformer.transformer_blocks[0].attn.processor, FluxAttnProcessor)
