"""`compile` with no options: the model runs at once, while workers compile."""

import gc
import importlib
import logging
import os
import subprocess
import sys
import time
import weakref

import diffusers
import peft
import psutil
import pytest
import torch
import torch.nn.functional as F
import transformers
from diffusers.hooks import apply_layerwise_casting
from programs import Block, assert_same, randn, warmed, what_ran
from support import BF16, DEVICE, GPU
from torch import nn

import fusenorm
from fusenorm.compiler import background, inductor
from fusenorm.runtime import waiting, workers
from fusenorm.sites.outcomes import Cause

pytestmark = [pytest.mark.no_wait, pytest.mark.usefixtures("own_workers")]
MOST_CALLS = 60


@pytest.fixture(scope="module")
def own_workers():
    """On a CPU, a worker's compiler must see the device as users' do."""
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("TRITON_INTERPRET", raising=False)
        for worker in workers._pool.workers:
            worker.stop()
        yield


@pytest.fixture(autouse=True)
def new_cache(plain_cpu, tmp_path, monkeypatch):
    monkeypatch.setattr("fusenorm.compiler.background.cache_dir", lambda: tmp_path)
    with torch.no_grad():
        yield


def steps(block, x):
    return x + F.gelu(block.linear(block.norm(x))) * x


def two_blocks(steps=steps):
    return nn.Sequential(*[Block(steps, BF16 if GPU else torch.float32, norm=nn.LayerNorm(8)) for _ in range(2)])


def given(rows=4):
    return randn(rows, 8).to(BF16 if GPU else torch.float32)


def until_compiled(model, x, want):
    """Every result on the way is the stock code's. Returns the number of calls."""
    for count in range(MOST_CALLS):
        with fusenorm.trace() as calls:
            assert_same(model(x), want)
        if (ran := what_ran(calls)).compiled and not ran.reasons and not ran.checks:
            return count
        workers.wait()
    raise AssertionError(calls)


def test_a_run_switches_ways_in_mid_request(monkeypatch, caplog):
    monkeypatch.setattr(inductor, "compiled", None)  # this process compiles nothing
    model, inputs = two_blocks(), [given(rows) for rows in (4, 6, 9)]
    want = list(map(model, inputs))
    report = fusenorm.compile(model, cuda_graphs=False)
    assert_same(model(inputs[0]), want[0])
    assert not report.graphs
    with caplog.at_level(logging.INFO, "fusenorm"):
        counts = [until_compiled(model, x, y) for x, y in zip(inputs, want, strict=True)]
    assert counts[0] > 1 and [graph.state for graph in report.graphs] == ["equal"] * 2
    assert "compiling Block in another process" in caplog.text and "Block: compiled, after" in caplog.text


@pytest.mark.timed
def test_a_way_that_is_put_off_for_many_calls_is_still_timed(monkeypatch):
    monkeypatch.setattr(waiting, "_STALLS_S", 0)
    model, x = two_blocks(), given()
    want, report = model(x), fusenorm.compile(model, cuda_graphs=False)
    for call in range(MOST_CALLS):
        monkeypatch.setattr(waiting, "_STALLS_S", 0.25 * (call > 20))
        assert_same(model(x), want)
        workers.wait()
    assert [graph.state for graph in report.graphs] == ["equal"] and report.choices[0].gain


def test_after_the_reports_wait_the_next_calls_catch_up():
    model, x = two_blocks(), given()
    want, report = model(x), fusenorm.compile(model, cuda_graphs=False)
    assert report.wait()
    with fusenorm.trace() as calls:
        assert_same(warmed(model, x), [want] * 4)
    what_ran(calls, [report]).assert_all_compiled()


def test_a_later_model_loads_the_file_and_a_broken_one_is_replaced(monkeypatch, tmp_path):
    def run():
        model, x = two_blocks(), given()
        want = model(x)
        fusenorm.compile(model, cuda_graphs=False)
        until_compiled(model, x, want)

    run()
    with monkeypatch.context() as patch:
        patch.setattr(inductor, "compiled", None)
        patch.setattr(workers, "submit", None)
        run()
    (file,) = (tmp_path / "fusenorm").iterdir()
    file.write_bytes(file.read_bytes()[:100])
    with pytest.warns(UserWarning, match="this call waits for Block to compile"):
        run()
    assert not file.exists()


@pytest.mark.gpu
def test_a_worker_is_sent_the_verdicts_that_it_turns_out_to_lack(monkeypatch, tmp_path):
    """A second model finds the list of them on disk, and so needs no worker."""

    def run():
        model, x = two_blocks(lambda block, x: (block.linear(x).exp() + x).sin()), given()
        want = model(x)
        fusenorm.compile(model, cuda_graphs=False)
        until_compiled(model, x, want)

    monkeypatch.setattr(inductor, "compiled", None)
    run()
    monkeypatch.setattr(workers, "submit", None)
    run()
    assert len(list((tmp_path / "fusenorm").iterdir())) == 2


def kill_workers():
    for worker in workers._pool.workers:
        if worker.process is not None:
            worker.process.kill()


def test_the_model_goes_on_when_its_worker_is_killed():
    model, x = two_blocks(), given()
    want = model(x)
    fusenorm.compile(model, cuda_graphs=False)
    while workers.are_idle():
        assert_same(model(x), want)
    kill_workers()
    until_compiled(model, x, want)


def test_the_model_goes_on_when_no_worker_can_live(monkeypatch):
    monkeypatch.setattr(workers, "_MAIN", "raise SystemExit")
    kill_workers()
    model, x = two_blocks(), given()
    want, report = model(x), fusenorm.compile(model, cuda_graphs=False)
    with pytest.warns(UserWarning, match="worker process died"):
        for _ in range(MOST_CALLS):
            assert_same(model(x), want)
            workers.wait()
    assert [graph.cause for graph in report.graphs] == [Cause.COMPILE_FAILED]


LIBRARY = """
import torch

@torch.library.custom_op("tripling::tripled", mutates_args=())
def tripled(x: torch.Tensor) -> torch.Tensor:
    return x * 3

tripled.register_fake(torch.empty_like)
"""


def test_a_worker_imports_the_library_whose_operator_a_graph_calls(tmp_path, monkeypatch):
    (tmp_path / "tripling").mkdir()
    (tmp_path / "tripling" / "__init__.py").write_text(LIBRARY)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(inductor, "compiled", None)  # this process compiles nothing
    for worker in workers._pool.workers:  # a new one gets the new path
        worker.stop()
    tripled = importlib.import_module("tripling").tripled
    model, x = two_blocks(lambda block, x: tripled(steps(block, x))), given()
    want, report = model(x), fusenorm.compile(model, cuda_graphs=False)
    until_compiled(model, x, want)
    assert [graph.state for graph in report.graphs] == ["equal"]


@torch.library.custom_op("no_wait::doubled", mutates_args=())
def doubled(x: torch.Tensor) -> torch.Tensor:
    return x * 2


doubled.register_fake(torch.empty_like)
halved = torch.compiler.allow_in_graph(lambda x: x / 2)


@pytest.mark.parametrize("function", [doubled, halved])
def test_what_a_worker_cannot_compile_is_compiled_in_place_and_says_so(function):
    model, x = two_blocks(lambda block, x: function(steps(block, x))), given()
    want = model(x)
    fusenorm.compile(model, cuda_graphs=False)
    with pytest.warns(UserWarning, match="this call waits for Block to compile, since a worker cannot"):
        until_compiled(model, x, want)


def test_no_worker_starts_a_context_on_a_second_gpu_that_is_nearly_full(monkeypatch):
    with monkeypatch.context() as changes:
        changes.setattr(torch.cuda, "mem_get_info", lambda device: (1e9 if device.index < 2 else 9e9, 24e9))
        assert [background.has_room_for_workers([torch.device("cuda", i)]) for i in range(3)] == [True, False, True]
    monkeypatch.setattr(background, "has_room_for_workers", lambda devices: False)
    model, x = two_blocks(steps), given()
    want = model(x)
    fusenorm.compile(model, cuda_graphs=False)
    with pytest.warns(UserWarning, match="memory that this GPU is short of"):
        until_compiled(model, x, want)


def test_a_script_needs_no_guard_and_its_worker_ends_with_it(tmp_path):
    script = tmp_path / "script.py"
    script.write_text("""
import os, time, torch, fusenorm
from fusenorm.runtime import workers
print("started", flush=True)
fusenorm.compile(torch.nn.Linear(2, 2))
print(workers.submit("", os.getpid).result(), flush=True)
workers.submit("", time.sleep, 600)
time.sleep(0.2)
os._exit(0)
""")
    said, worker = subprocess.run([sys.executable, script], capture_output=True, text=True, check=True).stdout.split()
    deadline = time.monotonic() + 60
    while psutil.pid_exists(int(worker)) and psutil.Process(int(worker)).status() != psutil.STATUS_ZOMBIE:
        assert said == "started" and time.monotonic() < deadline
        time.sleep(0.05)


def test_what_python_prints_as_it_starts_is_no_reply(monkeypatch):
    monkeypatch.setattr(workers, "_MAIN", f"print('c shim loaded', end='', flush=True); {workers._MAIN}")
    kill_workers()
    assert workers.submit("", abs, -3).result(timeout=120) == 3


def test_progress_is_shown_on_a_terminal(monkeypatch, capsys):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    workers.wait()
    workers.submit("Block", os.getpid)
    while not workers.are_idle() or workers._pool.lock.locked():
        time.sleep(0.01)
    first, last = capsys.readouterr().err.splitlines()
    assert "compiling in the background" in first and "1 of 1 graphs compiled" in last


@pytest.mark.gpu
def test_a_worker_takes_none_of_the_gpus_memory(monkeypatch):
    def attending(block, x):
        heads = (steps(block, x) * torch.tensor(2.0, device=x.device))[None, None]
        return F.conv2d(F.scaled_dot_product_attention(heads, heads, heads), heads[..., :1, :1])[0, 0]

    monkeypatch.setattr(workers, "_MOST_WORKERS", 1)
    model, x = two_blocks(attending), given()
    want = model(x)
    fusenorm.compile(model, cuda_graphs=False)
    until_compiled(model, x, want)
    asked = [workers.submit("", eval, "__import__('torch')._C._cuda_hasPrimaryContext(0)") for _ in range(8)]
    assert not any(job.result() for job in asked)


def with_a_lora(name="default"):
    return peft.inject_adapter_in_model(lora(), two_blocks(), name)


def lora():
    return peft.LoraConfig(r=2, target_modules=["linear"], init_lora_weights=False)


def stock(model, x):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FUSENORM_DISABLE", "1")
        return model(x)


@pytest.mark.parametrize("wait", [False, True])
def test_a_strength_is_an_input_once_it_has_changed(wait):
    model, x = with_a_lora(), given()
    report = fusenorm.compile(model, wait=wait, cuda_graphs=False)
    for tenths in range(1, 12):
        for i, block in enumerate(model):
            block.linear.set_scale("default", tenths / 10 + i * (tenths > 5))
        until_compiled(model, x, stock(model, x))
    assert [graph.state for graph in report.graphs] == ["equal"] * 2


def test_a_float_that_is_more_than_a_factor_stays_a_constant():
    model, x = Block(lambda block, x: block.linear(x) / block.strength + block.strength), randn(4, 8)
    report = fusenorm.compile(model, wait=True, cuda_graphs=False)
    for model.strength in (0.3, 0.7, 0.9):
        until_compiled(model, x, stock(model, x))
    assert [graph.state for graph in report.graphs] == ["equal"] * 3


def test_an_ip_adapters_strength_is_an_input_too():
    attention = diffusers.models.attention_processor.Attention(8, 8, heads=1, dim_head=8)
    attention.set_processor(diffusers.models.attention_processor.IPAdapterAttnProcessor2_0(8, 8))
    text, x = (randn(1, 3, 8), [randn(1, 1, 4, 8)]), randn(1, 4, 8)
    model = Block(lambda block, x: block.attention(x, text), attention=attention)
    report = fusenorm.compile(model, wait=True, cuda_graphs=False)
    for tenths in range(1, 12):
        attention.processor.scale = [tenths / 10]
        until_compiled(model, x, stock(model, x))
    assert [graph.state for graph in report.graphs] == ["equal"] * 2


def test_another_lora_of_the_same_shape_compiles_nothing():
    model, x = with_a_lora("0"), given()
    report = fusenorm.compile(model, wait=True, cuda_graphs=False)
    for number in range(20):
        until_compiled(model, x, stock(model, x))
        for block in model:
            block.linear.update_layer(str(number + 1), 2, 8, config=lora())
            block.linear.set_adapter(str(number + 1))
    assert [graph.state for graph in report.graphs] == ["equal"]


@pytest.mark.timed
def test_the_layers_of_a_language_model_share_their_graphs():
    counts = []
    for layers in (2, 5):
        sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_hidden_layers=layers)).to(DEVICE)
        options = {
            "inputs": torch.ones(1, 5, dtype=torch.long, device=DEVICE),
            "min_new_tokens": 16,
            "max_new_tokens": 16,
        }
        want, report = model.generate(**options), fusenorm.compile(model, wait=True, cuda_graphs=False)
        assert_same(model.generate(**options), want)
        counts.append([graph.state for graph in report.graphs])
    assert counts[0] == counts[1] and set(counts[0]) == {"equal"}


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_a_mixture_of_experts_compiles_in_any_dtype(dtype):
    sizes = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    config = transformers.Qwen3MoeConfig(**sizes, **experts, num_key_value_heads=2, use_cache=False)
    layers = transformers.Qwen3MoeModel(config).to(DEVICE, dtype).eval()
    ids = torch.randint(64, (2, 8), device=DEVICE)
    want, report = layers(ids)[0], fusenorm.compile(layers, strict=True)
    assert_same([y[0] for y in warmed(layers, ids)], [want] * 4)
    assert {graph.state for graph in report.graphs} == {"equal"}


def test_layerwise_casting_does_not_shatter_a_block():
    model, x = two_blocks(), given()
    apply_layerwise_casting(model, torch.float8_e4m3fn, x.dtype)
    want, report = model(x), fusenorm.compile(model, wait=True)
    assert_same(warmed(model, x), [want] * 4)
    assert not report.graphs and any("layerwise casting" in reason for reason in report.not_fused)


def test_nor_does_casting_that_skips_a_blocks_first_layer():
    """diffusers skips those with "norm" in their names, such as the projection of a modulation."""

    def steps(block, x):
        return x + block.down(block.up(x * block.norm_scale(x)).relu())

    layers = ({name: nn.Linear(8, 8) for name in ("norm_scale", "up", "down")} for _ in range(2))
    model, x = nn.Sequential(*[Block(steps, torch.float32, **each) for each in layers]), randn(2, 8)
    apply_layerwise_casting(model, torch.float8_e4m3fn, x.dtype)
    assert model[0].norm_scale.weight.dtype == x.dtype != model[0].up.weight.dtype
    want, report = model(x), fusenorm.compile(model, wait=True)
    assert_same(warmed(model, x), [want] * 4)
    assert not report.graphs and any("layerwise casting" in reason for reason in report.not_fused)


def test_a_model_is_freed_at_once():
    model, x = two_blocks(), given()
    want = model(x)
    fusenorm.compile(model, cuda_graphs=False)
    until_compiled(model, x, want)
    weights = [weakref.ref(weight) for weight in model.parameters()]
    gc.disable()
    try:
        del model
        assert not any(weight() is not None for weight in weights)
    finally:
        gc.enable()


def test_assigning_the_report_to_the_model_names_the_mistake():
    model = fusenorm.compile(two_blocks(), wait=True)
    with pytest.raises(TypeError, match=r"not `model = fusenorm.compile\(model\)`"):
        model(given())
    with pytest.raises(AttributeError, match="in place"):
        model.generate()
