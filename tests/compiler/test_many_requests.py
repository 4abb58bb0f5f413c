"""A server's life under `compile` with no options: new sizes, prompts and strengths, for request after request."""

import copy
import gc
import random

import diffusers
import peft
import pytest
import torch
from programs import assert_same, randn
from support import BF16, DEVICE

import fusenorm

pytestmark = [pytest.mark.no_wait, pytest.mark.timed]


@pytest.mark.gpu
@torch.no_grad()
def test_all_are_equal_and_nothing_grows_in_the_second_half():
    dtype, draw, requests = BF16, random.Random(0), 500
    stock = diffusers.SD3Transformer2DModel(
        sample_size=32, in_channels=4, out_channels=4, num_layers=2, attention_head_dim=32, num_attention_heads=2,
        caption_projection_dim=64, joint_attention_dim=32, pooled_projection_dim=32,
    )  # fmt: skip
    stock.add_adapter(peft.LoraConfig(r=2, target_modules=["to_q", "to_v"], init_lora_weights=False))
    report = fusenorm.compile(model := copy.deepcopy(stock.to(DEVICE, dtype).eval()))

    def serve(count):
        for _ in range(count):
            strength, shape = draw.random(), (1, 4, 2 * draw.randint(2, 16), 2 * draw.randint(2, 16))
            prompt = randn(1, draw.randint(2, 77), 32).to(dtype), randn(1, 32).to(dtype)
            for each in (stock, model):
                each.set_adapters("default", strength)
            for t in torch.arange(draw.choice([1, 2, 2, 2, 12]), device=DEVICE)[:, None]:
                x = randn(*shape).to(dtype)
                assert_same(model(x, *prompt, t).sample, stock(x, *prompt, t).sample)
        gc.collect()
        return len(report.graphs), torch.cuda.memory_allocated(), torch.cuda.memory_reserved()

    serve(requests // 4)
    report.wait()
    graphs, allocated, reserved = serve(requests // 4)
    later = serve(requests // 2)
    assert later[0] == graphs and later[1] <= allocated + 2**20 and later[2] <= reserved + 2**22
    assert {graph.state for graph in report.graphs} <= {"equal", "unchecked"} and report.fused
    assert "equal" in {graph.state for graph in report.graphs}
