"""The nodes on a stand-in for ComfyUI. `test_real_comfyui.py` runs them in the real one."""

import gc
import logging
import runpy
import sys
import types
import weakref
from unittest import mock

import pytest
import stand_in
import torch
from compiling import back_end
from stand_in import WIDTH
from support import DEVICE, assert_same_bits
from torch import nn

import fusenorm
from fusenorm import cli
from fusenorm.comfyui import blocks
from fusenorm.comfyui.nodes import CompileModel, CompileVAE
from fusenorm.compiler import inductor

WITH_INDUCTOR = inductor.compiled


@pytest.fixture(autouse=True)
def ops(request, monkeypatch, plain_cpu):
    monkeypatch.setitem(sys.modules, "comfy.ops", ops := stand_in.operations(getattr(request, "param", False)))
    monkeypatch.setattr(blocks, "_by_kind", {})
    with back_end(emulated=False):
        yield ops


@pytest.fixture
def stock(ops):
    return stand_in.patcher(ops)


@torch.inference_mode()
def tokens(length=3, dtype=torch.float32):
    return torch.randn(1, length, WIDTH, dtype=dtype, device=DEVICE)


def through_the_node(patcher):
    return CompileModel().compile(patcher)[0]


def attributes(model):
    return [dict(vars(module)) for module in model.modules()]


def check(stock, x, **options):
    """Assert stock's bits, and that nothing is left on the model. Returns each graph's path, or why none ran."""
    before = attributes(stock.model)
    with fusenorm.trace() as calls:
        got = through_the_node(stock).denoise(x, **options)
    assert attributes(stock.model) == before and set(vars(x)) == set()
    with fusenorm.trace() as none:
        assert_same_bits(got, stock.denoise(x, **options))
    assert none == []
    return [call.reason or call.path for call in calls if call.op in ("graph", "Block")]


def states():
    return [graph.state for graph in blocks.graphs()]


@pytest.mark.parametrize("ops", [False, True], ids=["cast", "lent"], indirect=True)
@torch.inference_mode()  # as all of a workflow is
def test_one_graph_serves_every_prompt_lora_and_checkpoint(ops, caplog):
    stock = stand_in.patcher(ops)
    with caplog.at_level(logging.INFO, "fusenorm"):
        assert check(stock, tokens()) == check(stock, tokens(5)) == ["kernel"] * 2
    assert caplog.messages.count("fusenorm: compiled Block, and checked it against eager") == 1
    first, second = stock.model.diffusion_model.blocks
    for module, name in ((first, "gate"), (first.norm, "weight"), (first.linear, "weight")):  # a merged LoRA
        setattr(module, name, nn.Parameter(getattr(module, name) * 1.5, requires_grad=False))
    assert check(stock, tokens()) == ["kernel"] * 2
    for layer in (second.norm, second.linear):  # a LoRA on offloaded weights
        layer.weight_function = [lambda weight: weight + 0.25]
    assert check(stock, tokens()) == ["kernel"] * 2
    for layer in (first.norm, first.linear):
        layer.to(torch.float8_e4m3fn).comfy_cast_weights = True
    assert check(stock, tokens()) == ["kernel"] * 2
    assert check(stand_in.patcher(ops), tokens()) == ["kernel"] * 2
    assert states() == ["equal"]


def test_a_layer_whose_input_is_wider_than_the_blocks_is_cast_anew(stock):
    for block in stock.model.diffusion_model.blocks:
        block.gate.data = block.gate.data.bfloat16()
        block.linear.bfloat16()
        block.norm.weight_function = [lambda weight: weight + 1e-3]
    assert set(check(stock, tokens(dtype=torch.bfloat16), wide=True)) == {"kernel"}


def test_a_norm_without_weights_keeps_its_graph_when_comfyui_starts_to_cast(stock):
    norms = [block.norm for block in stock.model.diffusion_model.blocks]
    for norm in norms:
        norm.weight = norm.bias = None
    x = tokens()
    assert check(stock, x) == ["kernel"] * 2
    want = stock.denoise(x)
    norms[0].comfy_cast_weights = True
    with fusenorm.trace() as calls:
        assert_same_bits(through_the_node(stock).denoise(x), want)
    assert [call.path for call in calls if call.op == "graph"] == ["kernel"] * 2 and states() == ["equal"]


def test_inductors_code_calls_a_linear_layer_without_the_dispatcher(stock, monkeypatch):
    packet = torch.ops.fusenorm.comfyui_linear
    monkeypatch.setattr(packet, "direct", mock.Mock(wraps=packet.direct))
    with mock.patch.object(inductor, "compiled", WITH_INDUCTOR):
        assert check(stock, tokens()) == ["kernel"] * 2
    assert packet.direct.called


def test_a_patch_for_one_place_still_finds_it(stock):
    assert check(stock, tokens(), patches_replace={("output", 0): None}) == ["kernel"] * 2
    assert states() == ["equal"] * 2


def test_a_second_node_adds_nothing_and_the_model_can_be_freed(ops):
    stock = stand_in.patcher(ops)
    twice = through_the_node(through_the_node(stock))
    assert (len(twice.wrappers), stock.wrappers) == (1, [])
    twice.denoise(tokens())
    assert states() == ["equal"]
    weight = weakref.ref(stock.model.diffusion_model.blocks[0].linear.weight)
    del stock, twice
    gc.collect()
    assert weight() is None


def test_a_layers_error_reaches_comfyui_and_the_graph_is_kept(stock):
    def cancelled(weight):
        raise InterruptedError

    layer = stock.model.diffusion_model.blocks[0].linear
    layer.weight_function = [cancelled]
    before = attributes(stock.model)
    with pytest.raises(InterruptedError):
        through_the_node(stock).denoise(tokens())
    assert attributes(stock.model) == before
    layer.weight_function = []
    assert check(stock, tokens()) == ["kernel"] * 2 and states() == ["equal"]


def test_a_vae_can_be_cancelled(ops):
    def cancelled():
        raise InterruptedError

    ops.run_every_op = cancelled
    with pytest.raises(InterruptedError):
        CompileVAE().compile(stand_in.VAE(ops))[0].decode(torch.randn(1, 2, 4, 4))
    assert states() == []


def test_a_linear_layer_that_changes_the_dtype_is_named(stock):
    stock.model.diffusion_model.blocks[0].linear.forward = lambda x: x.double()
    with pytest.raises(RuntimeError, match=r"linear made torch.float64 \[1, 3, 8\] of torch.float32"):
        through_the_node(stock).denoise(tokens())


def test_training_and_the_switch_run_stock_code(stock, monkeypatch):
    assert check(stock, tokens().clone(), training=True) == ["gradients are on"] * 2
    monkeypatch.setenv("FUSENORM_DISABLE", "1")
    assert ["FUSENORM_DISABLE" in reason for reason in check(stock, tokens())] == [True] * 2
    assert states() == []


def test_another_nodes_forward_is_kept(stock):
    for block in stock.model.diffusion_model.blocks:
        block.forward = lambda x, **options: x + 1
    with pytest.warns(UserWarning, match="Block runs eagerly, since something has replaced its forward"):
        assert check(stock, tokens()) == ["something has replaced its forward"] * 2


def test_many_offloaded_weights_are_not_all_brought_in(stock, monkeypatch):
    monkeypatch.setattr(blocks, "_MOST_CAST", WIDTH)
    stock.model.diffusion_model.blocks[0].norm.comfy_cast_weights = True
    with pytest.warns(UserWarning, match="Block runs eagerly, since too many of its weights are offloaded"):
        assert check(stock, tokens()) == ["too many of its weights are offloaded", "kernel"]


def test_the_members_of_a_unets_sequentials_are_the_blocks(ops):
    class Stage(nn.Sequential):
        pass

    unet = nn.ModuleList([Stage(stand_in.Block(ops), nn.SiLU()), Stage(stand_in.Block(ops))])
    assert list(blocks.of_denoiser(unet)) == ["0.0", "1.0"]


def test_a_vae(ops):
    vae, x = stand_in.VAE(ops), torch.randn(1, 2, 4, 4, device=DEVICE)
    before = attributes(vae.first_stage_model.to(DEVICE))
    (fast,) = CompileVAE().compile(*CompileVAE().compile(vae))
    assert isinstance(fast, stand_in.VAE) and type(vae) is stand_in.VAE and fast.patcher is not vae.patcher
    with fusenorm.trace() as calls:
        assert_same_bits(fast.decode(x), vae.decode(x))
        assert_same_bits(fast.encode(x), vae.encode(x))
    assert [call.path for call in calls if call.op == "graph"] == ["kernel"] * 2
    assert attributes(vae.first_stage_model) == before


def test_a_vae_with_nothing_to_compile_says_so():
    with (
        pytest.warns(UserWarning, match="Tanh has nothing to compile"),
        blocks.compiled(nn.Tanh(), blocks.of_autoencoder),
    ):
        assert states() == []


@pytest.mark.parametrize(
    ("node", "given", "error", "text"),
    [
        (CompileModel, nn.Identity(), TypeError, "must be a ComfyUI ModelPatcher with wrappers, not Identity"),
        (CompileModel, stand_in.Patcher(nn.Identity()), TypeError, "this Identity has no diffusion_model"),
        (CompileVAE, None, TypeError, "must be a ComfyUI VAE, not NoneType"),
        (CompileVAE, types.SimpleNamespace(first_stage_model=None), ValueError, "this VAE is empty"),
    ],
)
def test_bad_input(node, given, error, text):
    with pytest.raises(error, match=text):
        node().compile(given)


def test_the_command_installs_nodes_that_comfyui_can_call(tmp_path, ops, stock):
    (folder := tmp_path / "custom_nodes").mkdir()
    assert cli.main(["install-comfyui", str(tmp_path)]) == cli.main(["install-comfyui", str(folder)]) == 0
    (file,) = folder.iterdir()
    found, given = runpy.run_path(file), {"MODEL": stock, "VAE": stand_in.VAE(ops)}
    nodes = found["NODE_CLASS_MAPPINGS"]
    assert list(nodes) == list(found["NODE_DISPLAY_NAME_MAPPINGS"]) == ["FusenormCompileModel", "FusenormCompileVAE"]
    for node in nodes.values():
        inputs = {name: given[kind] for name, (kind,) in node.INPUT_TYPES()["required"].items()}
        (result,), (kind,) = getattr(node(), node.FUNCTION)(**inputs), node.RETURN_TYPES
        assert isinstance(result, type(given[kind])) and result is not given[kind]


def test_the_command_refuses_another_folder_and_anothers_file(tmp_path, capsys):
    def error():
        with pytest.raises(SystemExit, match="2"):
            cli.main(["install-comfyui", str(tmp_path)])
        return capsys.readouterr().err

    assert "custom_nodes is not a folder" in error()
    (file := tmp_path / "custom_nodes" / "fusenorm_nodes.py").mkdir(parents=True)
    assert "cannot be written" in error()
    file.rmdir()
    file.write_text("mine")
    assert "is not fusenorm's" in error() and file.read_text() == "mine"
