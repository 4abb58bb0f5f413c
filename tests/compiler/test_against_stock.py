"""The user's Python is the reference and the fallback, whatever Dynamo makes of it."""

import contextlib
import functools
import gc
import math
import os
import random
import subprocess
import sys
import threading

import pytest
import torch
import torch.nn.functional as F
from compiling import back_end
from programs import WARM_UP, Block, Layer, as_stock, assert_same, called, randn, training, warmed, what_ran
from support import BF16, DEVICE, GPU, rand
from tiny import TINY
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import fusenorm
from fusenorm.compiler import inductor
from fusenorm.compiler.backend import backend
from fusenorm.compiler.checking.trial import Trial
from fusenorm.compiler.tracing import scope
from fusenorm.sites import settings
from fusenorm.sites.outcomes import Cause

pytestmark = pytest.mark.filterwarnings("ignore:fusenorm. .* runs eagerly")


@pytest.fixture(autouse=True)
def as_for_users(request):
    if not GPU:
        request.getfixturevalue("plain_cpu")


def residual(block, x):
    return block.linear(x) + x


# The checks


def test_the_first_calls_are_stock_and_later_checks_thin_out():
    ran = as_stock(lambda use: list(map(use(Block(residual)), randn(200, 2, 8))))
    assert (ran.checks, ran.compiled) == (4, 196) and ran.states == {"equal"}


def test_a_graph_that_goes_wrong_later_is_caught(monkeypatch):
    def wrong_at_odd_sizes(graph, inputs):
        return lambda *inputs: [y + len(y) % 2 for y in graph(*inputs)]

    def program(use):
        model = use(Block(residual))
        return [model(randn(n, 8)) for n in (2, 4, 4, 4, 4, 5, 5)]

    monkeypatch.setattr(inductor, "compiled", wrong_at_odd_sizes)
    ran = as_stock(program, real=True)
    assert ran.compiled == 2 and ran.graphs[-1].cause is Cause.DIFFERS


def test_a_result_that_should_alias_an_input_must(monkeypatch):
    monkeypatch.setattr(inductor, "compiled", lambda graph, _: lambda *inputs: [y.clone() for y in graph(*inputs)])
    ran = as_stock(lambda use: warmed(use(Block(lambda s, x: (s.linear(x), x.t()))), randn(8, 8)), real=True)
    assert not ran.compiled and [graph.cause for graph in ran.graphs] == [Cause.DIFFERS]


def test_lack_of_memory_postpones_a_check(monkeypatch):
    shortages = iter([True, True])

    def outcome(trial, run, own=Trial.outcome):
        if next(shortages, False):
            raise torch.OutOfMemoryError
        return own(trial, run)

    monkeypatch.setattr(Trial, "outcome", outcome)
    ran = as_stock(lambda use: list(map(use(Block(residual)), randn(12, 2, 8))))
    assert ran.compiled and ran.states == {"equal"} and all("has to wait" in reason for reason in ran.reasons)


def test_side_effects_happen_once():
    def steps(block, x, log):
        log.append(len(log))
        block.total += x.sum()
        return F.dropout(block.linear(x), 0.5)

    def program(use):
        model = use(Block(steps, total=torch.zeros(())))
        return [(model(randn(2, 8), log := []), log) for _ in range(WARM_UP)], model.total, randn(3)

    as_stock(program).assert_all_compiled()


def test_running_statistics_that_are_parameters_are_updated_once():
    def program(use):
        mean, variance = (nn.Parameter(t, requires_grad=False) for t in (torch.zeros(8), torch.ones(8)))
        model = Block(lambda s, x: F.batch_norm(x, s.mean, s.variance, training=True), mean=mean, variance=variance)
        return warmed(use(model), randn(3, 8)), model.mean, model.variance

    as_stock(program, grad=True).assert_all_compiled()


COUNTED = []


@torch.library.custom_op("fusenorm_tests::counted", mutates_args=())
def counted(x: torch.Tensor) -> torch.Tensor:
    COUNTED.append(None)
    return x * len(COUNTED)


counted.register_fake(torch.empty_like)


def test_another_librarys_operator_runs_once_for_each_call():
    def program(use):
        COUNTED.clear()
        return warmed(use(Block(lambda s, x: counted(s.linear(x)) + x)), randn(2, 8)), len(COUNTED)

    as_stock(program).assert_all_compiled()


@pytest.mark.parametrize("grad", [False, True])
def test_another_thread_never_draws_the_same_numbers_twice(grad):
    done, drawn = threading.Event(), []

    def draw():
        while not done.wait(0.005):
            drawn.append(torch.rand((), dtype=torch.float64).item())

    report, x = fusenorm.compile(model := Block(lambda s, x: s.linear(x).tanh()), strict=True), randn(2, 8)
    (thread := threading.Thread(target=draw)).start()
    try:
        with back_end(real=True, emulated=False, stock_first=True), torch.set_grad_enabled(grad):
            warmed(model, x)
    finally:
        done.set()
        thread.join()
    assert len(set(drawn)) == len(drawn) > 1 and [graph.state for graph in report.graphs] == ["equal"]


def test_checkpointed_lora_with_dropout_has_eagers_gradients():
    diffusers, peft = pytest.importorskip("diffusers"), pytest.importorskip("peft")

    def program(use):
        torch.manual_seed(0)
        unet = diffusers.UNet2DConditionModel(
            down_block_types=("CrossAttnDownBlock2D",), up_block_types=("CrossAttnUpBlock2D",), block_out_channels=(8,),
            layers_per_block=1, norm_num_groups=2, attention_head_dim=2, cross_attention_dim=8,
        ).requires_grad_(False)  # fmt: skip
        unet.add_adapter(peft.LoraConfig(r=4, lora_dropout=0.1, target_modules=["to_v"], init_lora_weights=False))
        unet.enable_gradient_checkpointing()
        report = use(unet.to(DEVICE).train())
        for _ in range(3):
            unet(randn(2, 4, 4, 4), 5, randn(2, 3, 8)).sample.square().sum().backward()
        return torch.cat([p.grad.flatten() for p in unet.parameters() if p.requires_grad]), report

    want, _ = program(lambda model: None)
    with back_end(emulated=False, stock_first=True), fusenorm.trace() as calls:
        got, report = program(fusenorm.compile)
    assert (got - want).norm() < 1e-4 * want.norm()  # a skip connection's terms are added in another order
    assert what_ran(calls).compiled and "eager" not in {graph.state for graph in report.graphs}


# What a first call hides


HIDDEN_BY_ZEROS = {
    **{
        mode: lambda s, x, mode=mode: F.interpolate(x, scale_factor=2, mode=mode) + 1
        for mode in ("bilinear", "bicubic", "nearest", "area")
    },
    "instance norm": lambda s, x: F.instance_norm(x) * x,
    "batch norm": lambda s, x: F.batch_norm(x, None, None, training=True) * x,
}


@pytest.mark.parametrize("name", HIDDEN_BY_ZEROS)
def test_operators_that_tracing_would_rewrite_after_a_warm_up_on_zeros(name):
    def program(use):
        model = use(Block(HIDDEN_BY_ZEROS[name]))
        return warmed(model, torch.zeros(1, 2, 8, 8, device=DEVICE)), warmed(model, randn(1, 2, 8, 8))

    ran = as_stock(program)
    ran.assert_all_compiled()
    assert ran.checks == WARM_UP + 2  # those on zeros prove nothing


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "bilinear"])
def test_interpolation_under_autocast_has_eagers_dtype(mode):
    def program(use):
        with torch.autocast(DEVICE, BF16):
            return warmed(use(Block(lambda s, x: F.interpolate(x, scale_factor=2, mode=mode) * 3)), rand(1, 2, 8, 8))

    as_stock(program).assert_all_compiled()


def test_an_idle_dropout_returns_its_input_itself():
    def steps(block, x):
        h = block.dropout(x)
        h += block.linear(x)
        return h * x

    def program(use):
        model = use(Block(steps, dropout=nn.Dropout(0.1)).eval())
        return [(model(x), x) for x in (randn(2, 8) for _ in range(WARM_UP))]

    as_stock(program).assert_all_compiled()


def test_a_result_that_is_also_copied_to_a_buffer_is_not_overwritten():
    def steps(block, x):
        block.memory.copy_(state := block.memory.slice_scatter(block.linear(x), 0, 0, 2))
        return state

    def program(use):
        return list(map(use(Block(steps, memory=torch.zeros(4, 8))), randn(6, 2, 8)))

    as_stock(program, real=True).assert_all_compiled()


def test_arithmetic_on_a_dynamic_length_is_checked_at_every_length():
    def program(use):
        model = use(Block(lambda s, x: s.linear(x) * (10 / round(len(x), -1))))
        return [model(randn(n, 8)) for n in (14, 20, 20, 20, 20, 26, 33)]

    assert as_stock(program).compiled


def test_integers_are_rounded_by_a_copy_into_bf16():
    def steps(block, x, positions):
        column = torch.empty_like(x[:, :1])
        column[:, 0] = positions
        joined, chosen = torch.cat([x, positions[:, None]], -1), torch.where(x > 0, x, positions[:, None])
        return x * column + x, joined * 0.37, chosen * x

    def program(use):
        model, x = use(Block(steps)), rand(64, 31)
        return [model(x, torch.arange(start, start + 64, device=DEVICE)) for start in (0, 0, 0, 1000)]

    as_stock(program, real=True).assert_all_compiled()


# What Dynamo takes to be fixed


def test_a_key_that_is_formatted_from_a_number():
    def program(use):
        model = use(Block(lambda s, x, options, cache: x + cache.get("block_{}".format(options["index"]), -100)))
        full, x = {f"block_{i}": randn(2) for i in range(3)}, randn(2)
        return [warmed(model, x, {"index": i}, cache) for cache in ({}, full) for i in range(3)]

    assert as_stock(program).compiled


def test_an_environment_variable_is_read_anew(monkeypatch):
    def program(use):
        model, results = use(Block(lambda s, x: s.linear(x) * float(os.getenv("GAIN", "1")))), []
        for gain in "32":
            monkeypatch.setenv("GAIN", gain)
            results += warmed(model, randn(2, 8))
        return results

    ran = as_stock(program)
    ran.assert_all_compiled()
    assert len(ran.graphs) == 2


def test_a_helper_that_is_replaced_on_its_class_is_followed():
    def program(use):
        class Layer(nn.Linear):
            def activation(self, x):
                return x.relu()

            def forward(self, x):
                return self.activation(super().forward(x))

        model, x = use(Layer(8, 8).to(DEVICE)), randn(2, 8)
        before, Layer.activation = warmed(model, x), lambda self, x: x.tanh()
        return before, warmed(model, x)

    as_stock(program).assert_all_compiled()


def switching(owner, name, value):
    def steps(block, x):
        before = getattr(owner, name)
        setattr(owner, name, value)
        y = F.conv2d(x[None, None], x[None, None, :3, :3]), x @ x.T
        setattr(owner, name, before)
        return y

    return steps


def projecting():
    projection = functools.lru_cache(lambda: torch.randn(8, 8, device=DEVICE))
    return lambda s, x: s.linear(x) @ projection()


def without_mkldnn(block, x):
    before, torch.backends.mkldnn.enabled = torch.backends.mkldnn.enabled, False
    y = F.conv2d(x[None, None], x[None, None, :3, :3])
    torch.backends.mkldnn.enabled = before
    return y


REFUSED = {
    "lru_cache": projecting,
    "torch.backends": lambda: without_mkldnn,
    "max and min": lambda: lambda s, x: x / max(1e-3, x.abs().max()),
    "random": lambda: lambda s, x: s.linear(x) * random.uniform(1, 2),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_dynamo_does_not_follow_runs_as_it_is_and_its_line_is_named(cause):
    def program(use):
        model = use(Block(REFUSED[cause]()))
        return warmed(model, randn(8, 8)), model(randn(8, 8).index_fill(1, torch.tensor(0, device=DEVICE), math.nan))

    ran = as_stock(program)
    (graph,) = ran.graphs
    assert not ran.compiled and graph.cause is Cause.REFUSED and cause in graph.reason
    assert f"{__file__}:" in graph.reason


@pytest.mark.gpu
@pytest.mark.parametrize("owner", [torch.backends.cudnn, torch.backends.cuda.matmul], ids=["cudnn", "matmul"])
def test_tf32_that_is_turned_off_around_a_step(owner, monkeypatch):
    monkeypatch.setattr(owner, "allow_tf32", True)
    ran = as_stock(lambda use: warmed(use(Block(switching(owner, "allow_tf32", False))), randn(256, 256)))
    assert ran.states <= {"eager"} or ran.reports[0].breaks


# Errors


def test_an_error_keeps_its_type_and_leaves_gradients_on():
    def steps(block, x, index):
        with torch.no_grad():
            picked = x[index]
        return block.linear(picked)

    def program(use):
        model, x, modes = use(Block(steps).cpu()), torch.randn(2, 8), []  # on a GPU, a bad index ends the process
        for index in (5, 0, 0, 0, 0, 5, 1):
            with pytest.raises(IndexError) if index == 5 else contextlib.nullcontext():
                model(x, torch.tensor([index]))
            modes.append(torch.is_grad_enabled())
        return modes

    ran = as_stock(program, real=True, grad=True)
    assert ran.compiled and ran.states == {"equal"}


def test_a_write_beyond_a_cache_on_two_threads_raises_and_does_not_abort(request):
    def steps(block, x, position):
        block.cache[:, position] = x
        return x.sum()

    def program(use):
        model, x = use(Block(steps, cache=torch.zeros(64, 4, 512)).cpu()), torch.randn(64, 1, 512)
        results = [model(x, torch.tensor([position])) for position in range(4)]
        with pytest.raises(IndexError):
            model(x, torch.tensor([4]))
        return results, model.cache

    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(2)
    ran = as_stock(program, real=True)
    assert ran.compiled and list(ran.reasons.values()) == [1] and ran.states == {"equal"}


def test_a_blocks_own_except_runs():
    def steps(block, x):
        block.calls += 1
        try:
            return torch.linalg.cholesky(x)
        except torch.linalg.LinAlgError:
            return torch.linalg.cholesky(x + 2 * torch.eye(8, device=DEVICE))

    def program(use):
        model, one = use(Block(steps, calls=torch.zeros(()))), torch.eye(8, device=DEVICE)
        return warmed(model, one), model(-one), model(one), model.calls

    ran = as_stock(program)
    assert ran.compiled == 3 and list(ran.reasons.values()) == [1] and ran.states == {"equal"}


def test_a_write_ahead_of_an_error_is_made_once():
    def steps(block, x):
        block.calls += 1
        return torch.linalg.cholesky(x)

    def program(use):
        model, one = use(Block(steps, calls=torch.zeros(()))), torch.eye(8, device=DEVICE)
        warmed(model, one)
        with pytest.raises(torch.linalg.LinAlgError):
            model(-one)
        return model(one), model.calls

    assert as_stock(program).compiled == 3


def writing_as_a_static_cache_does(block, x):
    try:
        block.cache[:2].copy_(x)
    except (NotImplementedError, TypeError):
        block.cache[:2] = x
    return block.cache[:4] + 1


def writing_unless_memory_is_short(block, x):
    try:
        block.cache[:2].copy_(x)
    except (TypeError, torch.OutOfMemoryError):
        return x
    return block.cache[:4] + 1


@pytest.mark.parametrize(
    ("steps", "state"), [(writing_as_a_static_cache_does, "equal"), (writing_unless_memory_is_short, "eager")]
)
def test_a_write_to_a_large_tensor_is_refused_only_under_an_except_that_a_later_call_can_reach(steps, state):
    ran = as_stock(lambda use: warmed(use(Block(steps, cache=torch.zeros(2**16, 8))), randn(2, 8)))
    assert ran.states == {state} and ran.compiled == 2 * (state == "equal")


def test_an_assert_keeps_its_type_and_guards_a_write():
    def steps(block, x):
        assert x.isfinite().all()
        return block.memory.copy_(x) + 1

    def program(use):
        warmed(model := use(Block(steps, memory=torch.zeros(8))), randn(8))
        with pytest.raises(AssertionError):
            model(randn(8) / 0)
        return model.memory

    assert as_stock(program).compiled


def test_a_setting_that_pytorch_makes_on_first_use_does_not_fail_the_guard(monkeypatch):
    """As the order of the attention's back ends is, on some GPUs."""
    used = []
    monkeypatch.setattr(settings, "_READERS", (*settings._READERS, lambda: bool(used)))
    monkeypatch.setattr(scope, "refusal_of", used.append)
    as_stock(lambda use: warmed(use(Block(residual)), randn(2, 8)), strict=True).assert_all_compiled()


def test_a_graph_break_inside_a_choice_of_attention():
    def steps(block, x):
        with sdpa_kernel(SDPBackend.MATH):
            h = block.linear(x)
            torch._dynamo.graph_break()
            return F.scaled_dot_product_attention(h, h, h)

    as_stock(lambda use: warmed(use(Block(steps)), randn(1, 2, 4, 8)), strict=True).assert_all_compiled()


def test_an_error_during_a_check_leaves_no_setting_changed():
    def steps(block, x, index):
        with sdpa_kernel(SDPBackend.MATH):
            y = block.linear(x)[index]
        torch._dynamo.graph_break()
        return y + 1

    def program(use):
        model, x = use(Block(steps).cpu()), torch.randn(2, 8)
        with pytest.raises(IndexError):
            model(x, torch.tensor([5]))
        return torch.backends.cuda.flash_sdp_enabled(), warmed(model, x, torch.tensor([1]))

    assert as_stock(program).compiled


def test_neither_bad_calls_nor_a_dispatch_mode_end_the_compiling():
    def program(use):
        model = use(Block(residual))
        with FlopCounterMode(display=False):
            model(randn(2, 8))
        for _ in range(4):
            with pytest.raises(RuntimeError, match="shapes"):
                model(randn(2, 7))
        return warmed(model, randn(2, 8))

    assert as_stock(program).compiled == 2


def filling_a_cache(block, x):
    if block.table is None:
        block.table = torch.arange(8.0, device=DEVICE).cos()
    return (block.linear(block.norm(x)) * block.table).softmax(-1)


def test_a_checkpointed_block_that_fills_a_cache():
    def program(use):
        blocks = use(nn.ModuleList(Block(filling_a_cache, table=None, norm=nn.LayerNorm(8)) for _ in range(4)))
        x = randn(2, 8)
        for _ in range(4):
            sum(checkpoint(block, x, use_reentrant=False).square().sum() for block in blocks).backward()
        return [p.grad for p in blocks.parameters()]

    assert as_stock(program, grad=True).compiled


def storing(block, x, context):
    block.last = h = block.linear(x)
    return h.tanh(), context


def tagging(block, x, context):
    y = x.tanh()
    y.tag = 1
    return y


@pytest.mark.parametrize("steps", [storing, tagging, lambda s, x, context: x if context is None else s.linear(x)])
def test_ordinary_python_is_not_left_eager(steps):
    def program(use):
        model = use(Block(steps))
        return warmed(model, randn(2, 8), None), warmed(model, randn(2, 8), randn(2, 8))

    as_stock(program, strict=True).assert_all_compiled()


def test_a_cache_folder_that_cannot_be_made(pytestconfig):
    program = "import torch, fusenorm; m = torch.nn.Linear(2, 2); print(fusenorm.compile(m).skipped); m(torch.ones(2))"
    paths = os.pathsep.join([str(pytestconfig.rootpath / "src"), os.environ.get("PYTHONPATH", "")])
    variables = os.environ | {"TORCHINDUCTOR_CACHE_DIR": f"{__file__}/cache", "PYTHONPATH": paths}
    assert "compiler cannot start" in subprocess.check_output([sys.executable, "-c", program], env=variables, text=True)


# What tracing leaves behind


@pytest.fixture
def nothing_collected():
    """Dynamo collects the young objects after a compile, which by then may have grown too old for that."""
    gc.disable()
    with torch._dynamo.config.patch(run_gc_after_compile=False):
        yield
    gc.enable()


def test_weights_can_be_swapped(nothing_collected):
    def program(use):
        before = warmed(model := use(Block(residual)), x := randn(2, 8))
        for weight in model.parameters():
            torch.utils.swap_tensors(weight, nn.Parameter(weight * 0.5))
        return before, model(x)

    as_stock(program, real=True).assert_all_compiled()


@pytest.mark.parametrize("call", [called, functools.partial(checkpoint, use_reentrant=False)])
@pytest.mark.parametrize("steps", [1, 4])
def test_weights_can_be_swapped_in_training(steps, call, nothing_collected):
    def program(use):
        model = use(Layer().to(DEVICE))
        for _ in range(3):
            for _ in range(steps):
                with torch.autocast(DEVICE, enabled=False):
                    loss = call(model, randn(2, 8).requires_grad_()).norm()
                loss.backward()
            for weight in model.parameters():
                torch.utils.swap_tensors(weight, nn.Parameter(weight - weight.grad))
        return [*model.parameters()]

    assert training(program).compiled


def test_a_second_model_runs_after_the_first_was_deleted():
    """The frames after a graph break belong to a function that both models share."""

    def steps(block, x):
        x = residual(block, x)
        torch._dynamo.graph_break()
        return residual(block, x)

    def program(use):
        results = []
        for _ in range(2):
            model = Block(steps)
            results += warmed(use(model), randn(2, 8))
            del model
            gc.collect()
        return results

    assert as_stock(program).compiled


def test_another_back_end_sees_dynamo_as_it_was():
    def answers(x):
        return x + torch.compiler.is_compiling()

    as_stock(lambda use: warmed(use(Block(residual)), randn(2, 8))).assert_all_compiled()
    assert torch.compile(answers, backend="eager")(torch.zeros(())) == 1


# The back end alone


@contextlib.contextmanager
def all_compiled():
    with back_end(emulated=False, stock_first=True), torch.no_grad(), fusenorm.trace() as calls:
        yield
    what_ran(calls).assert_all_compiled()


def test_a_question_that_is_asked_before_a_graph_break_gets_eagers_answer():
    def asks():
        answer = torch.compiler.is_compiling()
        torch._dynamo.graph_break()
        return answer

    def function(x):
        return x + 1 if asks() else x - 1

    with all_compiled():
        assert_same(warmed(torch.compile(function, backend=backend), x := randn(3)), warmed(function, x))


def test_a_hook_that_is_added_later_runs():
    model, x = Block(residual), randn(2, 8)
    with all_compiled():
        warmed(compiled := torch.compile(model, backend=backend), x)
        model.linear.register_forward_hook(lambda module, arguments, y: y * 2)
        assert_same(warmed(compiled, x), warmed(model, x))


def test_a_whole_language_model_with_a_padded_batch():
    model, ids = TINY["llama"].build(BF16, DEVICE), torch.randint(16, (2, 8), device=DEVICE)
    mask = (torch.arange(8) >= torch.tensor([[3], [0]])).long().to(DEVICE)
    with all_compiled():
        compiled = torch.compile(model, backend=backend)
        for _ in range(WARM_UP):
            assert_same(*(each(ids, mask, use_cache=False)[0] for each in (compiled, model)))


# The report


def test_the_report_shows_a_graph_break_and_its_cause():
    def steps(block, x):
        y = block.linear(x)
        return y * 2 if y.sum() > -1e9 else y

    ran = as_stock(lambda use: warmed(use(Block(steps)), randn(2, 8)))
    (report,) = ran.reports
    assert ran.compiled and {each.where for each in report.breaks} == {
        f"{__file__}:{steps.__code__.co_firstlineno + 2}"
    }
    assert "Graph breaks" in str(report) and "branching" in report.breaks[0].reason


def test_verify_does_not_pass_where_no_kernel_ran():
    model = nn.Sequential(*[Block(lambda s, x: s.linear(x).atan(), BF16) for _ in range(2)])
    with back_end(real=True, emulated=False, stock_first=True):
        result = fusenorm.verify.using(fusenorm.compile)(model, rand(4, 8))
    assert result.equal and not result.fused and not result and what_ran(result.calls).compiled
