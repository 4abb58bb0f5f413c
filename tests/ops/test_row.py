"""The row kernel's options: dtypes, rounding, modulation, strides and outputs."""

import pytest
import torch
from support import BF16, DEVICE, DTYPES, FP16, FP32, GPU, KINDS, TOKENS, affine, assert_same_bits, check, rand

import fusenorm
from fusenorm import Norm, reference
from fusenorm.dispatch import tiling

L, D = TOKENS, 576


def check_all(residual, x, norm, gate, scale, shift, **options):
    check("gated_add", residual, x, gate, **options)
    check("norm_modulate", residual, norm, scale=scale, shift=shift, **options)
    check("add_norm_modulate", residual, x, norm, gate=gate, scale=scale, shift=shift, **options)


MIXES = [  # residual, x, gate, scale, shift, norm
    *([dtype] * 6 for dtype in DTYPES),
    [BF16, BF16, FP32, FP32, FP32, FP32],
    [FP32, BF16, BF16, BF16, FP32, BF16],
    [BF16, FP32, BF16, BF16, FP32, BF16],
    [FP16, BF16, FP16, BF16, FP16, BF16],
]


@pytest.mark.parametrize("dtypes", MIXES, ids=lambda mix: "-".join(str(d)[6:] for d in mix))
@pytest.mark.parametrize("rounding", ["eager", "once"])
@pytest.mark.parametrize("kind", KINDS)
def test_dtypes_and_rounding(kind, rounding, dtypes):
    residual, x = (rand(2, L, D, dtype=dtype) for dtype in dtypes[:2])
    tables = [rand(2, 1, D, dtype=dtype) for dtype in dtypes[2:5]]
    check_all(residual, x, affine(kind, D, dtypes[5]), *tables, rounding=rounding)


@pytest.mark.parametrize("weight_dtype", [BF16, FP32], ids=str)
@pytest.mark.parametrize("unit_offset", [False, True])
@pytest.mark.parametrize("upcast", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_norm_options(kind, upcast, unit_offset, weight_dtype):
    norm = Norm(kind, rand(D, dtype=weight_dtype), eps=1e-5, upcast=upcast, unit_offset=unit_offset)
    for rounding in ("eager", "once"):
        check("norm_modulate", rand(L, D), norm, scale=rand(D), shift=rand(D), rounding=rounding)


@pytest.mark.parametrize("given", ["", "gate", "scale", "shift", "gate shift"])
def test_each_part_is_optional(given):
    tables = {name: rand(D) for name in given.split()}
    for norm in (Norm("layer"), None):
        check("add_norm_modulate", rand(L, D), rand(L, D), norm, **tables)
    check_all(rand(L, D), rand(L, D), None, *(tables.get(name) for name in ("gate", "scale", "shift")))


@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
def test_scale_offset(dtype):
    for offset in (0, 0.5, -2.0, *[0.3] * GPU):  # on a CPU, PyTorch rounds the number to bf16 first
        check("norm_modulate", rand(L, D, dtype=dtype), None, scale=rand(D, dtype=dtype), scale_offset=offset)


@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
@pytest.mark.parametrize(
    "shape",
    [(), (1,), (D,), (1, 1, 1, D), (2, 1, 1, D), (2, 3, 1, D), (1, 3, 1, D), (3, D), (2, 3, 3, D), (2, 1, 3, 1)],
    ids=str,
)
def test_broadcast_per_frame_and_per_token_modulation(shape, dtype):
    residual, x = rand(2, 2, 3, 3, D, dtype=dtype)  # as many frames as tokens in each
    check_all(residual, x, Norm("layer"), *(rand(*shape, dtype=dtype) for _ in range(3)))


def test_operands_that_broadcast_each_their_own_way_in_six_dimensions():
    residual, x = rand(2, 2, 3, 2, 3, 2, 64)
    check_all(residual, x, Norm("rms"), rand(2, 1, 2, 1, 2, 64), rand(3, 1, 3, 1, 64), rand(2, 3, 1, 1, 2, 1))


def test_the_stream_broadcasts_too():
    check("gated_add", rand(1, L, D), rand(2, 1, D), rand(D))
    check("gated_add", rand(D), rand(L, 1), rand(2, 1, 1))
    check("gated_add", rand(), rand(), rand())
    check("norm_modulate", rand(L, D), None, scale=rand(2, 1, D))
    for kind in KINDS:
        check("add_norm_modulate", rand(1, L, D), rand(2, L, D), Norm(kind), scale=rand(2, 1, D))


@pytest.mark.parametrize("rounding", ["eager", "once"])
def test_where_the_residual_is_broadcast_the_other_operands_decide_the_strides(rounding):
    x, gate = rand(3, 2, 8).transpose(0, 1), rand(8, 3, 2).permute(2, 1, 0)
    for residual in (rand(8), rand(1, 3, 8), rand(2, 1, 8).expand(2, 3, 8)):
        for given in ((x,), (x[0], gate), (x[0, 0], (gate[0], x))):
            result = check("gated_add", residual, *given, rounding=rounding)
            assert result.stride() == reference.gated_add(residual, *given, rounding=rounding).stride()


@pytest.mark.parametrize("per_token", [False, True])
@pytest.mark.parametrize("rounding", ["eager", "once"])
@pytest.mark.parametrize("dtypes", [(FP32, BF16), (BF16, BF16), (FP32, FP32)], ids=str)
def test_table_and_temb_pairs(dtypes, rounding, per_token):
    table, temb = rand(1, 1, 3, D, dtype=dtypes[0]), rand(2, L if per_token else 1, 3, D, dtype=dtypes[1])
    pairs = zip(table.unbind(2), temb.unbind(2), strict=True)
    check_all(*rand(2, 2, L, D, dtype=dtypes[1]), Norm("layer", upcast=True), *pairs, rounding=rounding)


@pytest.mark.parametrize("index_dtype", [torch.int64, torch.int32, torch.uint8, torch.bool], ids=str)
@pytest.mark.parametrize("batches", [(2, 2), (1, 2), (2, 1), (1, 1)], ids=str)
@pytest.mark.parametrize("width", [72, D])
def test_indexed_tables(width, batches, index_dtype):
    index = torch.randint(5, (L, batches[1]), device=DEVICE).to(index_dtype).T
    gate, scale, shift = rand(batches[0], 5, 3 * width).chunk(3, 2)
    check_all(*rand(2, 2, L, width), Norm("rms"), gate, (rand(width), scale), shift, index=index)


def test_an_index_with_no_table_is_ignored():
    check("norm_modulate", rand(1, L, D), Norm("rms"), index=torch.zeros(1, L, dtype=torch.long, device=DEVICE))


@pytest.mark.parametrize("kind", [*KINDS, None])
@pytest.mark.parametrize("width", [72, 1536])
def test_an_index_outside_the_table_gives_nan_in_that_row_alone(width, kind):
    index, norm = torch.tensor([[0, 2, -1, 1, 2**40]], device=DEVICE), kind and Norm(kind)
    residual, x, gate, shift = rand(1, 5, width), rand(1, 5, width), rand(1, 3, width), rand(1, 2, width)

    def results(call, index):
        both = call("add_norm_modulate", residual, x, norm, gate=gate, shift=shift, index=index)
        return *both, call("norm_modulate", x, norm, shift=shift, index=index)

    with fusenorm.trace() as calls:
        bad = results(lambda op, *args, **kwargs: getattr(fusenorm, op)(*args, **kwargs), index)
    assert [call.path for call in calls] == ["kernel"] * 2
    for result, expected in zip(bad, results(check, index.clamp(0, 1)), strict=True):
        assert result[0, [1, 2, 4]].isnan().all()
        assert_same_bits(result[0, [0, 3]], expected[0, [0, 3]])


LAYOUTS = {
    "transposed": lambda b, n, d, dtype: rand(b, d, n, dtype=dtype).mT,
    "transposed, even": lambda b, n, d, dtype: rand(b, d, n + -n % 8, dtype=dtype).mT[:, :n],
    "sequence first": lambda b, n, d, dtype: rand(n, b, d, dtype=dtype).transpose(0, 1),
    "column slice": lambda b, n, d, dtype: rand(b, n, 3 * d, dtype=dtype)[..., d : 2 * d],
    "misaligned slice": lambda b, n, d, dtype: rand(b, n + 1, d + 3, dtype=dtype)[:, 1:, 1 : d + 1],
    "every third": lambda b, n, d, dtype: rand(b, n, 3 * d, dtype=dtype)[..., ::3],
    "expanded": lambda b, n, d, dtype: rand(1, n, d, dtype=dtype).expand(b, n, d),
}


@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("kind", KINDS)
def test_strided_streams(kind, layout, dtype):
    residual, x, norm = LAYOUTS[layout](2, L, D, dtype), rand(2, L, D, dtype=dtype), affine(kind, D, dtype)
    tables = {"scale": rand(2, 1, D, dtype=dtype), "shift": rand(2, 1, D, dtype=dtype)}
    path = "split" if kind == "rms_unfused" and "transposed" in layout else "kernel"
    check("norm_modulate", residual, norm, path=path, **tables)
    results = check("add_norm_modulate", residual, x, norm, path=path, **tables)
    expected = reference.add_norm_modulate(residual, x, norm, **tables)
    assert [t.stride() for t in results] == [t.stride() for t in expected]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_operand_has_strides_of_its_own(layout):
    strided = [LAYOUTS[layout](2, L, D, BF16) for _ in range(3)]
    norm = Norm("layer", rand(2 * D)[::2], rand(D))
    check_all(rand(2, L, D), strided[0], norm, strided[1], strided[2], rand(2, L, D))
    check("gated_add", *strided)


@pytest.mark.parametrize("dtype", [BF16, FP32] if GPU else [BF16], ids=str)
@pytest.mark.parametrize("width", [64, 128, 1152, 1536, 2240, 3072, 5120, 7168] if GPU else [1536, 3072, 7168])
@pytest.mark.parametrize("kind", ["layer", "rms"])
def test_a_transposed_stream_at_real_widths(kind, width, dtype):
    tokens, norm = 4104 if GPU else 8, Norm(kind, upcast=True)
    residual, x = rand(1, width, tokens, dtype=dtype).mT, rand(1, tokens, width, dtype=dtype)
    check_all(residual, x, norm, *rand(3, 1, 1, width, dtype=dtype))


@pytest.mark.parametrize(("rows", "warps", "block"), [(16, 8, 1024), (8, 4, 512), (4, 1, 2048), (1, 8, 512)])
@pytest.mark.parametrize("transposed", [False, True])
def test_a_launch_shape_never_changes_a_result(transposed, rows, warps, block, fresh, monkeypatch):
    cut = tiling.cut_row
    monkeypatch.setattr(tiling, "cut_row", lambda width, order, *_, **__: cut(width, order, rows, warps, block, 1024))
    x = rand(1, 2240, 24, dtype=FP32).mT if transposed else rand(1, 24, 2240, dtype=FP32)
    for kind in KINDS[:2] if transposed else KINDS:
        check("norm_modulate", x, Norm(kind))


def test_narrow_heads_in_a_packed_projection():
    for heads in (2, 24):
        check("norm_modulate", rand(2, L, 3, heads, 64)[:, :, 1], affine("rms", 64))


@pytest.mark.parametrize("kind", ["layer", "rms"])
def test_a_misaligned_view_does_not_reuse_the_aligned_launch(kind):
    storage, scale = rand(L * D + 8), rand(D + 1)
    for start in (0, 1, 4):
        x = storage[start : start + L * D].view(L, D)
        check("norm_modulate", x, None, scale=scale[start % 2 :][:D])
        check("norm_modulate", x, Norm(kind, upcast=True))
        check("norm_modulate", x, Norm(kind), path="split" if start == 1 else "kernel")


@pytest.mark.parametrize("kind", KINDS)
def test_outputs_into_slices_leave_the_rest_alone(kind):
    joined = torch.full((2, 2, L + 2, D + 16), 7.0, dtype=BF16, device=DEVICE)
    out, residual_out = joined[:, :, 1:-1, 8:-8]
    check("add_norm_modulate", *rand(2, 2, L, D), Norm(kind), scale=rand(D), out=out, residual_out=residual_out)
    joined[:, :, 1:-1, 8:-8] = 7
    assert (joined == 7).all()


@pytest.mark.parametrize("width", [6, 72, D, 5376, 40960])
@pytest.mark.parametrize("kind", KINDS)
def test_in_place(kind, width):
    path = "split" if width == 6 and kind != "rms_unfused" else "kernel"
    rows, norm, gate = L if GPU else 2, affine(kind, width), rand(width)
    residual, x = rand(rows, width), rand(rows, width)
    check("add_norm_modulate", residual, x, norm, gate=gate, out=x, residual_out=residual, path=path)
    check("add_norm_modulate", residual, x, norm, gate=gate, out=residual, residual_out=x, path=path)
    check("norm_modulate", x, norm, shift=gate, out=x, path=path)
    check("gated_add", residual, x, gate, out=residual)


def test_in_place_on_the_last_channels():
    whole = rand(2, 2, 6)
    before, last = whole.clone(), whole[..., 4:]
    check("norm_modulate", last, Norm("rms_unfused"), out=last)
    assert torch.equal(whole[..., :4], before[..., :4])


def test_an_output_may_be_a_table():
    scale, shift = rand(L, D), rand(L, D)
    check("add_norm_modulate", *rand(2, L, D), Norm("rms"), scale=scale, shift=shift, out=shift, residual_out=scale)


def test_writing_bumps_the_version_counter():
    x = rand(L, D)
    loss = (x * rand(D).requires_grad_()).sum()
    check("gated_add", x, rand(L, D), out=x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_offsets_beyond_32_bits():
    storage = torch.empty(2**31 + 256, dtype=BF16, device=DEVICE)  # its pages stay untouched
    x, scale, out = (storage.as_strided((3, 64), (2**30, 1), start) for start in (0, 64, 128))
    x.copy_(rand(3, 64))
    scale.copy_(rand(3, 64))
    check("norm_modulate", x, Norm("rms"), scale=scale, out=out)
    check("norm_modulate", x.T, None, scale=scale.T, out=out.T)
    check("norm_modulate", x[::2], None, scale=scale[::2])
    check("norm_modulate", rand(1, 2, 64), None, scale=scale[None], index=torch.tensor([[2, 0]], device=DEVICE))


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(70000, 2, 2), (2, 70000, 2), (2, 2, 70000)], ids=str)
def test_more_rows_than_a_grid_axis_holds(shape):
    b, f, t = shape
    check_all(*rand(2, *shape, 64), Norm("layer"), rand(b, 1, t, 64), rand(1, f, 1, 64), rand(b, f, 1, 64))


@pytest.mark.gpu
def test_modulation_is_not_expanded_in_memory():
    residual, x, table, temb = rand(1, 4096, D), rand(1, 4096, D), rand(1, 1, D, dtype=FP32), rand(1, 4096, D)
    index = torch.randint(2, (1, 4096), device=DEVICE)
    for options in ({"gate": (table, temb), "scale": table}, {"gate": rand(1, 2, D), "index": index}):
        options |= {"out": x, "residual_out": residual}
        check("add_norm_modulate", residual, x, Norm("layer"), **options)
        torch.cuda.reset_peak_memory_stats()
        fusenorm.add_norm_modulate(residual, x, Norm("layer"), **options)
        assert torch.cuda.max_memory_allocated() == torch.cuda.memory_allocated()
