"""Patched models train on the kernels: stock's loss exactly, each gradient as accurately, and no more memory."""

import contextlib
import copy
import inspect
import statistics
from collections import Counter

import pytest
import torch
from support import BF16, DEVICE, FP32, GPU, assert_same_bits, rand
from tiny import TINY, changed
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_map_only
from transformers.models.llama import modeling_llama

import fusenorm
from fusenorm.patching.leaves import norm as leaf
from fusenorm.patching.leaves import rope

OPERATIONS = ("gated_add", "norm_modulate", "add_norm_modulate", "norm_rope", "weight_norm")
FAMILIES = [name for name in TINY if name not in ("oobleck", "wav2vec2")]


def families(*quick):
    """The interpreter takes seconds for a step, so most are left to the machine with a GPU."""
    return pytest.mark.parametrize(
        "family", [name if name in quick else pytest.param(name, marks=pytest.mark.gpu) for name in FAMILIES]
    )


@pytest.fixture(autouse=True)
def any_size(monkeypatch):
    monkeypatch.setattr(leaf, "LEAST_UNTIMED", 0)


def example_of(family):
    example = TINY[family]
    if GPU:
        return example
    layers = {name: 1 for name in ("num_layers", "num_single_layers", "num_hidden_layers") if name in example.config}
    return changed(example, {"batch": 1, "grid": (1, 1, 2), "text": 2, "padded": False}, **layers)


def attention():
    """Not cuDNN's, which gives the stock Flux wrong gradients in torch 2.11."""
    return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])


def arithmetic():
    """On a CPU, give PyTorch's results the bits that they have on a GPU, and keep its own gradients."""
    if GPU:
        return contextlib.nullcontext()
    from written_orders import RecordedCudaArithmetic

    return RecordedCudaArithmetic()


def trained(model):
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def step(model, inputs, autocast=False):
    """The loss, each parameter's gradient, the trace, and the bytes that autograd kept besides parameters."""
    kept, parameters = {}, trained(model)

    def pack(t):
        kept[t.untyped_storage().data_ptr()] = t.untyped_storage().nbytes()
        return t

    torch.manual_seed(0)
    with fusenorm.trace() as calls, torch.autograd.set_multithreading_enabled(False), attention():
        with arithmetic(), torch.autocast(DEVICE, BF16, autocast):
            with torch.autograd.graph.saved_tensors_hooks(pack, lambda t: t):
                y = model(**inputs)[0]
            loss = y.float().square().sum()
        gradients = torch.autograd.grad(loss, list(parameters.values()), materialize_grads=True)
    for parameter in model.parameters():
        kept.pop(parameter.untyped_storage().data_ptr(), None)
    return loss, dict(zip(parameters, gradients, strict=True)), calls, sum(kept.values())


def true_gradients(model, inputs):
    """Those of the stock model in fp64."""
    model = copy.deepcopy(model).double()
    inputs = tree_map_only(torch.Tensor, lambda t: t.double() if t.is_floating_point() else t, inputs)
    torch.manual_seed(0)
    with attention():
        loss = model(**inputs)[0].double().square().sum()
        gradients = torch.autograd.grad(loss, list(trained(model).values()), materialize_grads=True)
    return dict(zip(trained(model), gradients, strict=True))


def assert_as_accurate(got, eager, true):
    """Each parameter's error is of the size of eager's for that parameter.

    Two correct backwards round differently, so either's error may be the larger. With these few tokens the ratio
    comes near 2, and the bound is twice that. Eager's error can also be tiny by luck, so its relative error counts as
    at least the median over all parameters.
    """
    errors = {name: float((eager[name] - t).norm()) for name, t in true.items()}
    sizes = {name: float(t.norm()) for name, t in true.items()}
    typical = statistics.median(errors[name] / size for name, size in sizes.items() if size)
    for name, t in true.items():
        assert (got[name].shape, got[name].dtype) == (eager[name].shape, eager[name].dtype), name
        assert (got[name] - t).norm() <= 4 * max(errors[name], typical * sizes[name]), name


def compare(model, inputs, autocast=False):
    """A step of the stock model against one of the patched. Returns the trace, and what both kept."""
    if "timestep" in inputs:  # Qwen-Image rounds it to bf16, which alone would make eager's error 10%
        inputs = inputs | {"timestep": inputs["timestep"].to(BF16).to(inputs["timestep"].dtype)}
    stock_loss, want, _, stock_bytes = step(model, inputs, autocast)
    true = true_gradients(model, inputs)
    fusenorm.patch(model, strict=True)
    loss, got, calls, own_bytes = step(model, inputs, autocast)
    assert_same_bits(loss, stock_loss)
    assert_as_accurate(got, want, true)
    assert any(call.op.endswith("_backward") for call in calls)
    assert {call.path for call in calls if call.op.startswith(OPERATIONS)} <= {"kernel", *["split"] * autocast}, calls
    return calls, own_bytes, stock_bytes


def test_one_wrong_small_gradient_is_noticed():
    true = {"large": torch.randn(1000).double(), "other": torch.randn(1000).double(), "small": 1e-3 * torch.randn(8)}
    eager = {name: t.to(BF16) for name, t in true.items()}
    assert_as_accurate(eager, eager, true)
    with pytest.raises(AssertionError, match="small"):
        assert_as_accurate(eager | {"small": 1.05 * eager["small"]}, eager, true)


def checkpointed(model, example):
    if example.is_diffusers:
        model.enable_gradient_checkpointing()
    else:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    return model.train()


@families("wan", "llama")
@pytest.mark.parametrize("dtype", [FP32, pytest.param(BF16, marks=pytest.mark.gpu)], ids=str)
def test_full_fine_tuning(family, dtype):
    example = example_of(family)
    model = example.build(dtype, DEVICE).requires_grad_()
    calls, own_bytes, stock_bytes = compare(model, example.inputs(dtype, DEVICE))
    assert {call.path for call in calls} == {"kernel"}, calls
    assert own_bytes <= stock_bytes


@families("flux")
def test_checkpointing_under_autocast(family):
    example = example_of(family)
    model = checkpointed(example.build(FP32, DEVICE).requires_grad_(), example)
    calls, *_ = compare(model, example.inputs(FP32, DEVICE), autocast=True)
    counts = Counter(call.op for call in calls)
    assert counts["norm_modulate"] > counts["norm_modulate_backward"] > 0  # some ran again


@pytest.mark.parametrize("family", ["wan", "qwen3"])
def test_lora_with_checkpointing(family):
    peft, example = pytest.importorskip("peft"), example_of(family)
    targets = ["to_q", "to_k", "to_out.0"] if example.is_diffusers else ["q_proj", "k_proj"]
    config = peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False)
    model = peft.inject_adapter_in_model(config, checkpointed(example.build(BF16, DEVICE), example))
    calls, *_ = compare(model, example.inputs(BF16, DEVICE))
    assert {call.path for call in calls} == {"kernel"}
    assert "norm_rope_backward" in {call.op for call in calls}


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3), (2, 0, 1, 3)], ids=str)
@pytest.mark.parametrize("length", [1, 2])
def test_a_rotation_that_needs_a_gradient_keeps_eagers_layout(order, length):
    shape = (2, 2, length, 8)
    q = rand(*(shape[d] for d in order)).permute(*map(order.index, range(4))).requires_grad_()
    cos, sin = rand(2, 1, length, 8)
    with fusenorm.trace() as calls:
        got, _ = rope._rotate(inspect.unwrap(modeling_llama.LlamaAttention.forward), q, q[:, :1], cos, sin)
    want, _ = modeling_llama.apply_rotary_pos_emb(q, q, cos, sin)
    assert [call.path for call in calls] == ["kernel"] * 2
    assert_same_bits(got, want)
    assert got.stride() == want.stride()


@pytest.mark.parametrize(("weight", "transposed"), [(FP32, False), (BF16, True)])
def test_the_input_of_a_norm_that_saves_a_copy_may_be_changed_in_place(weight, transposed, monkeypatch):
    monkeypatch.setattr(leaf, "LEAST_UNTIMED", 0)
    module, x = torch.nn.RMSNorm(64, device=DEVICE, dtype=weight), rand(64, 64).requires_grad_()

    def gradient(add):
        h = (x.T if transposed else x) * 1
        return torch.autograd.grad(add(h, module(h)).float().square().sum(), x)

    want = gradient(torch.Tensor.add)
    fusenorm.patch(module)
    with fusenorm.trace() as calls:
        torch.testing.assert_close(gradient(torch.Tensor.add_), want, rtol=0.03, atol=0.03)
    assert calls[0].op == "norm_modulate"
