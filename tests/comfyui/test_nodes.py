"""The nodes on a stand-in for ComfyUI. `test_real_comfyui.py` runs them in the real one."""

import functools
import gc
import logging
import re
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
from fusenorm.comfyui import arguments, blocks, finding, nodes, status
from fusenorm.comfyui.nodes import CompileModel, CompileVAE
from fusenorm.comfyui.whole_calls import WholeCalls
from fusenorm.compiler import inductor
from fusenorm.runtime import workers
from fusenorm.runtime.device import has_room
from fusenorm.sites import choosing, timing
from fusenorm.sites.idle import NAP
from fusenorm.sites.outcomes import Cause

WITH_INDUCTOR = inductor.compiled
BOTH = ["kernel"] * 2


@pytest.fixture(autouse=True)
def comfy_ops(monkeypatch, plain_cpu):
    monkeypatch.setitem(sys.modules, "comfy.ops", stand_in)
    functions = dict(vars(stand_in))
    with back_end(emulated=False), torch.inference_mode():  # as all of a workflow is
        yield
    assert all(vars(stand_in)[name] is value for name, value in functions.items()) and not stand_in.loans


@pytest.fixture
def stock():
    return stand_in.patcher()


@pytest.fixture
def shown(monkeypatch):
    """The texts that the server is given for node 7."""
    texts = []
    server = types.SimpleNamespace(send_progress_text=lambda text, node: node == "7" and texts.append(text))
    monkeypatch.setitem(sys.modules, "server", types.SimpleNamespace(PromptServer=mock.Mock(instance=server)))
    return texts


def tokens(length=3, dtype=torch.float32):
    return torch.randn(1, length, WIDTH, dtype=dtype, device=DEVICE)


def through_the_node(patcher, node=None):
    return CompileModel().compile(patcher, node)[0]


def blocks_of(patcher):
    return list(patcher.model.diffusion_model.blocks)


def attributes(model):
    return [dict(vars(module)) for module in model.modules()]


def paths(calls):
    return [call.reason or call.path for call in calls if call.op in ("graph", "Block")]


def check(stock, x, node=None, **options):
    """Assert stock's bits, and that nothing is left on the model. Returns each graph's path, or why none ran."""
    before = attributes(stock.model)
    with fusenorm.trace() as calls:
        got = through_the_node(stock, node).denoise(x, **options)
    assert attributes(stock.model) == before and set(vars(x)) == set()
    with fusenorm.trace() as none:
        assert_same_bits(got, stock.denoise(x, **options))
    assert none == []
    return paths(calls)


def states():
    return [graph.state for graph in blocks.graphs()]


def test_one_graph_serves_every_prompt_lora_and_checkpoint(stock):
    assert check(stock, tokens()) == check(stock, tokens(5)) == BOTH
    first, second = blocks_of(stock)
    for module, name in ((first, "gate"), (first.norm, "weight"), (first.linear, "weight")):  # a merged LoRA
        setattr(module, name, nn.Parameter(getattr(module, name) * 1.5, requires_grad=False))
    second.linear.weight_function = [lambda weight: weight + 0.25]  # one on an offloaded weight
    first.linear.to(torch.float8_e4m3fn).comfy_cast_weights = True
    assert check(stock, tokens()) == check(stand_in.patcher(), tokens()) == BOTH
    assert states() == ["equal"]


def test_one_graph_serves_dynamic_vram_with_any_lora(stock):
    stand_in.dynamic_vram(stock.model)
    assert check(stock, tokens()) == BOTH
    first, second = blocks_of(stock)
    first.norm.weight_function = [lambda weight: weight + 0.25]
    second.norm.to(torch.float8_e4m3fn)
    assert check(stock, tokens()) == BOTH and states() == ["equal"]


def test_a_weight_that_needs_no_moving_is_not_copied(stock):
    for block in blocks_of(stock):
        block.norm.comfy_cast_weights = True
    with back_end(emulated=False) as seen:
        assert check(stock, tokens()) == BOTH
    assert [name for name in seen[0] if "comfyui" in name] == ["fusenorm.comfyui_linear.default"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_code_that_reads_a_weight_gets_it_neither_cast_nor_patched(stock, dtype):
    for block in blocks_of(stock):
        block.gate.data = block.gate.data.to(dtype)
        block.linear.to(dtype)
        block.norm.weight_function = [lambda weight: weight + 0.25]
    assert check(stock, tokens(dtype=dtype), reads_a_weight=True) == BOTH


def test_a_weight_is_cast_to_the_dtype_of_its_layers_own_input(stock):
    for block in blocks_of(stock):
        block.gate.data = block.gate.data.bfloat16()
        block.linear.bfloat16()
        block.norm.weight_function = [lambda weight: weight + 1e-3]
    assert check(stock, tokens(dtype=torch.bfloat16), wide=True) == BOTH


@pytest.mark.parametrize("layout", ["TensorCoreFP8Layout", "TensorWiseINT8Layout"])
def test_an_activation_is_left_to_the_layer_that_computes_it_itself(stock, layout, monkeypatch):
    monkeypatch.setattr(
        "fusenorm.compiler.passes.sequence.fuse_chains", lambda graph: None
    )  # which would hide the tanh
    for block in blocks_of(stock):
        block.linear.weight = stand_in.Quantised(block.linear.weight, requires_grad=False)
        block.linear.layout_type = layout
    with back_end(emulated=False) as seen:
        assert check(stock, tokens(), activates=True) == BOTH
    assert len(seen) == 1 and ("aten.tanh.default" in seen[0]) == ("FP8" in layout)


def test_only_later_code_sees_what_a_linear_layer_did_to_its_input(stock):
    for block in blocks_of(stock):
        block.linear.__class__ = stand_in.fp8_ops.Linear
    with mock.patch.object(inductor, "compiled", WITH_INDUCTOR):
        assert check(stock, tokens()) == BOTH


def test_a_call_that_loads_a_lora_is_not_repeated_by_a_check(stock):
    stand_in.dynamic_vram(stock.model)
    x, found = tokens(), []
    for patcher in (stock, through_the_node(stock)):
        for block in blocks_of(stock):
            stand_in.Patch(block.linear)
        with fusenorm.trace() as calls:
            found.append(torch.stack([patcher.denoise(x) for _ in range(3)]))
    assert_same_bits(*found)
    assert not torch.equal(*found[0][:2]) and paths(calls)[2:] == BOTH * 2 and states() == ["equal"]


def test_a_call_that_patches_a_prefetched_weight_is_not_repeated_by_a_check(stock):
    stand_in.dynamic_vram(stock.model)
    layer, found = blocks_of(stock)[0].linear, []
    stand_in.Patch(layer)
    for patcher in (stock, through_the_node(stock)):
        for length in (3, 3, 4, 5):  # a check is due at each new length
            layer._prefetch = {"resident": False, "signature": None, "weight": layer.weight.clone()}
            torch.manual_seed(0)
            with fusenorm.trace() as calls:
                found.append(patcher.denoise(tokens(length)))
    assert_same_bits(torch.cat(found[4:], 1), torch.cat(found[:4], 1))
    assert paths(calls) == BOTH and states() == ["equal"]


def test_inductors_code_calls_a_layer_without_the_dispatcher(stock, monkeypatch):
    stand_in.dynamic_vram(stock.model)
    packets = torch.ops.fusenorm.comfyui_linear, torch.ops.fusenorm.comfyui_weights
    for packet in packets:
        monkeypatch.setattr(packet, "direct", mock.Mock(wraps=packet.direct))
    with mock.patch.object(inductor, "compiled", WITH_INDUCTOR):
        assert check(stock, tokens()) == BOTH
    assert all(packet.direct.called for packet in packets)


def test_a_patch_inside_the_blocks_keeps_them_stock_and_says_so(stock, shown):
    inner = {"attn1_patch": [lambda x, options: x * len(options["block"][0])]}
    assert check(stock, tokens(), "7", patches=inner) == [arguments.PATCHED] * 2
    assert check(stock, tokens(), patches_replace={"attn2": {("output", 0): None}}) == [arguments.PATCHED] * 2
    assert check(stock, tokens(), optimized_attention_override=print) == [arguments.PATCHED] * 2
    assert shown == [f"Block: stock code, since {arguments.PATCHED}"] and states() == []


def test_a_patch_between_the_blocks_gets_their_notes(stock):
    outer = {"attn1_patch": [], "output_block_patch": [lambda x, options: x * options["activations_shape"]]}
    assert check(stock, tokens(), patches=outer) == BOTH and states() == ["equal"]


def test_a_second_node_adds_nothing_and_the_model_can_be_freed():
    stock = stand_in.patcher()
    twice = through_the_node(through_the_node(stock))
    assert ([kind for kind, *_ in twice.wrappers], stock.wrappers) == (["sampler_sample", "apply_model"], [])
    twice.denoise(tokens())
    assert states() == ["equal"]
    weight = weakref.ref(blocks_of(stock)[0].linear.weight)
    del stock, twice
    gc.collect()
    assert weight() is None


@pytest.mark.parametrize("error", [stand_in.Cancelled, ValueError])
@pytest.mark.parametrize("calls_before", [0, 2])
def test_a_layers_error_reaches_comfyui_and_the_graph_is_kept(stock, error, calls_before):
    def failing(weight):
        raise error

    for _ in range(calls_before):
        check(stock, tokens())
    layer = blocks_of(stock)[0].linear
    layer.weight_function = [failing]
    before = attributes(stock.model)
    with pytest.raises(error):
        through_the_node(stock).denoise(tokens())
    assert attributes(stock.model) == before
    layer.weight_function = []
    assert check(stock, tokens()) == BOTH and states() == ["equal"]


def test_a_compiled_vae_can_be_cancelled():
    (vae,), x = CompileVAE().compile(stand_in.VAE()), torch.randn(1, WIDTH, 4, 4, device=DEVICE)
    for _ in range(3):
        vae.decode(x)
    stand_in.cancel.set()
    with pytest.raises(stand_in.Cancelled):
        vae.decode(x)
    assert states() == ["equal"]


def test_a_linear_layer_that_changes_the_dtype_returns_its_block_to_the_stock_code(stock, shown):
    for block in blocks_of(stock):
        block.linear.forward = lambda x: x.half()
    with pytest.warns(UserWarning, match=r"Block runs eagerly.*a linear layer made torch.float16 \[1, 3, 8\]"):
        assert "kernel" not in check(stock, tokens(), "7")
    assert [graph.cause for graph in blocks.graphs()] == [Cause.RUN_FAILED]
    assert shown == [f"Block: stock code, since {blocks.graphs()[0].reason}"]


def test_training_and_the_switch_run_stock_code(stock, monkeypatch):
    with torch.inference_mode(False):
        trained = stand_in.Patcher(nn.ModuleDict({"diffusion_model": stand_in.Denoiser()}).to(DEVICE))
        assert check(trained, tokens(), training=True) == ["gradients are on"] * 2
    monkeypatch.setenv("FUSENORM_DISABLE", "1")
    assert ["FUSENORM_DISABLE" in reason for reason in check(stock, tokens())] == [True] * 2
    assert states() == []


@pytest.mark.parametrize("name", ["linear_input_act", "INPUT_ACT_EAGER", "uncast_bias_weight"])
def test_a_comfyui_that_lacks_a_name_runs_stock_code(stock, name):
    with mock.patch.dict(vars(stand_in)):
        delattr(stand_in, name)
        assert check(stock, tokens()) == [f"this release of ComfyUI has no comfy.ops.{name}"] * 2


def test_a_cast_that_no_operator_serves_ends_the_graph_and_returns_its_loan(stock):
    stand_in.dynamic_vram(stock.model)
    for block in blocks_of(stock):
        block.norm.weight = stand_in.Quantised(block.norm.weight, requires_grad=False)
    for _ in range(3):
        assert "kernel" in check(stock, tokens())
    assert set(states()) == {"equal"} and all(history.breaks for history in blocks.histories())


def test_another_nodes_forward_is_kept(stock, shown):
    for block in blocks_of(stock):
        block.forward = lambda x, **options: x + 1
    assert check(stock, tokens(), "7") == [blocks.REPLACED] * 2
    assert shown == [f"Block: stock code, since {blocks.REPLACED}"]


@pytest.mark.no_wait
@pytest.mark.timed
def test_no_call_waits_and_the_node_shows_each_stage(stock, shown, monkeypatch, tmp_path, caplog):
    monkeypatch.setattr("fusenorm.compiler.background.cache_dir", lambda: tmp_path)
    monkeypatch.setattr(timing, "winner", lambda laps, ways: timing.Winner(min(ways, default=1)))
    monkeypatch.setattr(blocks._Sites, "have_gained", lambda sites: False)  # so no whole call is timed
    for worker in workers._pool.workers:  # on a CPU, a worker's compiler must see the device as users' do
        worker.stop()
    stand_in.dynamic_vram(stock.model)
    fast, x = through_the_node(stock, "7"), tokens()
    with caplog.at_level(logging.INFO, "fusenorm"), mock.patch.object(inductor, "compiled", None):  # a worker does
        for _ in range(40):
            with fusenorm.trace() as calls:
                assert_same_bits(fast.denoise(x), stock.denoise(x))
            workers.wait()
    *stages, last = dict.fromkeys(shown)
    assert stages == [status.FIRST_CALL, f"Block: {status.COMPILING}", f"Block: {status.TIMING}"]
    assert re.fullmatch(r"Block: \d+\.\d\dx as fast", last) and paths(calls) == BOTH
    assert caplog.messages.count(f"fusenorm: Denoiser: {last}") == 1
    assert "compiling Block in another process" in caplog.messages


@pytest.mark.timed
def test_a_slower_graph_is_not_used_and_refused_calls_do_not_decide_that(stock, shown, monkeypatch):
    monkeypatch.setattr(timing, "winner", lambda laps, ways: timing.Winner(1))
    for _ in range(20):
        check(stock, tokens(), optimized_attention_override=print)
    found = [check(stock, tokens(), "7") for _ in range(20)]
    assert found[0] == BOTH and [*filter(None, found)][-1] == [choosing.NO_GAIN] * 2  # the calls after that nap
    assert shown[-1] == f"Block: {status.NO_GAIN}"


@pytest.mark.timed
def test_a_model_that_gains_nothing_gets_no_sites_for_a_while_but_for_another_size(stock, shown, monkeypatch):
    def asked(x):
        with fusenorm.trace() as calls:
            assert_same_bits(fast.denoise(x), stock.denoise(x))
        return bool(calls)

    monkeypatch.setattr(timing, "winner", lambda laps, ways: timing.Winner(1))
    fast, x = through_the_node(stock, "7"), tokens()
    found = [asked(x) for _ in range(20 + 2 * (NAP + 1))]
    assert shown[20:] == [f"Block: {status.NO_GAIN}"] * len(found[20:])
    assert found[0] and sum(found[20:]) == 2 and asked(x.repeat(1, 4, 1))


@pytest.mark.timed
@pytest.mark.parametrize(("share", "keeps_them"), [(0.9, True), (1.1, False)])
def test_blocks_that_win_are_kept_only_if_whole_steps_are_quicker(share, keeps_them, stock, shown, monkeypatch):
    def end(lap):
        """The second of a step's two prompts is the shorter."""
        lap.host = lap.whole = (share if calls else 1) * (1, 0.5)[step % 2]
        lap._events = []
        return lap

    monkeypatch.setattr(timing, "winner", lambda laps, ways: timing.Winner(min(ways, default=1)))
    monkeypatch.setattr(timing.Lap, "end", end)
    fast, x, found = through_the_node(stock, "7"), tokens(), []
    for step in range(30):  # noqa: B007
        with fusenorm.trace() as calls:
            assert_same_bits(fast.denoise(x), stock.denoise(x))
        found.append(paths(calls))
    assert found[-8:] == [BOTH if keeps_them else []] * 8 and (shown[-1] == status.NO_GAIN) != keeps_them
    assert not keeps_them or found.count([]) == 4


def test_a_vae_without_sites_runs_in_one_chunk_of_frames(monkeypatch):
    monkeypatch.setattr(WholeCalls, "next_call", lambda whole: (True, False))
    vae, x = stand_in.VAE(), torch.randn(1, WIDTH, 4, 4, device=DEVICE)
    with mock.patch.object(nodes, "in_one_chunk", wraps=nodes.in_one_chunk) as in_one_chunk, fusenorm.trace() as calls:
        assert_same_bits(CompileVAE().compile(vae)[0].decode(x), vae.decode(x))
    assert (in_one_chunk.call_count, calls) == (1, [])


def test_the_members_of_a_unets_sequentials_are_the_blocks():
    class Stage(nn.Sequential):
        pass

    unet = nn.ModuleList([Stage(stand_in.Block(), nn.SiLU()), Stage(stand_in.Block())])
    assert list(finding.of_denoiser(unet)) == ["0.0", "1.0"]


@pytest.mark.parametrize("is_dynamic", [False, True])
def test_a_vae_of_an_unknown_kind_is_compiled(is_dynamic):
    vae, x = stand_in.VAE(), torch.randn(1, WIDTH, 4, 4, device=DEVICE)
    if is_dynamic:
        stand_in.dynamic_vram(vae.first_stage_model)
    before = attributes(vae.first_stage_model)
    (fast,) = CompileVAE().compile(*CompileVAE().compile(vae))
    assert isinstance(fast, stand_in.VAE) and type(vae) is stand_in.VAE and fast.patcher is not vae.patcher
    with fusenorm.trace() as calls:
        assert_same_bits(fast.decode(x), vae.decode(x))
        assert_same_bits(fast.encode(x), vae.encode(x))
    assert paths(calls) == BOTH and attributes(vae.first_stage_model) == before


def test_a_vae_with_nothing_to_fuse_says_so(shown):
    assert blocks.run(functools.partial(abs, 3), nn.Tanh(), status.Display("7"), False, lambda: 0) == 3
    assert shown == [status.NOTHING]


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


@pytest.mark.parametrize(("fraction", "room"), [(1.0, 110), (0.05, 50)])
def test_weights_that_dynamic_vram_would_evict_count_as_room_while_a_node_runs(fraction, room, monkeypatch):
    device, answers, analyze = torch.device("cuda", 0), [], mock.Mock(return_value=100)
    monkeypatch.setitem(sys.modules, "comfy.memory_management", types.SimpleNamespace(aimdo_enabled=True))
    monkeypatch.setitem(sys.modules, "comfy_aimdo.model_vbar", types.SimpleNamespace(vbars_analyze=analyze))
    monkeypatch.setattr(stand_in.VAE, "decode", lambda vae, sizes: answers.extend(has_room(device, n) for n in sizes))
    monkeypatch.setattr(nodes, "_compiled_class", nodes._compiled_class.__wrapped__)
    (vae,) = CompileVAE().compile(stand_in.VAE())
    facts = {"mem_get_info": (10, 1000), "memory_reserved": 0, "memory_allocated": 0, "current_device": 0}
    facts["get_per_process_memory_fraction"] = fraction
    with mock.patch.multiple(torch.cuda, **{name: mock.Mock(return_value=value) for name, value in facts.items()}):
        vae.decode([room, room + 1])
        assert answers == [True, False] and not has_room(device, 11)
    analyze.assert_called_once_with(0)
