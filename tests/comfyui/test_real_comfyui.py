"""The nodes in ComfyUI itself, with tiny models. These run where it is importable: put its folder on PYTHONPATH."""

import functools
from unittest import mock

import pytest
import torch
import written_orders
from compiling import arithmetic, back_end, in_blocks
from support import GPU, assert_same_bits

import fusenorm
from fusenorm.comfyui import blocks, finding
from fusenorm.comfyui.nodes import CompileModel, CompileVAE
from fusenorm.ops.convolution import launch

pytest.importorskip("comfy.cli_args")

import real_comfy as real

# isort: split
import dynamic_on_cpu
from comfy.ldm.lightricks.vae import causal_video_autoencoder

on_cpu = pytest.mark.skipif(GPU, reason="benchmark.py runs the real dynamic VRAM there")


@pytest.fixture(autouse=True)
def unloaded():
    yield
    real.management.unload_all_models()


@pytest.fixture
def as_for_users(plain_cpu):
    with back_end(real=True, emulated=False, stock_first=True), torch.inference_mode():
        yield


def check(run, stock, node, graph_runs):
    """Every result of the node's equals stock's, until it runs compiled code alone. Returns the number of graphs."""
    with fusenorm.trace() as calls:
        want = run(stock)
    assert calls == [] and want.isfinite().all()
    for _ in range(5):
        with fusenorm.trace() as calls:
            assert_same_bits(run(node().compile(stock)[0]), want)
        if (paths := [call.reason or call.path for call in calls if call.op == "graph"]) == ["kernel"] * graph_runs:
            break
    assert paths == ["kernel"] * graph_runs and {graph.state for graph in blocks.graphs()} == {"equal"}
    assert not any(kind.compiled.backend.history.breaks for kind in blocks._kinds.values())
    return len(blocks.graphs())


def transformers_with(weights):
    return [(name, each) for name in real.FAMILIES for each in weights if name != "unet" and real.can_run(name, each)]


def graph_runs(patcher):
    """In two steps. The refiner of MiniMax's prompt runs before them."""
    return 2 * sum("token_refiner" not in name for name in finding.of_denoiser(patcher.model.diffusion_model))


def check_model(patcher, name, **options):
    run = functools.partial(real.sample, family=real.FAMILIES[name], **options)
    return check(run, patcher, CompileModel, graph_runs(patcher))


@pytest.mark.parametrize("name", real.FAMILIES)
def test_no_lora_or_later_prompt_compiles_again_and_offloading_changes_no_bit(name, as_for_users):
    patcher, family = real.model(real.FAMILIES[name]), real.FAMILIES[name]
    count, tuned = check_model(patcher, name), real.with_lora(patcher, rank=2)
    assert not torch.equal(real.sample(tuned, family), real.sample(patcher, family))
    assert check_model(tuned, name) == count
    second = check_model(tuned, name, tokens=9)
    assert check_model(tuned, name, tokens=11) == second and (second == count or name == "minimax")
    with real.low_vram(0):  # MiniMax's attention reads its norms' weights itself, and so misses this LoRA
        check_model(real.with_lora(patcher, rank=3), name, tokens=7)
        assert patcher.model.lowvram_patch_counter > 0


def test_a_model_that_reads_weights_itself_in_another_dtype(as_for_users):
    patcher = real.model(real.FAMILIES["minimax"])
    patcher.set_model_compute_dtype(torch.float32)
    check_model(real.with_lora(patcher, rank=2), "minimax")


@pytest.mark.parametrize(("name", "weights"), transformers_with(real.WEIGHTS[1:]))
def test_narrow_weights(name, weights, as_for_users):
    patcher = real.model(real.FAMILIES[name], weights)
    stored = {getattr(weight, "storage_dtype", weight.dtype) for weight in patcher.model.parameters()}
    assert (torch.int8 if weights == "int8" else real.FP8) in stored
    assert check_model(patcher, name) == check_model(real.with_lora(patcher, rank=2), name)


@on_cpu
@pytest.mark.parametrize(
    ("name", "weights", "fitting"),
    [("wan", "int8", 1), ("z_image", "bf16", 0), ("flux", "fp8", 1), ("ltx2", "bf16", 0.7), ("minimax", "int8", 0.8)],
)
def test_dynamic_vram_with_a_lora(name, weights, fitting, as_for_users):
    """Each run loads the weights anew. LTX-2 and MiniMax prefetch theirs."""
    patcher = real.model(real.FAMILIES[name], weights)
    patches = real.with_lora(patcher, rank=2).patches
    real.management.load_models_gpu([patcher])

    def run(patcher):
        dynamic_on_cpu.load(patcher.model, patches)
        return real.sample(patcher, real.FAMILIES[name], steps=4)

    without = real.sample(patcher, real.FAMILIES[name], steps=4)
    with dynamic_on_cpu.dynamic_vram(patcher, fitting) as pins:
        want = run(patcher)
        for _ in range(3):
            with fusenorm.trace() as calls:
                assert_same_bits(run(CompileModel().compile(patcher)[0]), want)
    assert not pins and not torch.equal(want, without) and {graph.state for graph in blocks.graphs()} == {"equal"}
    assert sum(call.op == "graph" and call.path == "kernel" for call in calls) >= graph_runs(patcher)


def test_a_lora_after_the_node(as_for_users):
    def run(patcher):
        torch.manual_seed(1)
        return real.sample(real.with_lora(patcher, rank=2), real.FAMILIES["qwen"])

    check(run, real.model(real.FAMILIES["qwen"]), CompileModel, 4)


@pytest.mark.parametrize(("name", "weights"), transformers_with(["bf16", "fp8_fast"]))
@torch.no_grad()
def test_chains_take_the_norms(name, weights):
    patcher = real.model(real.FAMILIES[name], weights)
    run = functools.partial(real.sample, family=real.FAMILIES[name], steps=1)
    with in_blocks(patcher.model.diffusion_model):
        want = run(patcher)
    with back_end(real=True) as seen, fusenorm.trace() as calls:
        for _ in range(3):
            assert_same_bits(run(CompileModel().compile(patcher)[0]), want)
    assert {call.path for call in calls if call.op == "chain"} == {"kernel"}
    assert not [operator for graph in seen for operator in graph if "_norm" in operator or "rsqrt" in operator]


GRAPHS_IN_A_DECODE = {"image": 1, "wan_2_1": 2, "wan_2_2": 2, "hunyuan": 1, "ltx2": 2}


@pytest.mark.parametrize("name", real.VAES)
def test_a_vae(name, as_for_users):
    (build, shape), chunks = real.VAES[name], GRAPHS_IN_A_DECODE[name]
    vae, latent, pixels = build(), torch.randn(shape), torch.rand(1, 32, 32, 3)
    count = check(lambda vae: vae.decode(latent), vae, CompileVAE, chunks)
    assert check(lambda vae: torch.manual_seed(0) and vae.encode(pixels), vae, CompileVAE, 1 + (name == "ltx2")) > count


@on_cpu
@pytest.mark.parametrize("name", real.VAES)
def test_a_vae_under_dynamic_vram(name, as_for_users):
    (build, shape), chunks = real.VAES[name], GRAPHS_IN_A_DECODE[name]
    vae, latent = build(), torch.randn(shape)
    real.management.load_models_gpu([vae.patcher])
    dynamic_on_cpu.load(vae.first_stage_model, {})
    with dynamic_on_cpu.dynamic_vram(vae.patcher, fitting=0.75) as pins:
        check(lambda vae: vae.decode(latent), vae, CompileVAE, chunks)
    assert not pins


def test_a_video_that_ltx_decodes_in_chunks(as_for_users, monkeypatch):
    monkeypatch.setattr(causal_video_autoencoder, "get_max_chunk_size", lambda device: 2**13)
    latent = torch.randn(1, 128, 12, 4, 6)
    check(lambda vae: vae.decode(latent), real.ltx_vae(), CompileVAE, 6)


def test_a_tiled_decode(as_for_users):
    latent = torch.randn(1, 16, 4, 4)
    check(lambda vae: vae.decode_tiled(latent, tile_x=8, tile_y=8, overlap=2), real.image_vae(), CompileVAE, 3)


@pytest.mark.parametrize(("name", "kernel"), [("image", "group_norm"), ("wan_2_1", "channel_norm")])
@torch.no_grad()
def test_the_kernels_take_the_norms_of_a_vae_whose_weights_are_cast(name, kernel, monkeypatch):
    if not GPU:  # inside an operator, the mode that gives CUDA's arithmetic is off
        monkeypatch.setattr(launch, "run_cudnn", functools.partial(written_orders.convolution, launch.run_cudnn))
    build, shape = real.VAES[name]
    vae, latent = build(), torch.randn(shape)
    decoder = vae.first_stage_model.decoder
    real.management.load_models_gpu([vae.patcher])
    for layer in decoder.modules():
        if hasattr(layer, "comfy_cast_weights"):
            layer.weight_function = [torch.neg]

    def emulating(*args, **kwargs):
        with arithmetic():
            return type(decoder).forward(decoder, *args, **kwargs)

    with mock.patch.object(decoder, "forward", emulating):
        want = vae.decode(latent)
    with back_end(real=True) as seen, fusenorm.trace() as calls:
        assert_same_bits(CompileVAE().compile(vae)[0].decode(latent), want)
    assert {call.path for call in calls if call.op in ("graph", kernel)} == {"kernel"}
    assert kernel in {call.op for call in calls}
    for graph in seen:  # What follows the attention, an upsampling or a slice of frames gets a layout with no kernel.
        assert graph.count("aten.convolution.default") <= 2 and graph.count("aten.linalg_vector_norm.default") <= 3
        assert "aten.native_group_norm.default" not in graph and "fusenorm.comfyui_weights.default" in graph
