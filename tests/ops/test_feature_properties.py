"""Random calls of the operations on feature maps, bit for bit, with guards around every buffer.

The variables of test_properties.py set their number.
"""

import random

import pytest
import torch
from guarded import Guards
from hypothesis import strategies as st
from support import DEVICE, DTYPES, GPU, assert_same_bits, cuda_arithmetic
from test_properties import explore, shards  # noqa: F401

import fusenorm
from fusenorm import reference
from fusenorm.ops.channel.operands import KINDS
from fusenorm.ops.pointwise.functions import pointwise
from fusenorm.ops.pointwise.operands import PointwiseOperands, apply_steps, sum_of

LAYOUTS = st.sampled_from(["contiguous", "channels-last", "padded", "shuffled"])
SIDES = [1, 2, 3, 5, 8, 16, 17, 40, 67] if GPU else [1, 2, 3, 5, 8]
COMMON = {
    "dtype": st.sampled_from(DTYPES), "rank": st.integers(3, 5), "x": LAYOUTS, "out": st.none() | LAYOUTS,
    "weight": st.booleans(), "bias": st.booleans(), "activation": st.sampled_from([None, "silu"]),
}  # fmt: skip


class Draw:
    """Each kernel depends on which of a few powers of two divide the sizes, so two seeds in four share their sizes."""

    def __init__(self, c, channels, seed):
        self.c, self.guards, self.random = c, Guards(), random.Random(seed // 2)
        self.shape = (self.random.choice([1, 2, 3]), channels, *self.random.choices(SIDES, k=c["rank"] - 2))
        torch.manual_seed(seed)

    def layout(self, shape, kind):
        """(strides, the first element's offset)"""
        order = {"channels-last": [0, *range(2, len(shape)), 1]}.get(kind, list(range(len(shape))))
        if kind == "shuffled":
            self.random.shuffle(order)
        strides, step = [0] * len(shape), 1
        for d in reversed(order):
            strides[d], step = step, step * (shape[d] + (kind == "padded"))
        return strides, int(kind == "padded")

    def operand(self, shape, kind="contiguous"):
        values = torch.randn(shape, device=DEVICE) * 10 ** self.random.uniform(-2, 2) + 0.3
        return self.guards.holding(values.to(self.c["dtype"]), *self.layout(shape, kind))

    def out(self):
        strides, start = self.layout(self.shape, self.c["out"])
        return self.guards.empty(self.shape, strides, self.c["dtype"], start)

    def check(self, op, *args, **kwargs):
        x, c = self.operand(self.shape, self.c["x"]), self.c
        parameters = [self.operand(self.shape[1:2]) if c[name] else None for name in ("weight", "bias")]
        with cuda_arithmetic():
            want = getattr(reference, op)(x, *args, *parameters, activation=c["activation"], **kwargs)
            out = None if c["out"] is None else self.out()
            with self.guards, fusenorm.trace() as calls:
                got = getattr(fusenorm, op)(x, *args, *parameters, activation=c["activation"], out=out, **kwargs)
        assert_same_bits(got, want)
        self.guards.assert_intact()
        return calls[0]


def check_group(c, seed):
    draw = Draw(c, c["groups"] * c["each"], seed)
    if draw.shape[2:] == (1,) * (c["rank"] - 2):
        draw.shape = (*draw.shape[:-1], 7)
    assert draw.check("group_norm", c["groups"]).path == "kernel"
    return "kernel"


def check_channel(c, seed):
    call = Draw(c, c["channels"], seed).check("channel_norm", c["kind"], eps=1e-6, factor=c["factor"])
    assert call.path == "kernel" or (
        call.path == "split" and ("not aligned" in call.reason or "self-check has no" in call.reason)
    )
    return call.path


def check_pointwise(c, seed):
    draw = Draw(c | {"out": c["out"] or "contiguous"}, c["channels"], seed)
    vector = (draw.shape[1], *[1] * (c["rank"] - 2))
    residual = c["residual"] and draw.operand(draw.shape, c["residual"])
    biases = [draw.operand(vector) if given else None for given in (c["weight"], c["bias"] and c["residual"])]
    addends = (draw.operand(draw.shape, c["x"]), biases[0], residual, biases[1])
    steps = (*c["steps"], *filter(None, [c["activation"]]))
    terms = [draw.operand((draw.shape[0], *vector)) for step in c["steps"] if " " not in step]
    with cuda_arithmetic(), fusenorm.trace() as calls:
        assert_same_bits(
            pointwise(addends, draw.out(), steps, terms), apply_steps(sum_of(PointwiseOperands(*addends)), steps, terms)
        )
    draw.guards.assert_intact()
    assert [call.path for call in calls] == ["kernel"]
    return "kernel"


CASES = 4 if GPU else 2
pytestmark = pytest.mark.filterwarnings("error:fusenorm")


@shards(0.06)
def test_group_norm(shard, explore):  # noqa: F811
    own = {"groups": st.sampled_from([1, 2, 3]), "each": st.sampled_from([1, 2, 5, 16, 40])}
    explore(st.fixed_dictionaries(COMMON | own), check_group, CASES, "feature map")


@shards(0.06)
def test_channel_norm(shard, explore):  # noqa: F811
    own = {"channels": st.sampled_from([2, 3, 24, 65, 96, 130, 160]), "kind": st.sampled_from(KINDS)}
    own["factor"] = st.sampled_from([None, 3.3])
    explore(st.fixed_dictionaries(COMMON | own), check_channel, CASES, "feature map")


@shards(0.06)
def test_pointwise(shard, explore):  # noqa: F811
    own = {"channels": st.sampled_from([1, 3, 24, 65, 96]), "residual": st.none() | LAYOUTS}
    own["steps"] = st.lists(st.sampled_from(["add", "mul", "div", "mul 0.3", "add -0.0"]), max_size=3)
    explore(st.fixed_dictionaries(COMMON | own), check_pointwise, CASES, "feature map")
