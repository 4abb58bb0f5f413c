"""The nodes in ComfyUI itself, with tiny models. These run where it is importable: put its folder on PYTHONPATH."""

import asyncio
import functools
from unittest import mock

import pytest
import torch
import written_orders
from compiling import arithmetic, back_end, in_blocks
from support import GPU, assert_same_bits

import fusenorm
from fusenorm import cli
from fusenorm.comfyui import blocks
from fusenorm.comfyui.nodes import CompileModel, CompileVAE
from fusenorm.ops.convolution import launch

pytest.importorskip("comfy.cli_args")

import real_comfy as real

FP8 = torch.float8_e4m3fn
TRANSFORMERS = ["wan", "flux", "qwen"]


@pytest.fixture(autouse=True)
def no_graphs_yet(monkeypatch):
    monkeypatch.setattr(blocks, "_by_kind", {})
    yield
    real.management.unload_all_models()


@pytest.fixture
def as_for_users(plain_cpu):
    with back_end(real=True, emulated=False), torch.inference_mode():
        yield


def check(run, stock, node, graph_runs):
    """The node's result equals stock's, which runs no graph although it shares the module. Returns the graph count."""
    with fusenorm.trace() as calls:
        got = run(node().compile(stock)[0])
    assert [call.path for call in calls if call.op == "graph"] == ["kernel"] * graph_runs
    with fusenorm.trace() as calls:
        want = run(stock)
    assert calls == [] and want.isfinite().all()
    assert_same_bits(got, want)
    assert {graph.state for graph in blocks.graphs()} == {"equal"}
    return len(blocks.graphs())


def check_model(patcher, name, **options):
    run = functools.partial(real.sample, latent=real.FAMILIES[name].latent, **options)
    return check(run, patcher, CompileModel, 2 * len(blocks.of_denoiser(patcher.model.diffusion_model)))


def leaves_weights_behind(patcher, found):
    """Whether a weight outside ComfyUI's layers is offloaded. The graph then copies it, and so is another graph."""
    modules = [inner for block in found.values() for inner in block.modules()]
    weights = [w for m in modules if not hasattr(m, "comfy_cast_weights") for w in m.parameters(recurse=False)]
    return any(weight.device != patcher.load_device for weight in weights)


@pytest.mark.parametrize("name", real.FAMILIES)
def test_no_lora_prompt_or_offloading_compiles_again(name, as_for_users):
    patcher, latent = real.model(real.FAMILIES[name]), real.FAMILIES[name].latent
    count = check_model(patcher, name)
    assert count == {"wan": 1, "flux": 2, "qwen": 1, "unet": 3}[name]
    tuned = real.with_lora(patcher, rank=2)
    assert not torch.equal(real.sample(tuned, latent), real.sample(patcher, latent))
    assert check_model(tuned, name, tokens=9) == count
    for share, rank in ((0.5, 3), (0, 4)):
        with real.low_vram(share):
            before, count = count, check_model(real.with_lora(patcher, rank), name, tokens=7)
            assert count == before or leaves_weights_behind(patcher, blocks.of_denoiser(patcher.model.diffusion_model))
            assert patcher.model.lowvram_patch_counter > 0


@pytest.mark.parametrize("name", TRANSFORMERS)
@pytest.mark.parametrize("options", [{}, {"scaled": True}, {"fp8_products": True}], ids=["cast", "scaled", "products"])
def test_fp8_weights(name, options, as_for_users):
    with mock.patch.object(real.management, "supports_fp8_compute", return_value=True):
        patcher = real.model(real.FAMILIES[name], torch.bfloat16 if "scaled" in options else FP8, **options)
    assert FP8 in {weight.dtype for weight in patcher.model.parameters()}
    count = check_model(patcher, name)
    assert check_model(real.with_lora(patcher, rank=2), name) == count


def test_a_lora_after_the_node(as_for_users):
    patcher, latent = real.model(real.FAMILIES["wan"]), real.FAMILIES["wan"].latent
    results = []
    for start in (patcher, CompileModel().compile(patcher)[0]):
        torch.manual_seed(1)
        results.append(real.sample(real.with_lora(start, rank=2), latent))
    assert_same_bits(*results)
    assert [graph.state for graph in blocks.graphs()] == ["equal"]


@pytest.mark.parametrize("name", TRANSFORMERS)
@torch.no_grad()
def test_chains_take_the_norms_the_modulation_and_rope(name):
    patcher = real.model(real.FAMILIES[name])
    run = functools.partial(real.sample, latent=real.FAMILIES[name].latent, steps=1)
    with in_blocks(patcher.model.diffusion_model):
        want = run(patcher)
    with back_end(real=True) as seen, fusenorm.trace() as calls:
        assert_same_bits(run(CompileModel().compile(patcher)[0]), want)
    assert {(call.op, call.path) for call in calls} == {("graph", "kernel"), ("chain", "kernel")}
    assert not [operator for graph in seen for operator in graph if "_norm" in operator or "rsqrt" in operator]
    # Only each stream's last gated add has no norm after it.
    assert [graph.count("aten.addcmul.default") for graph in seen] == {"wan": [1], "flux": [0, 0], "qwen": [2]}[name]
    products = [graph.count("aten.mul.Tensor") for graph in seen]
    assert products == {"wan": [0], "flux": [2, 1], "qwen": [0]}[name]


VAES = {"image": (real.image_vae, (1, 16, 4, 6), 1), "wan": (real.wan_vae, (1, 16, 4, 4, 6), 4)}


@pytest.mark.parametrize("name", VAES)
def test_a_vae(name, as_for_users):
    build, shape, chunks = VAES[name]
    vae, latent, pixels = build(), torch.randn(shape), torch.rand(1, 16, 16, 3)
    count = check(lambda vae: vae.decode(latent), vae, CompileVAE, chunks)
    with real.low_vram(0):
        before, count = count, check(lambda vae: vae.decode(latent), vae, CompileVAE, chunks)
        assert count == before or leaves_weights_behind(vae.patcher, blocks.of_autoencoder(vae.first_stage_model))
    assert check(lambda vae: torch.manual_seed(0) and vae.encode(pixels), vae, CompileVAE, 1) == count + 1


def test_a_tiled_decode(as_for_users):
    latent = torch.randn(1, 16, 4, 4)
    check(lambda vae: vae.decode_tiled(latent, tile_x=8, tile_y=8, overlap=2), real.image_vae(), CompileVAE, 3)


@pytest.mark.parametrize(("name", "kernel"), [("image", "group_norm"), ("wan", "channel_norm")])
@torch.no_grad()
def test_the_kernels_take_the_norms_of_a_vae(name, kernel, monkeypatch):
    if not GPU:  # inside an operator, the mode that gives CUDA's arithmetic is off
        monkeypatch.setattr(launch, "run_cudnn", functools.partial(written_orders.convolution, launch.run_cudnn))
    build, shape, _ = VAES[name]
    vae, latent = build(), torch.randn(shape)
    decoder = vae.first_stage_model.decoder

    def emulating(*args, **kwargs):
        with arithmetic():
            return type(decoder).forward(decoder, *args, **kwargs)

    with mock.patch.object(decoder, "forward", emulating):
        want = vae.decode(latent)
    with back_end(real=True) as seen, fusenorm.trace() as calls:
        assert_same_bits(CompileVAE().compile(vae)[0].decode(latent), want)
    assert {call.path for call in calls if call.op in ("graph", kernel)} == {"kernel"}
    assert kernel in {call.op for call in calls}
    for graph in seen:  # The attention's projection, and the norm after an upsampling, get layouts that have no kernel.
        assert graph.count("aten.convolution.default") <= 1 and graph.count("aten.linalg_vector_norm.default") <= 1
        assert "aten.native_group_norm.default" not in graph


def test_comfyui_loads_the_installed_file(tmp_path):
    nodes = pytest.importorskip("nodes")
    (tmp_path / "custom_nodes").mkdir()
    assert cli.main(["install-comfyui", str(tmp_path)]) == 0
    assert asyncio.run(nodes.load_custom_node(str(tmp_path / "custom_nodes" / "fusenorm_nodes.py")))
    assert {CompileModel, CompileVAE} <= set(nodes.NODE_CLASS_MAPPINGS.values())
