"""Drawn blocks, and drawn sequences of calls of them, against the stock code."""

import contextlib
import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st
from programs import WARM_UP, Block, as_stock
from support import DEVICE, DTYPES, GPU
from torch import nn


def added_in_place(block, h, x):
    h = block.dropout(h * 1)
    h += x
    return h


def remembered(block, h, x):
    block.memory.mul_(0.5).add_(h[0].nan_to_num())
    return h + block.memory


def resized(mode):
    return lambda s, h, x: F.interpolate(h[None, None], scale_factor=2, mode=mode)[0, 0, ::2, 1::2]


# Each takes the block, the stream so far and the block's input.
STEPS = {
    "linear": lambda s, h, x: s.linear(h),
    "norm": lambda s, h, x: s.norm(h),
    "rms": lambda s, h, x: h * torch.rsqrt(h.float().pow(2).mean(-1, keepdim=True) + 1e-6).to(h.dtype),
    "residual": lambda s, h, x: x + h * s.gain,
    "silu": lambda s, h, x: F.silu(h) * x,
    "softmax": lambda s, h, x: h.softmax(-1),
    "dropout": lambda s, h, x: s.dropout(h),
    "length": lambda s, h, x: h / len(h),
    "clamp": lambda s, h, x: h.clamp(-1, 1),
    "transpose": lambda s, h, x: h.t().contiguous().t(),
    "input": lambda s, h, x: x,
    "bilinear": resized("bilinear"),
    "nearest": resized("nearest"),
    "in place": added_in_place,
    "memory": remembered,
}
VALUES = {
    "normal": lambda x: x,
    "zeros": torch.zeros_like,
    "large": lambda x: x * 1e4,
    "special": lambda x: torch.cat([x.new_tensor([math.nan, math.inf, -0.0, 1e-39]).expand(len(x), 4), x[:, 4:]], 1),
}
# Each takes the block and its last result.
CHANGES = {
    "none": lambda block, y: None,
    "the result": lambda block, y: y.add_(1),
    "a weight": lambda block, y: block.linear.weight.mul_(2),
    "a number": lambda block, y: setattr(block, "gain", 0.75),
    "eps": lambda block, y: setattr(block.norm, "eps", 0.5),
    "training": lambda block, y: block.train(not block.training),
    "a hook": lambda block, y: block.norm.register_forward_hook(lambda module, arguments, y: -y),
}
MODES = {"plain": contextlib.nullcontext, "autocast": lambda: torch.autocast(DEVICE, torch.bfloat16)}


def names(table):
    return st.sampled_from(list(table))


calls = st.tuples(st.sampled_from([4, 4, 1, 7, 12]), names(VALUES), names(CHANGES), names(MODES), st.integers(1, 4))


@pytest.mark.parametrize("number", range(8 if GPU else 2))
@pytest.mark.filterwarnings("ignore:fusenorm. .*limit of")
def test_any_sequence_of_calls_is_as_stock(number, request):
    if not GPU:
        request.getfixturevalue("plain_cpu")

    @seed(number)
    @settings(
        max_examples=3 if GPU else 8,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(st.lists(names(STEPS), min_size=2, max_size=6), st.sampled_from(DTYPES), st.lists(calls, max_size=5))
    def holds(chosen, dtype, later_calls):
        def steps(block, x):
            h = x * 2
            for name in chosen:
                h = STEPS[name](block, h, x)
            return h, h + 1

        def program(use):
            parts = {"norm": nn.LayerNorm(8), "dropout": nn.Dropout(0.25), "memory": torch.zeros(8), "gain": 0.5}
            block, seen = use(Block(steps, dtype, **parts).eval()), []
            for length, values, change, mode, repeats in [(4, "normal", "none", "plain", WARM_UP), *later_calls]:
                for _ in range(repeats):
                    x = VALUES[values](torch.randn(length, 8, device=DEVICE).to(dtype))
                    with MODES[mode]():
                        try:
                            seen.append((x, *block(x)))
                        except RuntimeError as error:  # such as fp16 under autocast to bf16
                            seen.append(type(error))
                CHANGES[change](block, seen[-1][1] if isinstance(seen[-1], tuple) else x)
            return seen, block.memory

        ran = as_stock(program)
        assert ran.compiled and all("limit" in graph.reason for graph in ran.graphs if graph.state == "eager"), ran

    holds()
