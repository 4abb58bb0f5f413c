"""Patched tiny Wan models, on the kernel path."""

import threading
from collections import Counter
from dataclasses import replace

import pytest
import torch
from support import BF16, DEVICE, DTYPES, FP32, assert_same_bits, cuda_arithmetic

import fusenorm
from fusenorm.bench.wan import TINY, TINY_I2V, TINY_TI2V, WAN_1_3B, WAN_14B, WAN_TI2V_5B
from fusenorm.patching import warmup
from fusenorm.runtime import launch

FAMILIES = {"t2v": TINY, "i2v": TINY_I2V, "ti2v": TINY_TI2V}
PER_BLOCK = Counter(norm_modulate=3, norm_rope=2, add_norm_modulate=2, gated_add=1)


def run(model, inputs):
    with torch.no_grad(), cuda_arithmetic(), fusenorm.trace() as calls:
        return model(**inputs).sample, calls


def check_patched(model, inputs):
    """Patch the model, and assert that it keeps its bits. Returns the trace."""
    want, calls = run(model, inputs)
    assert not calls
    assert want.isfinite().all()
    assert not fusenorm.patch(model).skipped
    got, calls = run(model, inputs)
    assert_same_bits(got, want)
    return calls


@pytest.mark.parametrize("cast", [False, True], ids=["from_pretrained", "to"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("family", FAMILIES)
def test_equal_to_stock(family, dtype, cast):
    wan = FAMILIES[family]
    model = wan.build(dtype, DEVICE)
    calls = check_patched(model.to(dtype) if cast else model, wan.inputs(dtype, DEVICE))
    assert {call.path for call in calls} == {"kernel"}
    per_block = PER_BLOCK + Counter(norm_modulate=int(family == "i2v"))
    assert Counter(call.op for call in calls) == per_block + per_block


@pytest.mark.parametrize("family", ["t2v", "i2v"])
def test_fused_projections(family):
    model = FAMILIES[family].build(BF16, DEVICE)
    model.fuse_qkv_projections()
    assert {call.path for call in check_patched(model, FAMILIES[family].inputs(BF16, DEVICE))} == {"kernel"}


def test_no_cross_attention_norm():
    wan = replace(TINY, config=TINY.config | {"cross_attn_norm": False})
    assert {call.path for call in check_patched(wan.build(BF16, DEVICE), wan.inputs(BF16, DEVICE))} == {"kernel"}


@pytest.mark.parametrize(("weights", "autocast"), [(FP32, BF16), (BF16, BF16), (BF16, torch.float16)], ids=str)
def test_autocast(weights, autocast):
    with torch.autocast(DEVICE, autocast):
        calls = check_patched(TINY.build(weights, DEVICE), TINY.inputs(weights, DEVICE))
    assert {(call.op, call.path) for call in calls} == {("RMSNorm", "torch"), *((op, "kernel") for op in PER_BLOCK)}


def test_qk_norms_kept_in_fp32():
    model = TINY.build(BF16, DEVICE)
    for module in model.modules():
        if isinstance(module, torch.nn.RMSNorm):
            module.float()
    assert {call.path for call in check_patched(model, TINY.inputs(BF16, DEVICE))} == {"kernel"}


@pytest.mark.parametrize("name", ["norm1", "norm2", "norm3", "attn1.norm_q", "attn2.norm_k"])
def test_a_hooked_norm_is_called_and_the_rest_stays_fused(name):
    model = TINY_TI2V.build(BF16, DEVICE)
    model.blocks[1].get_submodule(name).register_forward_hook(lambda module, args, result: result * 1.5)
    calls = check_patched(model, TINY_TI2V.inputs(BF16, DEVICE))
    assert ["hooks" in call.reason for call in calls if call.path != "kernel"] == [True]


@pytest.mark.gpu
@pytest.mark.parametrize("wan", [WAN_1_3B, WAN_14B, WAN_TI2V_5B], ids=lambda wan: wan.name)
def test_real_widths(wan):
    wan = replace(wan, blocks=1, latent=(2, wan.latent[1], 5, 30, 52))
    assert {call.path for call in check_patched(wan.build(BF16, DEVICE), wan.inputs(BF16, DEVICE))} == {"kernel"}


@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILIES)
def test_the_warm_up_compiles_every_kernel_for_every_length(family, fresh, monkeypatch):
    build, threads = launch._compile_and_load, []
    monkeypatch.setattr(launch, "_compile_and_load", lambda *a: threads.append(threading.current_thread()) or build(*a))
    monkeypatch.setattr(launch, "_compiled", {})
    monkeypatch.setattr(warmup, "_warm", set())
    for latent in ((1, 4, 3, 6, 10), (3, 4, 1, 10, 14)):
        wan = replace(FAMILIES[family], latent=latent)
        assert {call.path for call in check_patched(wan.build(BF16, DEVICE), wan.inputs(BF16, DEVICE))} == {"kernel"}
    assert len(threads) == 8  # six for the block, and two for the self-check
    assert threading.current_thread() not in threads
