"""The report says what was patched and what was not, and calls nothing fused until a kernel has run."""

import pytest
import torch
import transformers
from support import BF16, DEVICE, FP32, rand
from tiny import TINY
from tiny_conv import AUTOENCODERS, UNETS
from torch import nn
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3Attention
from transformers.models.llama.modeling_llama import LlamaRMSNorm

import fusenorm

D = 32


class NarrowNorm(nn.Module):
    """An RMSNorm with no upcast."""

    def __init__(self, weighted=True):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(D)) if weighted else None

    def forward(self, x):
        y = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)
        return y if self.weight is None else y * self.weight


def test_blocks_and_leaves_are_listed_apart():
    report = fusenorm.patch(TINY["wan"].build(BF16, DEVICE))
    assert report.blocks == [f"blocks.{i}{part}" for i in range(2) for part in ("", ".attn1", ".attn2")]
    assert sorted([*report.blocks, *report.leaves]) == sorted(report.patched)
    assert not report.unrecognised
    assert "fused" not in str(report)


def test_calls_are_counted_once_the_model_has_run():
    model = nn.Sequential(LlamaRMSNorm(D), LlamaRMSNorm(D), nn.LayerNorm(D), NarrowNorm()).to(DEVICE, BF16)
    report, other = fusenorm.patch(model.requires_grad_(False)), fusenorm.patch(stranger := LlamaRMSNorm(D))
    assert (report.fused, report.not_fused) == (0, {})
    model(rand(2, D))
    with fusenorm.trace() as calls:
        model(rand(2, D))
        model[0](hidden_states=rand(2, D))
    assert [call.path for call in calls] == ["kernel", "kernel", "kernel", "torch"]
    assert (report.fused, report.not_fused) == (6, {"it was not given one plain tensor, by position": 1})
    assert str(report).splitlines() == [
        "fusenorm: 3 modules patched, 0 skipped",
        "Patched leaves",
        "  *     3  6 of 7 calls fused",
        "Not recognised. For these, use fusenorm.compile",
        "  *     1  NarrowNorm",
        "Calls so far: 6 fused, 1 not",
        "       1  it was not given one plain tensor, by position",
    ]
    assert fusenorm.patch(model).fused == 6
    assert other.fused == 0 and stranger.training


def test_an_operation_that_runs_in_pytorch_is_not_counted_as_fused(monkeypatch):
    monkeypatch.setenv("FUSENORM_DISABLE", "1")
    example = TINY["wan"]
    report = fusenorm.patch(model := example.build(BF16, DEVICE))
    model(**example.inputs(BF16, DEVICE))
    assert (report.fused, report.not_fused["FUSENORM_DISABLE is set"]) == (0, 17)


def test_repeated_blocks_with_no_rewrite_are_named():
    report = fusenorm.patch(TINY["llama"].build(BF16, DEVICE))
    assert not report.blocks
    assert report.unrecognised == {f"model.layers.{i}": "LlamaDecoderLayer" for i in range(2)}


@pytest.mark.parametrize("example", [AUTOENCODERS["wan"], UNETS["sd"]], ids=["wan", "sd"])
def test_the_parts_of_a_rewritten_module_are_not_named(example):
    assert not fusenorm.patch(example.build(BF16, DEVICE)).unrecognised


def test_a_norm_with_no_upcast_is_patched_only_for_fp32():
    assert fusenorm.patch(NarrowNorm().to(BF16)).unrecognised == {"": "NarrowNorm"}
    assert fusenorm.patch(NarrowNorm(weighted=False)).leaves == {"": "for fp32 input"}
    report = fusenorm.patch(module := NarrowNorm().to(DEVICE).requires_grad_(False))
    module(rand(2, D, dtype=FP32))
    assert (report.leaves, report.fused) == ({"": "for fp32 input"}, 1)


@pytest.mark.parametrize("interleave", [False, True])
def test_an_attention_that_takes_another_rotation_is_not_patched(interleave):
    sizes = {"hidden_size": D, "num_attention_heads": 2, "q_lora_rank": 8, "kv_lora_rank": 8}
    attention = DeepseekV3Attention(transformers.DeepseekV3Config(**sizes, rope_interleave=interleave), 0)
    assert ("" in fusenorm.patch(attention).patched) != interleave
