"""A product that is summed over rows, as the gradients of weights and modulations are."""

import offline
import pytest
import sanitize
import torch
import torch.nn.functional as F
from compiling import check_compiled, check_gradients
from support import BF16, DTYPES, FP32, GPU, rand

from fusenorm.eager.reductions import column_order

SUM, CHAIN = "fusenorm.column_sum.default", "fusenorm.chain.default"
SHAPES = [(2, 17, 32), (1, 70, 132), (3, 300, 36), (1, 1100, 128)]
SHAPES += [(1, 7800, 1536), (2, 4096, 3072), (1, 65_537, 128), (64, 197, 768), (1, 9000, 64), (300, 1030, 1024)] * GPU


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_each_way_of_dividing_the_rows(shape):
    dtype = DTYPES[SHAPES.index(shape) % 3]
    gradient, x = rand(2, *shape, dtype=dtype)
    assert check_compiled(lambda g, x: (g.float() * x).sum(1, keepdim=True), gradient, x) == [SUM]


FORMS = {
    "a shift": lambda g, x, scale: g.float().sum(1),
    "a gate in 16 bits": lambda g, x, scale: (g * x).sum((0, 1)),
    "a norm's weight": lambda g, x, scale: (g.float() * (x.float() * scale)).sum((0, 1), keepdim=True),
    "a modulation's scale": lambda g, x, scale: (g * ((x - scale.neg()) * scale)).sum(1),
    "a norm that rounds first": lambda g, x, scale: (g * (scale * x).to(x.dtype)).sum((1, 0)),
}


@pytest.mark.parametrize("name", FORMS)
def test_no_term_is_stored(name):
    operators = check_compiled(FORMS[name], *rand(2, 2, 70, 64), rand(2, 70, 1, dtype=FP32))
    assert [name for name in operators if "squeeze" not in name and "neg" not in name] == [SUM]


OTHERS = {
    "no product": lambda g, x: g.sum(1),
    "a slice": lambda g, x: (g * x)[..., :36].sum(1),
    "transposed": lambda g, x: (g.mT * x.mT).sum(2),
    "around a kept dimension": lambda g, x: (g * x).sum((0, 2)),
}


@pytest.mark.parametrize("name", OTHERS)
def test_other_sums_stay_atens(name):
    operators = check_compiled(lambda g, x: (OTHERS[name](g, x), (g + x).softmax(-1)), *rand(2, 2, 70, 64))
    assert "aten.sum.dim_IntList" in operators


def test_its_loads_are_vectors_and_nothing_spills(compiler):
    factors = dict(zip("xy", torch.zeros(2, 1, 1100, 1536, dtype=BF16), strict=True), scale=torch.zeros(1, 1100, 1))
    first, second = (compiler(90, each) for each in offline.launches_of(sanitize.summed_columns, **factors))
    assert first.loads[16] >= 8 and first.loads[2] == first.spilled_bytes == second.spilled_bytes == 0


def test_the_order_on_an_h100():
    sizes = (1, 63, 1536), (1, 512, 1536), (1, 7800, 1536), (2, 4096, 3072), (1, 65_537, 128), (1, 9000, 64)
    assert [column_order(*each, 132, 2048) for each in sizes] == [(1, 1), (4, 1), (4, 122), (4, 44), (4, 1025), (8, 71)]


def test_the_backward_of_a_norm_that_is_written_out_is_one_chain_and_one_sum():
    def norm(x, weight):
        wide = x.float()
        return (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6) * weight).to(x.dtype)

    backward, _ = check_gradients(norm, rand(2, 35, 128), rand(128, dtype=FP32))
    assert sorted(backward) == ["aten.pow.Tensor_Scalar", CHAIN, SUM]


@pytest.mark.parametrize("dtype", [FP32, pytest.param(BF16, marks=pytest.mark.gpu)])
def test_a_modulation_saves_no_normalised_input(dtype):
    def modulated(x, scale):
        return (F.layer_norm((x + 1).to(dtype), (128,)) * scale).to(x.dtype)

    backward, saved = check_gradients(modulated, x := rand(2, 35, 128), rand(2, 1, 128, dtype=dtype))
    assert sorted(backward) == [CHAIN, SUM]
    assert {t.dtype for t in saved if t.shape == x.shape} == {BF16} and sum(t.shape == x.shape for t in saved) == 1
