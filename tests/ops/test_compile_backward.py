"""What the compiler makes of the backward, fold and activation kernels. No GPU is needed."""

import offline
import pytest
import torch

import fusenorm
from fusenorm import Norm
from fusenorm.bench import backward
from fusenorm.bench.case import Maker
from fusenorm.ops.activation.functions import activation
from fusenorm.ops.backward import tiling as backward_tiling
from fusenorm.runtime.launch import variant_of

new = Maker("cpu", fill=False)
SHARED_BYTES = offline.SHARED_BYTES | {"gfx942": 64 * 1024, "gfx950": 64 * 1024}
COVERING = ("Flux add + norm + modulate", "per head")


def backward_launches(function, arguments, leaves):
    def both():
        results = function(**arguments)
        results = results if isinstance(results, tuple) else (results,)
        torch.autograd.grad(results, leaves, [torch.empty_like(y) for y in results])

    return offline.launches_of(both)[1:]


@pytest.mark.parametrize(
    ("case", "arch"),
    [
        pytest.param(case, arch, id=f"{case.name}-{arch}", marks=() if usual else pytest.mark.whole_matrix)
        for case in backward.CASES
        for arch in SHARED_BYTES
        for usual in [arch not in offline.SELDOM and any(text in case.name for text in COVERING)]
    ],
)
def test_the_benchmarks_backward_kernels(compiler, case, arch, fresh, monkeypatch):
    monkeypatch.setattr(backward_tiling, "shared_memory", lambda device: SHARED_BYTES[arch])
    monkeypatch.setattr(backward_tiling, "processors", lambda device: 132)
    problem = backward.Problem(case, new)
    launches = backward_launches(case.fused, problem.arguments, problem.leaves)
    assert [launch.kernel.name for launch in launches] == ["backward", "fold"]
    for code in (compiler(arch, launch) for launch in launches):
        if isinstance(arch, str):
            assert code[1] > 0 and "atomic" not in code[0]
        else:
            assert code.spilled_bytes <= offline.TOLERATED_SPILL or arch != 90
            assert code.shared_bytes <= SHARED_BYTES[arch]
            assert not code.uses_fp64


def test_a_new_batch_size_or_length_needs_no_new_backward_kernel():
    def variants(batch, length):
        x, table, weight = (new(*shape).requires_grad_() for shape in [(batch, length, 128), (batch, 1, 128), (128,)])
        arguments = {"residual": x, "x": x, "norm": Norm("rms", weight), "gate": table, "scale": table}
        launches = backward_launches(fusenorm.add_norm_modulate, arguments, [x, table, weight])
        angles = {"cos": new(length, 1, 8), "sin": new(length, 1, 8), "interleaved": True}
        launches += backward_launches(fusenorm.norm_rope, {"x": x.unflatten(2, (8, 16))} | angles, [x])
        return tuple(map(variant_of, launches))

    assert len({variants(*size) for size in [(1, 16), (1, 17), (2, 18), (3, 19), (1, 70001)]}) == 1


@pytest.mark.parametrize("arch", SHARED_BYTES)
def test_the_activation_kernel(compiler, arch):
    x, factor = new(1, 64, 2 * 12288).chunk(2, 2)
    (launch,) = offline.launches_of(lambda: activation("silu", x, factor))
    code = compiler(arch, launch)
    assert code[1] > 0 if isinstance(arch, str) else (code.loads[16], set(code.stores)) == (2, {16})
