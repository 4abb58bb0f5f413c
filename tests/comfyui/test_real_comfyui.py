"""The nodes in ComfyUI itself, with tiny models. These run where it is importable: put its folder on PYTHONPATH."""

import functools
import traceback

import pytest
import torch
from compiling import back_end, in_blocks
from support import GPU, assert_same_bits, cuda_arithmetic

import fusenorm
from fusenorm.comfyui import blocks, finding
from fusenorm.comfyui.nodes import CompileModel, CompileVAE
from fusenorm.comfyui.whole_calls import WholeCalls
from fusenorm.runtime.stack import in_one_chunk

pytest.importorskip("comfy.cli_args")

import real_comfy as real

# isort: split
import comfy.sd
import dynamic_on_cpu
from comfy.ldm.lightricks.vae import causal_video_autoencoder
from comfy.taesd.taesd import TAESD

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
    assert not any(history.breaks for history in blocks.histories())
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


def test_steps_without_sites_share_one_chunk_of_frames(as_for_users, monkeypatch):
    def inside(*_):
        chunks.append([frame for frame, _ in traceback.walk_stack(None) if frame.f_code is in_one_chunk.__code__])

    monkeypatch.setattr(WholeCalls, "next_call", lambda whole: (True, False))
    patcher, chunks = real.model(real.FAMILIES["flux"]), []
    patcher.model.diffusion_model.register_forward_pre_hook(inside)
    real.sample(CompileModel().compile(patcher)[0], real.FAMILIES["flux"], steps=3)
    assert len(chunks[0]) == 1 and chunks == chunks[:1] * 3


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


def check_vae(run, vae):
    """Returns the operations that ran."""
    with torch.inference_mode(), cuda_arithmetic():
        want = run(vae)
        with fusenorm.trace() as calls:
            assert_same_bits(run(CompileVAE().compile(vae)[0]), want)
    assert want.isfinite().all() and not blocks.graphs()
    assert all(call.path == "kernel" or (GPU and call.op == "convolution") for call in calls)
    return {call.op for call in calls}


# The others have a norm over the channels.
NORMS = {"image": "group_norm", "hunyuan": "group_norm"}


@pytest.mark.parametrize("name", real.VAES)
def test_a_vae_decodes_and_encodes(name):
    build, shape = real.VAES[name]
    vae, latent, pixels = build(), torch.randn(shape), torch.rand({"image": 1, "hunyuan": 5}.get(name, 9), 16, 16, 3)
    assert NORMS.get(name, "channel_norm") in check_vae(lambda vae: vae.decode(latent), vae)
    pixels = pixels.repeat(1, 2, 2, 1) if name == "ltx2" else pixels  # it crops to a multiple of 32
    assert NORMS.get(name, "channel_norm") in check_vae(lambda vae: torch.manual_seed(0) and vae.encode(pixels), vae)


@on_cpu
@pytest.mark.parametrize("name", real.VAES)
def test_a_vae_under_dynamic_vram(name):
    build, shape = real.VAES[name]
    vae, latent = build(), torch.randn(shape)
    real.management.load_models_gpu([vae.patcher])
    dynamic_on_cpu.load(vae.first_stage_model, {})
    with dynamic_on_cpu.dynamic_vram(vae.patcher, fitting=0.7) as pins:
        assert NORMS.get(name, "channel_norm") in check_vae(lambda vae: vae.decode(latent), vae)
    assert not pins


def test_a_video_that_ltx_decodes_in_chunks(monkeypatch):
    monkeypatch.setattr(causal_video_autoencoder, "get_max_chunk_size", lambda device: 2**12)
    latent = torch.randn(1, 128, 6, 4, 6)
    assert "channel_norm" in check_vae(lambda vae: vae.decode(latent), real.ltx_vae())


def test_the_first_ltx_which_has_a_timestep():
    latent = torch.randn(1, 128, 2, 4, 6)
    assert "channel_norm" in check_vae(
        lambda vae: torch.manual_seed(0) and vae.decode(latent), real.ltx_vae(timed=True)
    )


def test_a_tiled_decode():
    latent = torch.randn(1, 16, 4, 4)
    assert "group_norm" in check_vae(lambda vae: vae.decode_tiled(latent, 8, 8, overlap=2), real.image_vae())


def test_a_vae_of_another_kind_is_compiled(as_for_users):
    with real.only_shapes():
        module = TAESD(latent_channels=4)
    vae, latent = comfy.sd.VAE(real.random_weights(module)), torch.randn(1, 4, 4, 6)
    check(lambda vae: vae.decode(latent), vae, CompileVAE, 1)
