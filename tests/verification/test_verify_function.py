"""`fusenorm.verify`."""

import copy
import itertools
import random
from types import SimpleNamespace

import diffusers
import numpy as np
import pytest
import torch
from accelerate import cpu_offload
from compiling import back_end
from programs import Layer
from support import BF16, DEVICE, FP32, GPU, assert_same_bits, cuda_arithmetic, rand
from tiny import TINY
from tiny_conv import AUTOENCODERS
from torch import nn

import fusenorm
from fusenorm import verify
from fusenorm.patching.families import wan
from fusenorm.patching.leaves import norm
from fusenorm.sites.attachment import attached
from fusenorm.verification import measuring, state

pytestmark = pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
PATH_OF_PLAIN_CPU = "kernel" if GPU else "torch"


class Model(nn.Module):
    """`around(model, x, **options)` is its forward, and can call `model.blocks`."""

    def __init__(self, around=lambda model, x: model.blocks(x)):
        super().__init__()
        self.blocks, self.around = nn.Sequential(Layer(), Layer()), around
        self.to(DEVICE).eval()

    def forward(self, /, *args, **kwargs):
        return self.around(self, *args, **kwargs)


def sample():
    return rand(2, 8, dtype=FP32)


def attributes(model):
    return {name: dict(vars(module)) for name, module in model.named_modules()}


def assert_same_attributes(model, before):
    now = attributes(model)
    assert {name: list(own) for name, own in now.items()} == {name: list(own) for name, own in before.items()}
    assert all(value is before[name][key] for name, own in now.items() for key, value in own.items())


def spoil(monkeypatch, module):
    """Make this norm's fused result wrong in its last bits."""
    fused = norm.norm_modulate_as

    def wrong(*args):
        y = fused(*args)
        return y * (1 + 2**-7) if any(getattr(each, "weight", each) is module.weight for each in args) else y

    monkeypatch.setattr(norm, "norm_modulate_as", wrong)


def test_a_model_on_the_kernel_path():
    model = Model()
    before = attributes(model)
    with cuda_arithmetic():
        result = verify(model, sample())
    assert result and result.equal and result.repeatable and result.first_difference is None
    assert (result.paths, result.values, result.differing) == ({"kernel": 2}, 16, 0)
    assert result.speedup == result.seconds[0] / result.seconds[1]
    assert (result.peak_bytes is not None) == GPU and (not GPU or min(result.peak_bytes) > 0)
    assert result.report.patched == ["blocks.0.norm", "blocks.1.norm"]
    assert "speed-up: " in str(result) and "Verified" in str(result)
    assert_same_attributes(model, before)


def test_nothing_fused_is_no_success():
    result = verify(nn.Linear(8, 8).to(DEVICE), sample())
    assert result.equal and not result and (result.paths, result.speedup) == ({}, None)
    assert "NOT VERIFIED. Nothing was fused" in str(result)


def test_the_peak_is_summed_over_the_gpus_in_use(monkeypatch):
    peaks, waited = {0: 900, 2: 900}, set()
    for name, function in {
        "is_initialized": lambda: True,
        "current_device": lambda: 0,
        "device_count": lambda: 3,
        "memory_reserved": lambda gpu: 1000 * (gpu == 2),
        "memory_allocated": lambda gpu: 100,
        "reset_peak_memory_stats": lambda gpu: peaks.update({gpu: 100}),
        "max_memory_allocated": peaks.get,
        "synchronize": waited.add,
    }.items():
        monkeypatch.setattr(torch.cuda, name, function)
    assert measuring.measured(lambda: peaks.update({2: 130}))[2] == 30
    assert waited == {0, 2}


@pytest.mark.usefixtures("plain_cpu")  # the interpreter would add only time
class TestWithoutTheInterpreter:
    def equal(self, model, /, *args, **kwargs):
        result = verify(model, *args, **kwargs)
        assert result.equal and result.repeatable and PATH_OF_PLAIN_CPU in result.paths, result
        return result

    def test_every_keyword_goes_to_the_model(self):
        given = {name: object() for name in ("model", "fuse", "using", "compile", "strict")}
        self.equal(Model(lambda m, x, /, **options: m.blocks(x) * (options == given or None)), sample(), **given)

    def test_random_numbers_of_every_source_repeat_and_none_is_used_up(self):
        def draws(generator):
            return (
                torch.rand(8, device=DEVICE) + random.random() + np.random.rand() + torch.rand((), generator=generator)
            )

        def seeded():
            torch.manual_seed(1), random.seed(1), np.random.seed(1)
            return torch.Generator().manual_seed(1)

        model, x = Model(lambda m, x, generator: m.blocks(x) + draws(generator)), sample()
        want = draws(seeded())
        self.equal(model, x, generator=(generator := seeded()))
        assert_same_bits(draws(generator), want)

    def test_train_mode_stays_and_so_do_the_running_statistics(self):
        model = nn.Sequential(Layer(), nn.Dropout(), nn.BatchNorm1d(8)).to(DEVICE)
        saved = copy.deepcopy(model.state_dict())
        self.equal(model, sample())
        assert model.training and all(p.grad is None for p in model.parameters())
        torch.testing.assert_close(model.state_dict(), saved, rtol=0, atol=0)

    @pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
    def test_arguments_that_are_written_to_are_compared_and_put_back(self, mode):
        def writes(model, x, view, log):
            log.items.append(model.blocks(view))
            x.add_(1).unsqueeze_(0)

        with mode():
            x, log = sample(), SimpleNamespace(items=[])
            saved = x.clone()
            assert self.equal(Model(writes), x, x[:1].expand(3, 8), log).values == 16 + 24 + 24
        assert_same_bits(x, saved)
        assert log.items == []

    def test_the_models_own_state_is_put_back(self):
        def counts(model, x):
            model.steps += 1
            model.cache["last"] = model.cache.get("last", 0) + x
            model.seen.add(len(model.seen))
            model.blocks[0].linear.bias.data += 1
            return model.blocks(model.cache["last"]) * model.steps * len(model.seen)

        vars(model := Model(counts)).update(steps=0, cache={}, seen=set())
        bias = model.blocks[0].linear.bias.clone()
        self.equal(model, sample())
        assert (model.steps, model.cache, model.seen) == (0, {}, set())
        assert_same_bits(model.blocks[0].linear.bias, bias)

    def test_a_write_to_a_weight_that_is_too_large_to_save_is_named(self, monkeypatch):
        monkeypatch.setattr(state, "MOST_BYTES", 0)
        result = verify(Model(lambda m, x: m.blocks[0].linear.weight.add_(1) + x[0]), sample())
        assert not result.repeatable and "wrote to 1 of its tensors" in str(result)

    def test_a_language_models_cache_and_its_generate(self):
        model, ids = TINY["llama"].build(BF16, DEVICE), torch.tensor([[5, 6, 7]], device=DEVICE)
        cache = model(ids, use_cache=True).past_key_values
        assert self.equal(model, ids, past_key_values=cache).values == 3 * 100 + 2 * 2 * (2 * 6 * 32)
        assert cache.get_seq_length() == 3
        assert self.equal(model.generate, ids, do_sample=True, min_new_tokens=2, max_new_tokens=2).values == 5

    @pytest.mark.parametrize("offload", [False, True])
    def test_a_pipeline_that_returns_pictures(self, offload):
        blocks = {"down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",)}
        unet = diffusers.UNet2DModel(4, block_out_channels=(32,), layers_per_block=1, **blocks)
        pipe = diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler()).to(DEVICE)
        if offload:
            pipe.enable_model_cpu_offload(device=DEVICE)
        result = verify(pipe, num_inference_steps=2)
        assert (result.equal, result.repeatable, result.values) == (True, True, 4 * 4 * 3)
        assert result.calls and pipe.scheduler.num_inference_steps is None

    def test_a_result_that_is_an_object(self):
        example = AUTOENCODERS["kl"]
        result = verify(example.build(FP32, DEVICE).encode, rand(1, 3, 4, 4, dtype=FP32))
        assert result.equal and result.calls and result.values == (8 + 4 * 4) * 2 * 2

    def test_results_of_other_kinds(self):
        def kinds(model, x):
            y = model.blocks(x)
            return {"a": (y > 0, torch.complex(y, y)), "b": [y.to(torch.float8_e4m3fn), y.to_sparse(), None]}

        assert self.equal(Model(kinds), sample()).values == 5 * 16
        assert self.equal(Model(lambda m, x: [{"score": m.blocks(x).sum().item()}]), sample()).values > 0

    def test_forward_as_a_method(self):
        assert self.equal(nn.LayerNorm(8, device=DEVICE).forward, sample()).paths == {PATH_OF_PLAIN_CPU: 1}

    def test_an_offloaded_model(self):
        model = cpu_offload(Model().cpu(), torch.device(DEVICE))
        with torch.no_grad():
            want = model(x := sample())
            self.equal(model, x)
            assert_same_bits(model(x), want)

    def test_the_state_in_diffusers_hooks(self):
        """The cache would skip blocks in every run but the first."""
        example = TINY["wan"]
        model = example.build(BF16, DEVICE)
        model.enable_cache(diffusers.FirstBlockCacheConfig())
        with model.cache_context("cond"):
            result = self.equal(model, **example.inputs(BF16, DEVICE))
        assert result.report.fused + sum(result.report.not_fused.values()) >= 2 * len(result.calls)

    def test_a_stock_model_that_does_not_repeat_itself(self):
        clock = itertools.count()
        result = verify(Model(lambda m, x: m.blocks(x) + next(clock)), sample())
        assert not (result or result.equal or result.repeatable) and result.first_difference is None
        assert "does not repeat its own results" in str(result)

    def test_nan_is_pointed_out(self):
        assert "hold NaN" in str(self.equal(Model(), sample() * torch.nan))

    def test_the_first_module_that_differs(self, monkeypatch):
        spoil(monkeypatch, (model := Model()).blocks[1].norm)
        result = verify(model, sample())
        assert (bool(result), result.repeatable, result.first_difference) == (False, True, "blocks.1.norm")
        assert 0 < result.differing <= 16 and "first difference is in blocks.1.norm" in str(result)
        assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())

    def test_a_difference_between_submodules_is_laid_to_their_block(self, monkeypatch):
        example = TINY["wan"]
        monkeypatch.setattr(wan, "gated_add", lambda *args, **kwargs: -fusenorm.gated_add(*args, **kwargs))
        result = verify(example.build(BF16, DEVICE), **example.inputs(BF16, DEVICE))
        assert result.first_difference == "blocks.0"

    def test_a_patched_model_is_compared_with_stock_and_stays_patched(self, monkeypatch):
        report = fusenorm.patch(model := Model())
        before = attributes(model)
        spoil(monkeypatch, model.blocks[0].norm)
        assert verify(model, sample()).first_difference == "blocks.0.norm"
        assert_same_attributes(model, before)
        assert (report.fused, report.not_fused) == (0, {})
        model(sample())
        assert report.fused + sum(report.not_fused.values()) == 2

    def test_an_error_leaves_the_model_as_it_was(self, monkeypatch):
        fusenorm.patch((model := Model()).blocks[0])
        before = attributes(model)
        with pytest.raises(RuntimeError, match="normalized_shape"):
            verify(model, rand(2, 7, dtype=FP32))
        assert_same_attributes(model, before)
        monkeypatch.setattr(norm, "norm_modulate_as", lambda *args: 1 / 0)
        with pytest.raises(RuntimeError, match="runs stock, but not fused: ZeroDivisionError"):
            verify(model, sample())
        assert_same_attributes(model, before)

    @pytest.mark.parametrize("way", ["wrapper", "method", "forward"])
    def test_torch_compile_is_switched_off(self, way):
        def never(graph, inputs):
            raise AssertionError("it was compiled")

        model = Model()
        if way == "wrapper":
            model = torch.compile(model, backend=never)
        elif way == "method":
            model.blocks[0].compile(backend=never)
        else:
            model.forward = torch.compile(model.forward, backend=never)
        assert "torch.compile was switched off" in str(self.equal(model, sample()))
        before = attributes(model)
        with pytest.raises(ValueError, match=r"is under torch\.compile"):
            verify.using(fusenorm.compile)(model, sample())
        assert_same_attributes(model, before)


def test_compile_on_a_model_that_is_compiled_already():
    first = fusenorm.compile(model := Model())
    before, entry = attributes(model), attached(model.blocks[0]).ways
    with back_end(emulated=False), pytest.MonkeyPatch.context() as patch:
        for module in ("allow_list", "reductions"):
            patch.setattr(f"fusenorm.compiler.passes.{module}.has_cuda_arithmetic", lambda device: GPU)
        result = verify.using(fusenorm.compile, strict=True)(model, sample())
    assert result and [call.path for call in result.calls if call.op == "graph"] == ["kernel"] * 2
    assert [graph.state for graph in result.report.graphs] == ["equal"]
    assert_same_attributes(model, before)
    assert attached(model.blocks[0]).ways is entry and not first.graphs


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda: verify("a/name"), TypeError, "must be an nn.Module, a pipeline or a method of one, not a str"),
        (lambda: verify(lambda x: x, 1), TypeError, "not a function"),
        (lambda: verify(nn.LazyLinear(2), sample()), ValueError, "no weights until its first call"),
        (lambda: verify(Model(lambda m: None)), ValueError, "returns nothing to compare"),
        (lambda: verify.using("compile"), TypeError, "takes fusenorm.patch or fusenorm.compile, not a str"),
        (lambda: verify.using(fusenorm.patch, cuda_graphs=True), TypeError, "cuda_graphs"),
    ],
)
def test_bad_input(call, error, text):
    with pytest.raises(error, match=text):
        call()
