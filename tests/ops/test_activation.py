"""Activations that are looked up."""

import pytest
import torch
from diffusers.models.activations import SwiGLU
from support import BF16, DEVICE, FP16, FP32, TOKENS, assert_same_bits, rand
from torch import nn

import fusenorm
from fusenorm.ops.activation.functions import activation
from fusenorm.ops.activation.operands import FUNCTIONS

# On a CPU, other tests fill the tables with CUDA's arithmetic.
pytestmark = pytest.mark.usefixtures("fresh")


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize("function", FUNCTIONS)
def test_every_value_in_any_order(function, dtype):
    x = torch.randperm(2**16, device=DEVICE).to(torch.int16).view(dtype).view(64, 1024)
    with fusenorm.trace() as calls:
        assert_same_bits(activation(function, x), FUNCTIONS[function](x))
    assert [call.path for call in calls] == ["kernel"]


@pytest.mark.parametrize(("dtype", "path"), [(BF16, "kernel"), (FP16, "kernel"), (FP32, "torch")], ids=str)
@pytest.mark.parametrize("width", [5, 72, 1100])
def test_gated_into_a_slice(width, dtype, path):
    (x, factor), out = rand(2, TOKENS, 2 * width, dtype=dtype).chunk(2, 2), rand(2, TOKENS, width + 3, dtype=dtype)
    want = torch.cat([out[..., :3], FUNCTIONS["silu"](x) * factor], 2)
    with fusenorm.trace() as calls:
        activation("silu", x, factor, out[..., 3:])
    assert [call.path for call in calls] == [path]
    assert_same_bits(out, want)


@pytest.mark.parametrize("change", ["none", "gelu", "hook", "in place", "another function", "gradient"])
def test_swiglu_calls_what_it_cannot_fuse(change):
    module, x = SwiGLU(16, 24).to(DEVICE, BF16).requires_grad_(change == "gradient"), rand(3, 16)
    others = {"gelu": nn.GELU(), "in place": nn.SiLU(inplace=True), "another function": nn.Mish()}
    module.activation = others.get(change, module.activation)
    if change == "hook":
        module.activation.register_forward_hook(lambda module, args, y: y + 1)
    want = module(x)
    assert fusenorm.patch(module).patched == [""]
    with fusenorm.trace() as calls, torch.set_grad_enabled(change == "gradient"):
        assert_same_bits(module(x), want)
    assert [call.path for call in calls] == {"none": ["kernel"], "gelu": ["kernel"], "gradient": ["torch"]}.get(
        change, []
    )
