"""Arithmetic on integers, comparisons, and the dequantising that is written in them."""

import itertools

import gguf
import inductor_kernels
import pytest
import torch
from compiling import back_end, check_compiled
from diffusers.quantizers.gguf import utils
from programs import assert_same
from support import BF16, DEVICE, DTYPES, GPU, rand

from fusenorm.compiler import inductor
from fusenorm.compiler.lowerings import constants
from fusenorm.compiler.passes.allow_list import INTEGERS
from fusenorm.runtime.device import has_fp8

pytestmark = pytest.mark.usefixtures("plain_cpu")


def assert_all_inductors(function, inputs, monkeypatch):
    monkeypatch.setattr(inductor, "_in_aten", lambda op, *_, **__: pytest.fail(str(op)))
    with back_end(real=True, emulated=False):
        compiled = torch.compile(function, backend=lambda *graph: inductor.compiled(*graph), fullgraph=True)
        assert_same(compiled(*inputs), function(*inputs))


def pairs(dtype):
    """Each end of the range, and each shift, meets every other."""
    low, high = (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    values = [n for n in (low, low + 1, high - 1, high, *range(-9, 10), 15, 16, 31, 32, 63, 64, 77) if low <= n <= high]
    return list(torch.tensor(list(itertools.product(values, repeat=2)), device=DEVICE).to(dtype).T.contiguous())


@pytest.mark.parametrize("dtype", INTEGERS if GPU else [torch.bool, torch.uint8, torch.int8, torch.int64], ids=str)
def test_integer_steps(dtype, monkeypatch):
    def function(a, b):
        results = [a & b, a | b, a ^ b, ~a, a + b, a * b, a.maximum(b), a.minimum(b), a == b, a != b, a < b, a >= 1]
        results += [a.logical_and(b), a.logical_not(), a.long() + b, *(a.to(each, copy=True) for each in INTEGERS)]
        if dtype != torch.bool:
            results += [a - b, 3 - a, -a, a.abs(), a << b, a >> b, a << 3, a >> 7, a // 7, a % 7, a.clamp(1, 9)]
            results += [a.clamp(max=5), (a * b) >> 1, (a + b) > a, a.bitwise_left_shift(b)]
        return results

    assert_all_inductors(function, pairs(dtype), monkeypatch)


@pytest.mark.parametrize("dtype", DTYPES if GPU else [BF16], ids=str)
def test_comparisons_of_floats(dtype, monkeypatch):
    values = torch.tensor([0.0, -0.0, 1e-40, 6e-8, 0.5, -3, torch.inf, -torch.inf, torch.nan], device=DEVICE).to(dtype)
    inputs = values, values[:, None].clone()
    assert_all_inductors(
        lambda a, b: [a == b, a != b, a < b, a <= b, a > 0, a >= 0.5, a > -torch.inf], inputs, monkeypatch
    )


@pytest.mark.parametrize(
    "function",
    [lambda x, n: x > 0.3, lambda x, n: n > 300, lambda x, n: n > 2.5, lambda x, n: n // -2, lambda x, n: n % (n | 1)],
)
def test_what_might_be_converted_or_might_trap_stays_atens(function, monkeypatch):
    left, in_aten = [], inductor._in_aten
    monkeypatch.setattr(inductor, "_in_aten", lambda op, *args, **named: left.append(op) or in_aten(op, *args, **named))
    check_compiled(function, rand(64), torch.arange(64, device=DEVICE).byte(), real=True, is_fused=None, paths=())
    assert len(left) == 1


def test_a_short_constant_that_a_worker_traces_as_a_copy_is_written_into_the_kernel(monkeypatch):
    def function(x):
        return x >> torch.tensor([0, 4, 7], dtype=torch.uint8).to(DEVICE, copy=True)

    written, chosen = [], constants._chosen
    monkeypatch.setattr(constants, "_chosen", lambda numbers, fake: written.append(numbers) or chosen(numbers, fake))
    assert_all_inductors(function, [torch.arange(255, device=DEVICE).byte().view(-1, 3)], monkeypatch)
    assert written == [[0, 4, 7]]


GGUF = "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"
BLOCKS = 512


def dequantising(name, device):
    kind = getattr(gguf.GGMLQuantizationType, name)
    count, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = torch.randint(256, (BLOCKS, size), dtype=torch.uint8, device=device)
    return lambda blocks: utils.dequantize_functions[kind](blocks, count, size).reshape(64, -1).to(BF16), blocks


@pytest.mark.parametrize("name", GGUF if GPU else ["Q4_K", "Q6_K"])
def test_gguf_has_eagers_bits(name):
    check_compiled(*dequantising(name, DEVICE), real=True, paths=())


@pytest.mark.parametrize("name", ["Q4_0", "Q5_1", "Q8_0", "Q4_K", "Q5_K", "Q6_K"])
def test_one_kernel_writes_a_gguf_weight(compiling_process, name):
    sizes = compiling_process(elements_of_each_kernel, name)
    whole = BLOCKS * gguf.GGML_QUANT_SIZES[getattr(gguf.GGMLQuantizationType, name)][0]
    assert [size for size in sizes if size > whole // 8] == [whole]


def elements_of_each_kernel(name):
    return inductor_kernels.launch_sizes(inductor_kernels.module_for(*dequantising(name, "cpu")))


@pytest.mark.gpu
def test_int8_and_fp8_weights_with_their_scales(monkeypatch):
    weight = torch.randint(-128, 128, (64, 256), dtype=torch.int8, device=DEVICE)
    stored = [weight, *[weight.view(torch.float8_e4m3fn)] * has_fp8(weight.device)]

    def function(stored, by_row, whole):
        return [w.to(BF16) * scale for w in stored for scale in (by_row, whole)] + [(stored[0] - 3) * by_row]

    assert_all_inductors(function, (stored, rand(64, 1), torch.tensor(0.013, device=DEVICE)), monkeypatch)
