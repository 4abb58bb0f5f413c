"""What the compiler makes of the kernels. No GPU is needed."""

import re

import offline
import pytest
import torch

import fusenorm
from fusenorm import Norm
from fusenorm.bench.case import FP32, Maker
from fusenorm.bench.cases import CASES
from fusenorm.bench.compat_cases import weight_cases
from fusenorm.bench.feature_cases import FEATURE_CASES
from fusenorm.runtime.launch import variant_of

new = Maker("cpu", fill=False)
# Where one program takes a long row, and where many share it.
LONG_ROWS = [*weight_cases((256, 2**14), 0), *weight_cases((2, 2**20), 0), *weight_cases((512, 512), 1, torch.float16)]


def launch_of(op, **arguments):
    (launch,) = offline.launches_of(getattr(fusenorm, op), **arguments)
    return launch


# One case for each kernel, summation order and way of addressing.
COVERING = [
    "Wan TI2V add + norm + modulate", "Transposed norm + modulate, 32760", "RoPE, norm across heads, 32760 x 1536",
    "RoPE, split halves", "Add + RMSNorm, 64 x", "SGLang select with residual", "48 pairs", "split_rope, bf16",
    "Weight norm, 4096 x 4096, dim 0, bf16", "Weight norm backward, 4096 x 4096, dim 1", "Weight norm, 1024 x 64 x 128",
]  # fmt: skip


def covers(case):
    return any(text in case.name for text in COVERING)


def matrix(architectures, usual):
    """Each case for each GPU. Pairs that are not `usual` run only with --whole-matrix."""
    pairs = [(case, arch) for case in CASES + LONG_ROWS if case not in FEATURE_CASES for arch in architectures]
    return [
        pytest.param(case, arch, id=f"{case.name}-{arch}", marks=() if usual(case, arch) else pytest.mark.whole_matrix)
        for case, arch in pairs
    ]


def test_each_covering_case_exists():
    assert [sum(text in case.name for case in CASES) for text in COVERING] == [1] * len(COVERING)


def is_usual(case, arch):
    return COVERING[0] in case.name if arch in offline.SELDOM else covers(case) or (arch == 90 and case in LONG_ROWS)


@pytest.mark.parametrize(("case", "arch"), matrix(offline.SHARED_BYTES, is_usual))
def test_the_benchmarks_kernels(compiler, case, arch):
    arguments = case.make(new)
    for launch in offline.launches_of(case.fused, arch, **arguments):
        code = compiler(arch, launch)
        known_spill = 48 * (arch == 100 and case.name.startswith("Transposed norm + modulate"))  # see docs/hardware.md
        assert code.spilled_bytes <= offline.TOLERATED_SPILL + known_spill
        assert not code.uses_fp64
        assert not code.flushes_subnormals
        assert not code.erased_roundings
        assert code.shared_bytes <= min(offline.SHARED_BYTES.values())
        if launch.kernel.name == "weight_norm":
            continue  # PyTorch's order gives each thread every 256th or 64th element
        assert set(code.stores) == ({8, 16} if "rope" in arguments else {16})  # there, 32 channels are not rotated
        # Only an index or a RoPE table may come in narrower loads.
        narrow = sum(count for size, count in code.loads.items() if size != 16)
        indexed = "index" in arguments or "segments" in arguments
        assert narrow <= (1 if indexed else 64 if {"rope", "layout"} & set(arguments) else 8 * ("cos" in arguments))
        assert code.loads[16] >= code.stores[16] - ("gate0" in arguments) * code.stores[16] // 2


@pytest.mark.parametrize(("case", "arch"), matrix(("gfx942", "gfx950"), lambda case, arch: covers(case)))
def test_the_same_kernels_compile_for_amd(compiler, case, arch):
    for launch in offline.launches_of(case.fused, **case.make(new)):
        ir, binary_bytes = compiler(arch, launch)
        assert binary_bytes > 0
        assert "inline_asm" not in ir and "extern_elementwise" not in ir
        assert not re.search(r"arith\.select .*!tt\.ptr", ir)  # it breaks gfx950


FEATURE_COVERING = ["GroupNorm + SiLU, 512", "Bias + residual", "Wan VAE add + norm"]


@pytest.mark.parametrize(
    ("case", "arch"),
    [
        pytest.param(case, arch, id=f"{case.name}-{arch}", marks=() if usual else pytest.mark.whole_matrix)
        for case in FEATURE_CASES
        for arch in (*offline.SHARED_BYTES, "gfx942", "gfx950")
        for usual in [arch == 90 or (arch not in offline.SELDOM and case.name.startswith(tuple(FEATURE_COVERING)))]
    ],
)
def test_the_kernels_for_feature_maps(compiler, case, arch):
    for launch in offline.launches_of(case.fused, 90 if isinstance(arch, str) else arch, **case.make(new)):
        if isinstance(arch, str):
            ir, binary_bytes = compiler(arch, launch)
            assert binary_bytes > 0 and "inline_asm" not in ir
            continue
        code = compiler(arch, launch)
        assert code.spilled_bytes <= offline.TOLERATED_SPILL
        assert not code.uses_fp64
        assert code.shared_bytes <= min(offline.SHARED_BYTES.values())
        assert not code.erased_roundings
        assert launch.kernel.name == "coefficients" or code.loads[16]
        assert launch.kernel.name in ("moments", "coefficients") or set(code.stores) == {16}


@pytest.mark.parametrize(
    ("kind", "width"),
    [
        pytest.param(kind, width, marks=() if usual else pytest.mark.whole_matrix)
        for kind in ("layer", "rms", "rms_unfused")
        for width in (72, 1152, 65536)
        for usual in [width == 72 or (kind, width) == ("rms_unfused", 65536)]
    ],
)
def test_ragged_and_streamed_rows_compile(compiler, kind, width):
    x, norm = new(1, 32, width), Norm(kind, new(width))
    row = launch_of("add_norm_modulate", residual=x, x=x, norm=norm, gate=(new(width), x), shift=x)
    options = {"cos": new(4), "sin": new(4), "interleaved": False, "norm": norm, "across_heads": True}
    for launch in (row, launch_of("norm_rope", x=x.unflatten(2, (-1, 8)), **options)):
        code = compiler(90, launch)
        assert code.spilled_bytes <= offline.TOLERATED_SPILL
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
        yield launch_of("add_norm_modulate", residual=x, x=x, norm=norm, gate=gate, scale=(scale, x))
        yield launch_of("norm_modulate", x=x, norm=norm, scale=new(batch, 2, width), index=index)
        yield launch_of("gated_add", residual=x, x=x, gate=gate)
        yield launch_of("norm_rope", x=x[:, :, None], **angles)
        yield launch_of("norm_rope", x=x.unflatten(2, (2, -1)), across_heads=True, **angles)

    sizes = SIZES if kind == "rms_unfused" else SIZES + FEW
    assert len({tuple(map(variant_of, launches(*size))) for size in sizes}) == 1


@pytest.mark.parametrize("dim", [0, 1])
def test_weights_of_about_one_size_share_their_kernels(dim):
    def variants(shape):
        v = new(*shape, dtype=FP32)
        return tuple(
            map(variant_of, offline.launches_of(fusenorm.weight_norm, v=v, g=v.select(1 - dim, 0).clone(), dim=dim))
        )

    assert len(set(map(variants, [(2048, 2048), (1536, 2048), (2048, 1280)]))) == 1


@pytest.mark.parametrize("rounding", ["eager", "once"])
def test_bf16_is_not_narrowed_to_meet_fp16(compiling_process, rounding):
    x, other = new(32, 256, dtype=torch.float16), new(32, 256)
    for launch in (
        launch_of("gated_add", residual=x, x=other, rounding=rounding),
        launch_of("norm_modulate", x=x, norm=None, scale=other, rounding=rounding),
    ):
        assert not re.search(r"(add|mul)(\.rn)?\.f16", compiling_process(offline.ptx, 90, variant_of(launch)))
