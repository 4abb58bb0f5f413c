"""Pretrained models from the Hugging Face Hub are equal when compiled, on the kernel path."""

import pytest
import torch
import transformers
from compiling import back_end, in_blocks
from programs import WARM_UP, assert_same, what_ran
from support import BF16, DEVICE, GPU, rand

import fusenorm
from fusenorm import entry


@torch.no_grad()
def operators_of(model, run):
    model.to(DEVICE, BF16).eval()
    with in_blocks(model):
        want = run()
    with back_end(stock_first=True) as graphs:
        report = fusenorm.compile(model, strict=True, cuda_graphs=False)
        for _ in range(WARM_UP):
            with fusenorm.trace() as calls:
                assert_same(run(), want)
    what_ran(calls, [report]).assert_all_compiled()
    assert {call.path for call in calls if call.op != "convolution"} == {"kernel"}
    return [name for graph in graphs for name in graph]


@pytest.mark.gpu
def test_resnet_18():
    model, x = pytest.importorskip("timm").create_model("resnet18.a1_in1k", pretrained=True), rand(8, 3, 224, 224)
    operators = operators_of(model, lambda: model(x))
    assert operators.count("fusenorm.convolve.default") == 20
    assert not [name for name in operators if "batch_norm" in name or "pool" in name]


def test_minilm_with_its_softmax_written_out(monkeypatch):
    if not GPU:  # outside the blocks, both runs have the CPU's arithmetic
        monkeypatch.setattr(entry, "patch", lambda model: fusenorm.Report())
    name, ids = (
        "sentence-transformers/all-MiniLM-L6-v2",
        [[101, 1996, 4419, 2003, 2417, 102], [101, 7592, 102, 0, 0, 0]],
    )
    model = transformers.AutoModel.from_pretrained(name, attn_implementation="eager", num_hidden_layers=6 if GPU else 2)
    ids = torch.tensor(ids, device=DEVICE)
    operators = operators_of(model, lambda: model(ids, attention_mask=ids > 0).last_hidden_state)
    assert operators.count("fusenorm.chain.default") >= 3 and "aten._softmax.default" not in operators
