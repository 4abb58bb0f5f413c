"""ptxas keeps every rounding, in each kernel and for each NVIDIA GPU. No GPU is needed."""

import functools
import os
import re
from unittest import mock

import chains
import inductor_kernels
import offline
import pytest
import sanitize
import torch
import triton
from machine_code import erased_roundings
from triton.backends.compiler import GPUTarget
from triton.compiler import make_backend

import fusenorm
from fusenorm import Norm
from fusenorm.bench.case import FP32, Maker
from fusenorm.ops.activation.functions import activation
from fusenorm.ops.chain.functions import chain
from fusenorm.ops.group import trial
from fusenorm.ops.group.spec import FORMS
from fusenorm.ops.loss.functions import cross_entropy
from fusenorm.ops.rope.functions import general_rope
from fusenorm.runtime import launch

new = Maker("cpu", fill=False)
wide = functools.partial(new, dtype=FP32)
TARGETS = list(offline.SHARED_BYTES)


def modulated():
    x, table = new(1, 8, 256), wide(1, 1, 256)
    fusenorm.add_norm_modulate(x, x, Norm("layer", upcast=True), gate=table, scale=table, shift=table)


def differentiated():
    x = new(8, 128).requires_grad_()
    fusenorm.norm_modulate(x, Norm("rms_unfused", new(128).requires_grad_())).backward(torch.empty_like(x))


def in_the_newest_form(x):
    with mock.patch.object(trial, "ASSUMED", FORMS[-1]):
        fusenorm.group_norm(x, 4, wide(16), wide(16), activation="silu")


# Small calls that launch each kernel, with fp32 products that meet an add wherever it can have them.
CALLS = {
    "row": modulated,
    "rope": lambda: fusenorm.norm_rope(new(1, 8, 2, 64), wide(8, 1, 32), wide(8, 1, 32), interleaved=True),
    "weight_norm": lambda: fusenorm.weight_norm(wide(8, 512), wide(8, 1)),
    "channel_norm": lambda: fusenorm.channel_norm(wide(1, 16, 8, 8), "rms", wide(16), wide(16)),
    "moments, coefficients, pointwise": lambda: in_the_newest_form(wide(1, 16, 8, 8)),
    "activation": lambda: activation("silu", new(8, 256), new(8, 256)),
    "row, backward, fold": differentiated,
    "column_sum": lambda: sanitize.summed_columns(*wide(2, 1, 70, 128), wide(1, 70, 1)),
    "loss, loss_backward": lambda: cross_entropy(new(2, 12_801).requires_grad_(), torch.tensor([1, 2])).backward(),
}


@functools.cache
def sanitized_launches(arch):
    cases = [case for case in sanitize.cases("cpu") if arch >= 89 or "fp8" not in case.name]
    calls = [functools.partial(sanitize.evaluate, case.fused, case.arguments) for case in cases]
    return [each for call in calls for each in offline.launches_of(call, arch)]


@pytest.mark.parametrize("arch", TARGETS)
@pytest.mark.parametrize("kernels", CALLS)
def test_a_kernel_keeps_its_roundings(compiler, kernels, arch):
    launches = offline.launches_of(CALLS[kernels], arch)
    assert ", ".join(each.kernel.name for each in launches) == kernels
    assert [compiler(arch, each).erased_roundings for each in launches] == [[]] * len(launches)


@pytest.mark.parametrize("arch", [75, 90, 120])
def test_a_rotation_keeps_the_rounding_of_its_tables(compiler, arch):
    operands = new(1, 8, 2, 64), wide(8, 1, 48), wide(8, 1, 48)
    call = functools.partial(general_rope, *operands, interleaved=False, per_channel=True, narrowed=True)
    (only,) = offline.launches_of(call, arch)
    assert compiler(arch, only).erased_roundings == []


@pytest.fixture(scope="module")
def a_chain():
    (call,) = chains.calls_in(chains.modulated, new(2, 8, 1024), new(2, 8, 1024), wide(2, 1, 3072))
    return call


@pytest.mark.parametrize("arch", TARGETS)
def test_a_chain_keeps_its_roundings(compiler, a_chain, arch):
    (only,) = offline.launches_of(chain, arch, **a_chain)
    assert compiler(arch, only).erased_roundings == []


@pytest.mark.parametrize("arch", [75, 90, 120])
@pytest.mark.parametrize("function", [chains.attention_weights, chains.log_probabilities, chains.norms_gradient])
def test_a_softmax_or_a_norms_backward_keeps_its_roundings(compiler, function, arch):
    (call,) = chains.calls_in(function, *chains.rows(wide, 8, 64))
    (only,) = offline.launches_of(chain, arch, **call)
    assert compiler(arch, only).erased_roundings == []


def test_those_are_all_the_kernels():
    named = {name for kernels in CALLS for name in kernels.split(", ")} | {"chain"}
    assert named == {each.kernel.name for each in sanitized_launches(90)}


@pytest.mark.whole_matrix
@pytest.mark.parametrize("arch", TARGETS)
def test_every_branch_keeps_its_roundings(compiler, arch):
    assert [found for each in sanitized_launches(arch) for found in compiler(arch, each).erased_roundings] == []


@pytest.mark.parametrize("arch", TARGETS)
def test_inductors_kernels_keep_their_roundings(compiling_process, arch):
    assert compiling_process(inductor_kernels.erased, arch) == []


def without_the_cure(arch, variant):
    with mock.patch.object(launch, "with_scalar_multiplies", lambda ptx: ptx):
        return offline.examine(arch, variant).erased_roundings


@pytest.mark.skipif(not triton.__version__.startswith("3.6."), reason="later releases bring a ptxas without the fault")
@pytest.mark.parametrize("arch", [100, 120])
def test_without_scalar_multiplies_ptxas_fuses_some(compiling_process, a_chain, arch):
    for only in (*offline.launches_of(modulated, arch), *offline.launches_of(chain, arch, **a_chain)):
        found = compiling_process(without_the_cure, arch, launch.variant_of(only))
        assert found and all(message.startswith("fused") and "f32x2" in message for message in found)


def with_only_binaries_kept(arch, variant, cache):
    """From an empty cache, and then from a filled one."""
    target = GPUTarget("cuda", arch, 32)
    ptx = launch.compile_variant(variant, target).asm["ptx"]
    with mock.patch.dict(os.environ, TRITON_CACHE_DIR=str(cache), TRITON_STORE_BINARY_ONLY="1"):
        binaries = [launch.compile_variant(variant, target).asm["cubin"] for _ in range(2)]
        assert triton.knobs.compilation.store_binary_only and not triton.knobs.compilation.always_compile
    return [erased_roundings(ptx, binary) for binary in binaries]


@pytest.mark.parametrize("arch", [90, 100, 120])
def test_roundings_are_kept_where_triton_stores_no_ptx(compiling_process, arch, tmp_path):
    (only,) = offline.launches_of(modulated, arch)
    assert compiling_process(with_only_binaries_kept, arch, launch.variant_of(only), tmp_path) == [[], []]


def as_if_ptxas_had(changes, arch):
    """Assemble a changed copy of some PTX, and examine it as the binary of the original."""
    ptx = f""".version 8.7
        .target sm_{arch}{"a" * (arch >= 90)}
        .address_size 64
        .visible .entry kernel(.param .u64 at) {{
        .reg .b64 %rd; .reg .b32 %x, %y, %z, %product, %wide, %sum, %total; .reg .b16 %narrow;
        ld.param.u64 %rd, [at];
        ld.global.v2.f32 {{%x, %y}}, [%rd];
        ld.global.f32 %z, [%rd+8];
        mul.rn.f32 %product, %x, %y;
        add.rn.f32 %sum, %product, %z;
        cvt.rn.f16.f32 %narrow, %sum;
        cvt.f32.f16 %wide, %narrow;
        add.rn.f32 %total, %wide, %x;
        st.global.f32 [%rd], %total;
        ret; }}
    """
    backend = make_backend(GPUTarget("cuda", arch, 32))
    changed = functools.reduce(lambda text, change: re.sub(*change, text), changes, ptx)
    return erased_roundings(ptx, backend.make_cubin(changed, {}, backend.parse_options({}), arch))


@pytest.mark.parametrize("arch", [75, 120])
@pytest.mark.parametrize(
    ("changes", "found"),
    [
        ([], []),
        ([(r"(mul|add)\.rn", r"\1")], ["fused"]),
        ([("cvt.f32.f16 %wide, %narrow", "mov.b32 %wide, %sum")], ["dropped"]),
    ],
)
def test_each_kind_of_erasure_is_seen(compiling_process, changes, found, arch):
    assert [message.partition(":")[0] for message in compiling_process(as_if_ptxas_had, changes, arch)] == found
