"""`fusenorm.compat.sglang` against its contract."""

import pytest
import torch
from support import BF16, DEVICE, DTYPES, FP32, GPU, assert_same_bits, check_contract, rand, tensor

import fusenorm
from fusenorm.compat.sglang import fuse_layernorm_scale_shift_gate_select01_kernel as select
from fusenorm.compat.sglang import fuse_residual_layernorm_scale_shift_gate_select01_kernel as select_with_residual
from fusenorm.compat.sglang import fuse_scale_shift_kernel as scale_shift

B, L, C = 2, 1026 if GPU else 6, 192
TABLES = ("scale0", "shift0", "gate0", "scale1", "shift1", "gate1")
SHAPES = [
    (),
    (1,),
    (C,),
    (B, C),
    (1, C),
    (L, C),
    (B, 1, C),
    (1, L, C),
    (B, L, 1),
    (B, 3, 1, C),
    (1, 2, 1, C),
    (B, L, 1, C),
]


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_each_form_of_table(shape):
    check_contract(scale_shift, rand(B, L, C), rand(*shape), rand(*shape))


@pytest.mark.parametrize("shift", [(B, L, C), (B, C), (1, 2, 1, C)], ids=str)
def test_a_per_frame_scale_with_another_shift(shift):
    check_contract(scale_shift, rand(B, L, C), rand(B, 3, 1, C, dtype=FP32), rand(*shift), scale_constant=0.5)


def test_a_table_of_two_dimensions_is_per_batch_item():
    x, scale = torch.ones(2, 2, 1, device=DEVICE), tensor([[1], [2]])
    assert check_contract(scale_shift, x, scale, 0 * scale).flatten().tolist() == [2, 2, 3, 3]
    assert not check_contract(scale_shift, x, 0 * scale, 0 * scale, scale_constant=0).any()


def test_numbers_and_block_sizes():
    x = rand(B, L, C)
    with fusenorm.trace() as calls:
        assert_same_bits(scale_shift(x, 0.3, 2, 1.0, 7, 5), x * (1.0 + 0.3) + 2)
    assert calls[0].path == "torch"


@pytest.mark.parametrize(
    ("shape", "message"),
    [((1, 2, 1, 8), "frames must divide the length"), ((2, 7), r"scale of shape \[2, 7\] .* x of shape \[2, 5, 8\]")],
)
def test_a_table_that_does_not_fit(shape, message):
    with pytest.raises(ValueError, match=message):
        scale_shift(rand(2, 5, 8), rand(*shape), rand(8))


def operands(dtype=BF16, residual=False, **changes):
    given = {"x": rand(B, L, C, dtype=dtype), "weight": None, "bias": None, "eps": 1e-6}
    given |= {name: rand(B, L, C, dtype=dtype) for name in ("residual", "residual_gate") if residual}
    given |= dict(zip(TABLES, rand(B, 6 * C, dtype=dtype).chunk(6, 1), strict=True))
    return given | {"index": torch.randint(-1, 2, (B, L), device=DEVICE) * 7} | changes


@pytest.mark.parametrize("function", [select, select_with_residual], ids=["plain", "residual"])
class TestSelect:
    @pytest.mark.parametrize("dtype", DTYPES, ids=str)
    def test_each_dtype(self, function, dtype):
        parameters = {"weight": rand(C, dtype=dtype), "bias": rand(C, dtype=dtype)}
        results = check_contract(function, **operands(dtype, function is not select, **parameters))
        assert all(t.is_contiguous() for t in results)

    @pytest.mark.parametrize("given", [(), ("weight",), ("bias",)], ids=str)
    def test_weight_and_bias_are_each_optional(self, function, given):
        check_contract(function, **operands(BF16, function is not select, **{name: rand(C) for name in given}))

    @pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int32], ids=str)
    def test_strides_and_dtypes_of_tables_and_index(self, function, dtype):
        index = torch.randint(0, 3, (L, B), device=DEVICE).to(dtype).T
        changes = {"index": index, "scale1": rand(C, B).T, "gate0": rand(B, C, dtype=FP32), "shift0": rand(1, C)}
        check_contract(function, **operands(BF16, function is not select, **changes))

    def test_the_other_paths(self, function, monkeypatch):
        given = operands(BF16, function is not select)
        narrow = {
            name: t[..., :190] if name in TABLES or getattr(t, "ndim", 0) == 3 else t for name, t in given.items()
        }
        check_contract(function, **narrow, path="split")
        monkeypatch.setenv("FUSENORM_DISABLE", "1")
        check_contract(function, **given, path="torch")

    def test_gradients_reach_the_tables(self, function):
        given = operands(FP32, function is not select, gate1=rand(B, C, dtype=FP32).requires_grad_())
        with fusenorm.trace() as calls:
            function(**given)[-1].sum().backward()
        assert calls[0].path == "torch"
        assert given["gate1"].grad[:, 0].tolist() == given["index"].bool().sum(1).tolist()

    @pytest.mark.parametrize(
        ("change", "message"),
        [
            (lambda: {"gate1": rand(B, C - 1)}, "gate1 has shape"),
            (lambda: {"index": torch.zeros(B, L + 1, dtype=torch.long, device=DEVICE)}, "index has shape"),
            (lambda: {"index": rand(B, L)}, "index must be an integer or bool"),
            (lambda: {"weight": rand(C + 4)}, "weight has shape"),
            (lambda: {"shift0": None}, "shift0 must be a tensor"),
        ],
    )
    def test_bad_operands_are_named(self, function, change, message):
        with pytest.raises((TypeError, ValueError), match=message):
            function(**operands(BF16, function is not select, **change()))


def test_results_have_the_dtype_of_x_and_not_of_the_residual():
    given = operands(residual=True) | {"residual": rand(B, L, C, dtype=FP32), "residual_gate": rand(B, 1, C)}
    assert {t.dtype for t in check_contract(select_with_residual, **given)} == {BF16}
