"""The examples of autoencoders and UNets, and what `fusenorm bench vae` makes of them."""

import itertools
import re

import pytest
import torch
from support import FP32
from tiny_conv import AUTOENCODERS, encoding, tiled

from fusenorm.bench import models, tables, timing, vae, vae_zoo
from fusenorm.eager.equality import same_bits


@pytest.mark.parametrize("family", AUTOENCODERS)
@pytest.mark.parametrize("direction", ["decoder", "encoder"])
def test_a_tiled_pass_splits_its_input_and_repeats_itself(family, direction):
    example = tiled(AUTOENCODERS[family] if direction == "decoder" else encoding(AUTOENCODERS[family]))
    model, inputs, tiles = example.build(FP32, "cpu"), example.inputs(FP32, "cpu"), []
    getattr(model, direction).register_forward_hook(lambda module, args, output: tiles.append(output.shape))
    (result,) = example.run(model, inputs)
    shape = example.geometry.pixel_shape if direction == "decoder" else example.geometry.latent_shape
    assert (len(result), *result.shape[-2:]) == (2, *shape(example.sizes)[-2:])
    assert min(tile[-1] for tile in tiles) < result.shape[-1]
    assert {tile[0] for tile in tiles} == {2 if family == "ltx_095" else 1}
    assert same_bits(example.run(model, inputs), [result])


@pytest.mark.parametrize("example", [*vae_zoo.DECODES, *vae_zoo.ENCODES], ids=lambda example: example.name)
def test_a_case_has_the_size_in_its_name(example):
    width, height, frames = re.search(r"(\d+) x (\d+)(?:, (\d+) frames)?$", example.name).groups("1")
    assert (1, *example.geometry.pixel_shape(example.sizes)[2:])[-3:] == (int(frames), int(height), int(width))


def test_the_contenders_leave_the_stock_model_as_it_is(monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **options: function)
    example = AUTOENCODERS["wan"]
    stock = example.build(FP32, "cpu")
    compiled, patched = (vae.prepare(example, stock, {}, name).args[0] for name in ("compile", "fusenorm"))
    assert all(weight.is_contiguous() for weight in stock.parameters())
    assert not any("forward" in vars(module) for module in stock.modules())
    assert patched.decoder.conv_in.weight is stock.decoder.conv_in.weight
    assert {weight.stride(1) for weight in compiled.decoder.parameters() if weight.shape[-2:] == (3, 3)} == {1}


@pytest.mark.parametrize(
    ("kernel", "glue"),
    [
        ("sm90_xmma_fprop_implicit_gemm_bf16bf16_bf16f32_f32_nhwckrsc_nhwc_execute_kernel__5x_cudnn", False),
        ("sm80_xmma_fprop_implicit_gemm_indexed_tf32f32_execute_kernel", False),
        ("void cutlass__5x_cudnn::Kernel<cutlass_tensorop_bf16_s16816fprop_optimized_bf16>(Params)", False),
        ("void implicit_convolveNd_sgemm<__nv_bfloat16, 3, 1024, 5, 5>(int, int)", False),
        ("void cudnn::cnn::conv2d_grouped_direct_kernel<false, true, float>(float const*)", False),
        ("void cudnn::winograd_nonfused::winogradForwardData4x4<float, float>(Params)", False),
        ("fmha_cutlassF_bf16_aligned_32x128_gmem_sm80(Params)", False),
        ("void cudnn::engines_precompiled::nchwToNhwcKernel<__nv_bfloat16, float>(Params)", True),
        ("void cudnn::engines_precompiled::nhwcToNchwKernel<cutlass::bfloat16_t, float>(Params)", True),
        ("void cudnn::ops::tensorTransformGeneric<float, float, float>(cudnnTensorTransformStruct)", True),
        ("void nhwcAddPaddingKernel<__nv_bfloat16, float>(int, int)", True),
        ("void cudnn::engines_precompiled::convertTensor_kernel<float, float, float>(float)", True),
        ("void at::native::RowwiseMomentsCUDAKernel<c10::BFloat16>(long)", True),
        ("triton_poi_fused_convolution_silu_3", True),
        ("channel_norm_kernel", True),
        ("conv_input_kernel", True),
        ("convolution_kernel", False),
    ],
)
def test_which_kernels_are_glue(kernel, glue):
    assert models.is_glue(kernel) == glue


def test_only_a_short_pass_is_led_in_by_another(monkeypatch):
    calls = []
    monkeypatch.setattr(timing, "event_ms", lambda work: work())
    runs = {name: lambda ms=ms: calls.append(ms) or ms for name, ms in (("eager", 5000), ("fusenorm", 300))}
    assert timing.passes_ms(runs, fewest_rounds=1) == {"eager": 5000, "fusenorm": 300}
    assert calls == [5000, 300, 300]


def test_each_run_follows_eager_equally_often(monkeypatch):
    calls = []
    monkeypatch.setattr(timing, "event_ms", lambda work: calls.append(work) or 5000)
    timing.passes_ms({name: name for name in "eabc"})
    assert "".join(calls) == "eabc" + "ebca" + "ecab"


@pytest.mark.parametrize(("times", "rounds"), [([100], 6), ([100, 100, 110, 110], 15)])
def test_an_unsteady_pass_is_timed_more_often(times, rounds, monkeypatch):
    calls, given = [], itertools.cycle(times)
    monkeypatch.setattr(timing, "event_ms", lambda work: calls.append(work) or next(given))
    timing.passes_ms({"eager": None})
    assert len(calls) == 2 * rounds


@pytest.mark.parametrize(("slow", "rounds", "median"), [(1, 3, 2000), (2, 5, 2000), (20, 9, 3000)])
def test_long_passes_are_timed_again_while_most_were_disturbed(slow, rounds, median, monkeypatch):
    calls, given = [], itertools.chain([2000], [3000] * slow, itertools.repeat(2000))
    monkeypatch.setattr(timing, "event_ms", lambda work: calls.append(work) or next(given))
    assert timing.passes_ms({"eager": None}) == {"eager": median} and len(calls) == rounds


def test_the_notes_of_the_vae_table(capsys):
    def entry(name, ms, peak, video):
        measures = {"ms": ms, "glue_ms": (1, 1), "peak_mb": peak, "differing": (0, 0)}
        named = {key: dict(zip(("eager", "fusenorm"), pair, strict=True)) for key, pair in measures.items()}
        return {"case": name, "path": "kernel", "output_mb": video} | named

    fell_back = {"path": "kernel+torch", "reasons": {"group_norm: too small": 2}}
    entries = [
        entry("Wan, 21 frames", (500, 200), (4000, 3000), 50),
        entry("Wan in fp32, 9 frames", (1, 1), (1, 1), 1) | fell_back,
        entry("Wan, 209 frames", (5200, 2020), (4900, 3440), 500),
    ]
    tables.show({"suite": "vae", "environment": {}, "cases": entries})
    shown = capsys.readouterr().out.splitlines()
    assert [line for line in shown if "times as long" in line] == [
        "Wan: 209 frames take 10.10 times as long as 21 (eager 10.40). "
        "The peak grows by 440 MB (eager 900), and the video itself by 450 MB."
    ]
    assert '- Wan in fp32, 9 frames: path "kernel+torch"; 2 group_norm: too small' in shown
    assert "| | fusenorm | 200.0 | 2.50x | 1.0 | 3000 | none |" in shown
