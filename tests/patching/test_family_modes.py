"""The ways of calling a family that its example inputs leave out, and the irregular families under others' tools."""

import copy

import accelerate
import pytest
import torch
import torch.nn.functional as F
from diffusers.models import attention_dispatch
from diffusers.models.transformers import transformer_qwenimage21 as qwen
from support import BF16, DEVICE, FP32, GPU, assert_same_bits, cuda_arithmetic, is_operation, rand
from tiny import IRREGULAR, assert_same_results, changed, check_patched, repeats, run
from torch.nn.attention import SDPBackend, sdpa_kernel

import fusenorm
from fusenorm import Norm
from fusenorm.bench.case import tensors_in
from fusenorm.patching import masks, streams
from fusenorm.patching.installed import NEEDS_GRADIENT

PATH = "kernel" if GPU else "torch"


def check(example, **inputs):
    calls = check_patched(example, example.build(BF16, DEVICE), example.inputs(BF16, DEVICE) | inputs)
    assert {(is_operation(call), call.path) for call in calls} == {(True, PATH)}
    return [call.op for call in calls]


def test_z_image_with_prompts_of_two_lengths(plain_cpu):
    assert "norm_rope" in check(changed(IRREGULAR["z_image"], {"batch": 2, "text": 33}, n_layers=1))


def test_z_image_with_a_reference_image(plain_cpu):
    inputs = {"x": [[rand(4, 1, 4, 4), rand(4, 1, 4, 6)]], "cap_feats": [[rand(3, 20), rand(2, 20)]]}
    inputs |= {"siglip_feats": [None], "image_noise_mask": [[0, 1]]}
    assert "gated_add" in check(changed(IRREGULAR["z_image"], n_layers=1), **inputs)


def test_a_norm_before_an_add_keeps_the_sign_of_zero(plain_cpu):
    h, x, norm = -torch.zeros(1, 2, 32, device=DEVICE, dtype=BF16), rand(1, 2, 32), Norm("rms_unfused")
    with cuda_arithmetic(), fusenorm.trace() as calls:
        assert_same_bits(streams.add_normed(h, streams.Normed(x, norm), h[:, :1]), h + h[:, :1] * norm(x))
    assert [(call.op, call.path) for call in calls] == [("norm_modulate", PATH)]


def test_qwen_image_21_with_one_modulation(plain_cpu):
    assert "norm_rope" in check(changed(IRREGULAR["qwen_image_21"], {"padded": False}, causal_condition=False))


def test_qwen_image_21s_cache(plain_cpu):
    example = IRREGULAR["qwen_image_21"]
    model, inputs = example.build(BF16, DEVICE), example.inputs(BF16, DEVICE)

    def two_steps():
        cache = qwen.QwenImage21KVCache(2)
        runs = [run(example, model, inputs | {"kv_cache": cache, "kv_cache_mode": m}) for m in ("extract", "cached")]
        return [*runs[0][0], *runs[1][0], *cache.get_layer(1).get()], runs[1][1]

    want, _ = two_steps()
    fusenorm.patch(model, strict=True)
    got, calls = two_steps()
    assert_same_results(got, want)
    assert [call.path for call in calls if call.op == "norm_rope"] == [PATH] * 4


def test_qwen_image_21s_flex_attention_is_left_as_it_is():
    model = IRREGULAR["qwen_image_21"].build(BF16, DEVICE)
    model.set_attn_processor(qwen.QwenImage21FlexAttnProcessor())
    patched = fusenorm.patch(model, strict=True).patched
    assert ("transformer_blocks.0" in patched, "transformer_blocks.0.attn" in patched) == (True, False)


def square_masks(monkeypatch, prepare=lambda attention: None):
    """The dtypes of HunyuanVideo 1.5's masks. A block's results include those for padding, which show the fill."""
    sizes = {"grid": (2, 8, 9)} if GPU else {}
    example, seen = changed(IRREGULAR["hunyuan_video_15"], sizes, num_layers=1), []
    block = (model := example.build(BF16, DEVICE)).transformer_blocks[0]
    prepare(block.attn)
    results, among = [], masks.among
    block.register_forward_hook(lambda module, args, result: results.append(result))
    monkeypatch.setattr(
        "fusenorm.patching.families.hunyuan_video.among", lambda *args: seen.append(among(*args)) or seen[-1]
    )
    check_patched(example, model, example.inputs(BF16, DEVICE))
    assert_same_results(*results)
    return [mask.dtype for mask in seen]


KERNELS = ["MATH", *(["EFFICIENT_ATTENTION", "CUDNN_ATTENTION"] if GPU else ["FLASH_ATTENTION"])]


@pytest.mark.parametrize("kernel", KERNELS)
def test_pytorchs_attention_gets_an_additive_mask(kernel, plain_cpu, monkeypatch):
    with sdpa_kernel([getattr(SDPBackend, kernel), SDPBackend.MATH], set_priority=True):
        assert square_masks(monkeypatch) == [BF16]


@pytest.mark.parametrize("change", ["back end", "function", "private name", "fill"])
def test_any_other_attention_gets_a_boolean_mask(change, plain_cpu, monkeypatch):
    def prepare(attention, stock=F.scaled_dot_product_attention):
        if change == "back end":
            attention.processor._attention_backend = attention_dispatch.AttentionBackendName("_native_math")
        elif change == "function":
            monkeypatch.setattr(F, "scaled_dot_product_attention", lambda *args, **kwargs: stock(*args, **kwargs))
        elif change == "private name":
            monkeypatch.delattr(torch, "_fused_sdp_choice")
        else:
            monkeypatch.setattr(masks, "_FILLS", (-1.0,))
            monkeypatch.setattr(masks, "_fills", {})

    assert square_masks(monkeypatch, prepare) == [torch.bool]


def shortened(family):
    return changed(IRREGULAR[family], **{"n_layers" if family == "z_image" else "num_layers": 1})


@pytest.mark.parametrize("family", IRREGULAR)
def test_the_attention_back_end_gets_what_stock_gives_it(family, plain_cpu, monkeypatch):
    example, seen = changed(shortened(family), {"batch": 2}), []
    model = example.build(BF16, DEVICE)

    def dispatch(*tensors, attn_mask, **options):
        masked = attn_mask is not None and attn_mask.tolist()
        seen.append(([(t.shape, t.stride()) for t in tensors], masked, options))
        return tensors[0]

    monkeypatch.setattr(f"{type(model).__module__}.dispatch_attention_fn", dispatch)
    assert "norm_rope" in {call.op for call in check_patched(example, model, example.inputs(BF16, DEVICE))}
    assert seen[: len(seen) // 2] == seen[len(seen) // 2 :] != []


@pytest.mark.parametrize("family", ["z_image", *repeats("qwen_image_21", "hunyuan_video_15")])
def test_sequential_offload(family, plain_cpu):
    example = shortened(family)
    model = accelerate.cpu_offload(example.build(BF16, "cpu"), torch.device(DEVICE))
    calls = check_patched(example, model, example.inputs(BF16, DEVICE))
    assert ("norm_rope", PATH) in {(call.op, call.path) for call in calls}


@pytest.mark.parametrize("family", ["z_image", *repeats("qwen_image_21", "hunyuan_video_15")])
def test_training_with_gradient_checkpointing(family, plain_cpu):
    example = shortened(family)
    (stock := example.build(FP32, DEVICE).requires_grad_().train()).enable_gradient_checkpointing()
    fusenorm.patch(model := copy.deepcopy(stock), strict=True)

    def step(each):
        loss = next(iter(tensors_in(each(**example.inputs(FP32, DEVICE))))).square().mean()
        return loss, torch.autograd.grad(loss, [*each.parameters()], allow_unused=True)

    with fusenorm.trace() as calls:
        (loss, got), (stock_loss, want) = step(model), step(stock)
    assert NEEDS_GRADIENT in {call.reason for call in calls}
    assert {call.op for call in calls if call.op.endswith("_backward")} <= {"weight_norm_backward"}
    assert_same_bits(loss, stock_loss)
    torch.testing.assert_close(got, want)


@pytest.mark.whole_matrix
@pytest.mark.parametrize("family", IRREGULAR)
def test_each_block_compiles_to_one_graph(family, plain_cpu):
    example = shortened(family)
    model, inputs = example.build(BF16, DEVICE), example.inputs(BF16, DEVICE)
    want = example.run(model, inputs)
    fusenorm.patch(model, strict=True)
    torch.compiler.reset()
    for block in model.layers if family == "z_image" else model.transformer_blocks:
        block.compile(fullgraph=True, backend="eager")
    with fusenorm.trace() as calls:
        assert_same_results(example.run(model, inputs), want)
    assert ("norm_rope", PATH) in {(call.op, call.path) for call in calls}
