"""What the compiler makes of the generated chain kernels. No GPU is needed."""

import functools

import chains
import offline
import pytest
import torch
from compiling import check_compiled
from support import rand

from fusenorm.bench.case import Maker
from fusenorm.compiler.passes import allow_list
from fusenorm.ops.chain.functions import chain
from fusenorm.ops.chain.program import chain_of

new = Maker("cpu", fill=False)
CHAINS = {
    "modulated": (chains.modulated, chains.rows, 32, 3072),
    "modulated, widest": (chains.modulated, chains.rows, 32, 16384),
    "rotated": (chains.rotated, chains.heads, 32, 24, 128),
    "rotated halves": (chains.rotated_halves, chains.heads, 32, 24, 128),
    "int8": (chains.to_int8, chains.rows, 32, 3072),
    "fp8": (chains.to_fp8, chains.rows, 32, 3072),
    "softmax": (chains.attention_weights, chains.rows, 32, 512),
    "softmax, widest": (chains.attention_weights, chains.rows, 32, 9216),
    "permuted": (chains.permuted, chains.maps, 96, 16),
}
USUAL = {("modulated", 90), ("int8", 75), ("rotated", 120), ("fp8", 86), ("fp8", 89), ("softmax", 90), ("permuted", 90)}


@functools.cache
def call_of(name, arch):
    function, inputs, *sizes = CHAINS[name]
    (call,) = chains.calls_in(function, *inputs(new, *sizes), arch=arch)
    return call


@pytest.mark.parametrize(
    ("name", "arch"),
    [
        pytest.param(name, arch, marks=() if (name, arch) in USUAL else pytest.mark.whole_matrix)
        for name in CHAINS
        for arch in offline.SHARED_BYTES
    ],
)
def test_a_chain(compiler, name, arch):
    launches = offline.launches_of(chain, arch, **call_of(name, arch if name == "fp8" else 90))
    assert {launch.kernel.name for launch in launches} == {"chain"}
    for code in (compiler(arch, launch) for launch in launches):
        assert code.spilled_bytes <= offline.TOLERATED_SPILL
        assert code.shared_bytes <= offline.SHARED_BYTES[arch]
        assert not code.uses_fp64
        assert not code.flushes_subnormals or "softmax" in name  # as CUDA's exp does, where that cannot matter
        assert not code.erased_roundings
        assert set(code.loads) == {16} and code.stores[16]


@pytest.mark.parametrize(("arch", "converts"), [(86, False), (89, True)])
def test_before_ada_the_cast_to_e4m3_is_left_to_pytorch(arch, converts):
    """The rest of the quantisation is still one chain."""
    (loop,) = chain_of(call_of("fp8", arch)["text"]).loops
    assert {"layer_norm", "amax", "div"} <= {step.op for step in loop.steps}
    assert any(step.dtype == torch.float8_e4m3fn for step in loop.steps) == converts


def test_with_that_cast_in_pytorch_the_bits_are_eagers(monkeypatch):
    def quantised(*inputs):
        return tuple(map(chains.comparable, chains.to_fp8(*inputs)))

    monkeypatch.setattr(allow_list, "has_fp8", lambda device: False)
    chained, cast = check_compiled(quantised, *chains.rows(rand, 3, 40))
    assert chained == "fusenorm.chain.default" and cast.startswith(("aten._to_copy", "prims.convert_element_type"))
