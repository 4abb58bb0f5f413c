"""What the compiler makes of the kernels. No GPU is needed."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import offline
import pytest
import torch

from fusenorm import Norm
from fusenorm.bench.cases import CASES, Maker
from fusenorm.runtime.launch import variant_of

new = Maker("cpu", fill=False)


@pytest.fixture(scope="module")
def compiler():
    """A process in which Triton compiles, and does not interpret."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with mock.patch.dict(os.environ, TRITON_INTERPRET="0"):
            pool.submit(int).result()
        yield lambda arch, launch: pool.submit(offline.examine, arch, variant_of(launch)).result()


@pytest.mark.parametrize("arch", [75, 80, 90, 120])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_the_benchmarks_kernels(compiler, case, arch):
    arguments = case.make(new)
    launch = offline.launch_of(case.op, arch, **arguments)
    code = compiler(arch, launch)
    assert code.spilled_bytes == 0
    assert not code.uses_fp64
    assert not code.flushes_subnormals
    assert set(code.stores) == {16}
    # Only an index or a RoPE table may come in narrower loads, and each is read once per program.
    narrow = sum(count for size, count in code.loads.items() if size != 16)
    assert narrow <= (1 if "index" in arguments else 8 if "cos" in arguments else 0)
    assert code.loads[16] >= code.stores[16]


@pytest.mark.parametrize("width", [72, 1152, 65536])
@pytest.mark.parametrize("kind", ["layer", "rms", "rms_unfused"])
def test_ragged_and_streamed_rows_compile(compiler, kind, width):
    x, norm = new(1, 32, width), Norm(kind, new(width))
    row = offline.launch_of("add_norm_modulate", residual=x, x=x, norm=norm, gate=(new(width), x), shift=x)
    options = {"cos": new(4), "sin": new(4), "interleaved": False, "norm": norm, "across_heads": True}
    for launch in (row, offline.launch_of("norm_rope", x=x.unflatten(2, (-1, 8)), **options)):
        code = compiler(90, launch)
        assert code.spilled_bytes == 0
        assert not code.uses_fp64


SIZES = [(1, 16), (1, 17), (2, 18), (3, 19), (16, 1), (1, 70001), (70001, 1)]
FEW = [(1, 1), (2, 1), (1, 5)]


@pytest.mark.parametrize("width", [72, 100, 1536])
@pytest.mark.parametrize("kind", ["layer", "rms", "rms_unfused"])
def test_a_new_batch_size_or_length_needs_no_new_kernel(kind, width):
    def launches(batch, length):
        x, norm, index = new(batch, length, width), Norm(kind), torch.empty(batch, length, dtype=torch.long)
        gate, scale = new(batch, 1, 2 * width).chunk(2, 2)
        angles = {"cos": new(length, 1, 2), "sin": new(batch, length, 1, 2), "interleaved": True, "norm": norm}
        yield offline.launch_of("add_norm_modulate", residual=x, x=x, norm=norm, gate=gate, scale=(scale, x))
        yield offline.launch_of("norm_modulate", x=x, norm=norm, scale=new(batch, 2, width), index=index)
        yield offline.launch_of("gated_add", residual=x, x=x, gate=gate)
        yield offline.launch_of("norm_rope", x=x[:, :, None], **angles)
        yield offline.launch_of("norm_rope", x=x.unflatten(2, (2, -1)), across_heads=True, **angles)

    sizes = SIZES if kind == "rms_unfused" else SIZES + FEW
    assert len({tuple(map(variant_of, launches(*size))) for size in sizes}) == 1
