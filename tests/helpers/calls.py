"""One call of each operation and of each function of `fusenorm.compat`, for tests that apply to them all.

A call takes `new(*shape)`, which makes each of its tensors, then a batch size, a length and a width.
"""

from collections.abc import Callable
from types import SimpleNamespace
from typing import NamedTuple

import pytest
import torch
from support import as_tuple, assert_same_bits, cuda_arithmetic
from torch import nn

import fusenorm
from fusenorm import Norm, reference
from fusenorm.bench import contracts
from fusenorm.compat import fastvideo, flaggems, flashinfer_bench, sglang, wangp

HEADS = 2


class Call(NamedTuple):
    function: Callable
    make: Callable[..., dict]
    unknown_order: str = "split"  # its path on a GPU whose summation orders are not known
    in_place: bool = False  # on x

    @property
    def name(self):
        return f"{self.function.__module__.rpartition('.')[2]}.{self.function.__name__}"

    def expected(self, arguments):
        source = contracts if ".compat." in self.function.__module__ else reference
        with cuda_arithmetic():
            scratch = {"x": arguments["x"].clone()} if self.in_place else {}
            return as_tuple(getattr(source, self.function.__name__)(**arguments | scratch))

    def run(self, arguments, path="kernel"):
        with cuda_arithmetic(), fusenorm.trace() as calls:
            results = as_tuple(self.function(**arguments))
        assert [call.path for call in calls] == [self.unknown_order if path == "split" else path], calls
        return results

    def check(self, arguments, path="kernel"):
        want, got = self.expected(arguments), self.run(arguments, path)
        for result, expected in zip(got, want, strict=True):
            assert_same_bits(result, expected)
        return got


def module(cls, **parameters):
    norm = cls(len(parameters["weight"]), 1e-6)
    for name, t in parameters.items():
        setattr(norm, name, nn.Parameter(t, requires_grad=False))
    return norm


def modulation(new, b, d, names="gate scale shift"):
    return {name: new(b, 1, d) for name in names.split()}


def _gated_add(new, b, n, d):
    return {"residual": new(b, n, d), "x": new(b, n, d), "gate": new(b, 1, d)}


def _norm_modulate(new, b, n, d):
    return {"x": new(b, n, d), "norm": Norm("layer", new(d), new(d))} | modulation(new, b, d, "scale shift")


def _add_norm_modulate(new, b, n, d):
    return {"residual": new(b, n, d), "x": new(b, n, d), "norm": Norm("rms", new(d))} | modulation(new, b, d)


def _norm_rope(new, b, n, d):
    tables = {name: new(n, 1, d // HEADS // 2) for name in ("cos", "sin")}
    return {"x": new(b, n, HEADS, d // HEADS), "norm": Norm("rms", new(d // HEADS)), "interleaved": True} | tables


def _weight_norm(new, b, n, d):
    return {"v": new(b * n, d), "g": new(b * n, 1)}


def _weight_norm_backward(new, b, n, d):
    saved = {"saved_v": new(b * n, d), "saved_g": new(b * n, 1), "saved_norms": new(b * n, 1, dtype=torch.float32)}
    return {"w_grad": new(b * n, d), "dim": 0} | saved


def _group_norm(new, b, n, d):
    return {"input": new(b, d, n), "num_groups": 2, "weight": new(d), "bias": new(d), "activation": "silu"}


def _channel_norm(new, b, n, d):
    return {"x": new(b, d, n), "kind": "rms", "weight": new(d), "bias": new(d), "activation": "silu"}


def _fastvideo(new, b, n, d):
    norm = module(nn.LayerNorm, weight=new(d), bias=new(d))
    return {"residual": new(b, n, d), "x": new(b, n, d), "norm": norm} | modulation(new, b, d)


def _run(new, b, n, d):
    return {"hidden_states": new(b * n, d), "residual": new(b * n, d), "weight": new(d)}


def _scale_shift_kernel(new, b, n, d):
    return {"x": new(b, n, d), "scale": new(b, d), "shift": new(1, n, d)}


def _select(new, b, n, d):
    tables = {f"{name}{i}": new(b, d) for i in (0, 1) for name in ("scale", "shift", "gate")}
    x = new(b, n, d)
    index = torch.randint(2, (n, b), device=x.device).T
    return {"x": x, "weight": new(d), "bias": new(d), "index": index, "eps": 1e-6} | tables


def _select_with_residual(new, b, n, d):
    return {"residual": new(b, n, d), "residual_gate": new(b, 1, d)} | _select(new, b, n, d)


def _segments(new, b, n, d):
    tables = {"shift": new(3, d), "scale": new(3, d), "segments": [(0, b * n, 1)]}
    return {"x": new(b * n, d), "norm": module(nn.RMSNorm, weight=new(d))} | tables


def _rms_rope(new, b, n, d):
    size = d // HEADS
    return {"x": new(b, n, HEADS, size), "weight": new(size), "rope": new(1, n, 1, size // 4, 2), "eps": 1e-6}


def _scale_shift(new, b, n, d):
    return {"x": new(b, n, d), "in_place": True} | modulation(new, b, d, "scale shift")


def _split_rope(new, b, n, d):
    cos, sin = ([new(size, d // 4) for size in (1, n)] for _ in range(2))
    cache = SimpleNamespace(num_attention_heads=HEADS, pad_size=1, rope_axes=(0, 1))
    return {"x": new(b, n, d), "cache": cache, "layout": SimpleNamespace(grid_sizes=(1, n), axis_cos=cos, axis_sin=sin)}


CALLS = [
    Call(fusenorm.gated_add, _gated_add, "kernel"),
    Call(fusenorm.norm_modulate, _norm_modulate),
    Call(fusenorm.add_norm_modulate, _add_norm_modulate),
    Call(fusenorm.norm_rope, _norm_rope),
    Call(fusenorm.weight_norm, _weight_norm, "torch"),
    Call(fastvideo.fused_residual_norm_mod, _fastvideo),
    Call(flaggems.weight_norm_interface, _weight_norm, "torch"),
    Call(flaggems.weight_norm_interface_backward, _weight_norm_backward, "torch"),
    Call(flashinfer_bench.run, _run),
    Call(sglang.fuse_scale_shift_kernel, _scale_shift_kernel, "kernel"),
    Call(sglang.fuse_layernorm_scale_shift_gate_select01_kernel, _select),
    Call(sglang.fuse_residual_layernorm_scale_shift_gate_select01_kernel, _select_with_residual),
    Call(wangp.norm_modulate, _segments),
    Call(wangp.rms_rope_, _rms_rope, in_place=True),
    Call(wangp.scale_shift, _scale_shift, "kernel", in_place=True),
    Call(wangp.split_rope, _split_rope, "kernel", in_place=True),
]
# Their width is dimension 1, and they take more than one launch or know other orders. So fewer tests apply to them.
FEATURE_CALLS = [Call(fusenorm.group_norm, _group_norm), Call(fusenorm.channel_norm, _channel_norm)]


def each(calls=CALLS):
    return pytest.mark.parametrize("call", calls, ids=lambda call: call.name)
