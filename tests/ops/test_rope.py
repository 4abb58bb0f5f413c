"""The rope kernel."""

import functools

import pytest
import torch
from support import (
    BF16,
    DEVICE,
    FP16,
    FP32,
    GPU,
    KINDS,
    TOKENS,
    WIDTHS,
    affine,
    assert_same_bits,
    check,
    cuda_arithmetic,
    rand,
    tensor,
)

import fusenorm
from fusenorm import Norm, reference
from fusenorm.ops.rope.functions import general_rope

L = TOKENS if GPU else 2
both_pairings = pytest.mark.parametrize("interleaved", [True, False], ids=["interleaved", "halves"])


def tables(*shape, dtype=FP32):
    angles = 10 * rand(*shape, dtype=FP32)
    return angles.cos().to(dtype), angles.sin().to(dtype)


@both_pairings
@pytest.mark.parametrize(
    "dtypes", [(BF16, FP32), (BF16, BF16), (FP16, FP16), (FP32, FP32), (FP32, BF16), (BF16, FP16)], ids=str
)
@pytest.mark.parametrize("arithmetic", ["separate", "complex", "addcmul"])
@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_arithmetic_and_dtypes(arithmetic, dtypes, interleaved):
    x, (cos, sin) = rand(2, L, 3, 128, dtype=dtypes[0]), tables(L, 1, 64, dtype=dtypes[1])
    if arithmetic == "complex" and dtypes[1] == BF16:
        cos, sin = cos.float(), sin.float()
    x[0, 0, 0, :8], x[0, 0, 1], sin[0, 0, :2] = -0.0, 0.0, 0.0
    for norm in (None, affine("rms", 128, dtypes[0])):
        check("norm_rope", x, cos, sin, interleaved=interleaved, norm=norm, arithmetic=arithmetic)


@both_pairings
@pytest.mark.parametrize("dtype", [BF16, FP32] if GPU else [FP32], ids=str)
@pytest.mark.parametrize(("size", "pairs"), [(64, 32), (72, 36), (80, 16), (96, 48), (128, 48), (256, 128)])
@pytest.mark.parametrize("across_heads", [False, True], ids=["per head", "across heads"])
@pytest.mark.parametrize("kind", KINDS)
def test_norms_head_sizes_and_partial_rotation(kind, across_heads, size, pairs, dtype, interleaved):
    x, norm = rand(2, L, 5, size, dtype=dtype), affine(kind, 5 * size if across_heads else size, dtype)
    check("norm_rope", x, *tables(L, 1, pairs), interleaved=interleaved, norm=norm, across_heads=across_heads)


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("kind", KINDS)
def test_every_width_across_heads(kind, width):
    size = next(size for size in (128, 64, 72) if width % size == 0)
    norm = affine(kind, width, FP32)
    for tokens in [*range(1, 17), 2051] if GPU else [1]:
        x, angles = rand(1, tokens, width // size, size, dtype=FP32), tables(tokens, 1, size // 2)
        check("norm_rope", x, *angles, interleaved=True, norm=norm, across_heads=True)


@pytest.mark.parametrize("size", [64, 128])
@pytest.mark.parametrize("heads", [1, 2, 7, 8, 24])
def test_the_written_out_order_counts_heads_as_rows(heads, size):
    for tokens in (1, 2):
        x, norm = rand(1, tokens, heads, size, dtype=FP32), affine("rms_unfused", size, FP32)
        check("norm_rope", x, *tables(tokens, 1, size // 2), interleaved=False, norm=norm)


@both_pairings
@pytest.mark.parametrize(("size", "pairs"), [(2, 1), (7, 3), (10, 2), (576, 288), (1024, 100)])
def test_odd_and_large_heads(size, pairs, interleaved):
    for norm in (None, affine("rms_unfused", size)):
        check("norm_rope", rand(1, L, 3, size), *tables(L, 1, pairs), interleaved=interleaved, norm=norm)


@both_pairings
@pytest.mark.parametrize("across_heads", [False, True], ids=["per head", "across heads"])
@pytest.mark.parametrize("shape", [(32,), (2, 1, 1, 32), (2, L, 1, 32), (L, 12, 32), (2, L, 12, 32)], ids=str)
def test_per_batch_and_per_head_tables(shape, across_heads, interleaved):
    norm = affine("rms", 768 if across_heads else 64)
    check(
        "norm_rope", rand(2, L, 12, 64), *tables(*shape), interleaved=interleaved, norm=norm, across_heads=across_heads
    )


@both_pairings
def test_tables_at_strides_of_their_own(interleaved):
    x, (cos, sin) = rand(2, L, 4, 64), tables(1, L, 1, 64)
    check("norm_rope", x, cos[..., 0::2], sin[..., 1::2], interleaved=interleaved)
    check("norm_rope", x, cos[..., :32], rand(32, 4, L).permute(2, 1, 0), interleaved=interleaved)
    check("norm_rope", x, cos[..., :32], sin[..., :1], interleaved=interleaved)


@both_pairings
@pytest.mark.parametrize("across_heads", [False, True], ids=["per head", "across heads"])
@pytest.mark.parametrize("size", [64, 96])
def test_in_place_in_a_packed_qkv(size, across_heads, interleaved):
    qkv = rand(2, L, 8 + 2 + 2, size)
    (q, k, v), angles = qkv.split([8, 2, 2], 2), tables(L, 1, 24)
    before = v.clone()
    for x in (q, k):
        norm = Norm("rms", rand(x.shape[2] * size if across_heads else size), upcast=True, unit_offset=True)
        check("norm_rope", x, *angles, interleaved=interleaved, norm=norm, across_heads=across_heads, out=x)
    assert torch.equal(v, before)


@both_pairings
@pytest.mark.parametrize("across_heads", [False, True], ids=["per head", "across heads"])
@pytest.mark.parametrize("kind", KINDS)
def test_heads_first_input_and_output_into_a_slice(kind, across_heads, interleaved):
    x, joined = rand(2, 4, L, 64).transpose(1, 2), torch.zeros(2, 4, L + 3, 64, dtype=BF16, device=DEVICE)
    norm, out = affine(kind, 256 if across_heads else 64), joined.transpose(1, 2)[:, 3:]
    check("norm_rope", x, *tables(L, 1, 32), interleaved=interleaved, norm=norm, across_heads=across_heads, out=out)
    assert not joined[:, :, :3].any()


@both_pairings
def test_in_place_is_free_of_races(interleaved):
    source, angles, norm = rand(1, L, 72, 80), tables(L, 1, 24), affine("rms", 80)
    for _ in range(20 if GPU else 1):
        x = source.clone()
        check("norm_rope", x, *angles, interleaved=interleaved, norm=norm, out=x)


def test_a_quarter_turn_of_one_pair():
    for interleaved in (True, False):
        y = check("norm_rope", tensor([[[[1, 2, 3, 4]]]]), tensor([0]), tensor([1]), interleaved=interleaved)
        assert y.flatten().tolist() == [-2, 1, 3, 4]


def test_offsets_beyond_32_bits():
    storage = torch.empty(2**31 + 256, dtype=BF16, device=DEVICE)
    for shape, strides in (((1, 3, 1, 64), (0, 2**30, 0, 1)), ((1, 1, 3, 64), (0, 0, 2**30, 1))):
        x, table, out = (storage.as_strided(shape, strides, start).copy_(rand(*shape)) for start in (0, 64, 128))
        check("norm_rope", x, table[..., :32], table[..., 32:], interleaved=False, norm=Norm("rms"), out=out)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(70000, 2), (2, 70000)], ids=str)
def test_more_tokens_than_a_grid_axis_holds(shape):
    check("norm_rope", rand(*shape, 2, 64), *tables(*shape, 1, 32), interleaved=True, norm=Norm("rms"))


@pytest.mark.parametrize("widened", [False, True])
@pytest.mark.parametrize("across_heads", [False, True])
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(("size", "rotated", "table_heads"), [(128, 128, 1), (72, 40, 3)])
def test_tables_with_an_entry_per_channel(size, rotated, table_heads, interleaved, across_heads, widened, monkeypatch):
    x, (cos, sin) = rand(2, TOKENS, 3, size), rand(2, TOKENS, table_heads, rotated)
    options = {"interleaved": interleaved, "across_heads": across_heads}
    norm, channel = affine("rms", 3 * size if across_heads else size), torch.arange(size, device=x.device)
    halves = (slice(0, None, 2), slice(1, None, 2)) if interleaved else (slice(rotated // 2), slice(rotated // 2, None))
    with cuda_arithmetic():
        tables = [t.float() if widened else t for t in (cos, sin)]
        first, second = (reference.norm_rope(x, *(t[..., h] for t in tables), norm=norm, **options) for h in halves)
        want = torch.where(channel % 2 == 0 if interleaved else channel < rotated // 2, first, second)
        for path in ("kernel", "torch"):
            with fusenorm.trace() as calls:
                assert_same_bits(general_rope(x, cos, sin, norm, widened=widened, per_channel=True, **options), want)
            assert calls[0].path == path
            monkeypatch.setenv("FUSENORM_DISABLE", "1")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("per_channel", [False, True])
def test_tables_that_are_first_rounded_to_xs_dtype(per_channel, dtype, monkeypatch):
    x, (cos, sin) = rand(2, TOKENS, 3, 64).to(dtype), torch.randn(2, TOKENS, 1, 24, device=DEVICE)
    rotate = functools.partial(general_rope, x, interleaved=False, per_channel=per_channel)
    want = rotate(cos.to(dtype), sin.to(dtype))
    assert not torch.equal(rotate(cos, sin), want)
    for path in ("kernel", "torch"):
        with fusenorm.trace() as calls:
            assert_same_bits(rotate(cos, sin, narrowed=True), want)
        assert calls[0].path == path
        monkeypatch.setenv("FUSENORM_DISABLE", "1")
