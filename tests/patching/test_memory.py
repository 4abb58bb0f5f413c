"""What a block keeps alive, and when a feed-forward may overwrite its hidden tensor."""

import gc
import weakref

import peft
import pytest
import torch
import torch.nn.functional as F
from diffusers.models.attention import FeedForward
from support import BF16, DEVICE, GPU, assert_same_bits, rand
from tiny import DIFFUSION, IRREGULAR, repeats
from torch import nn
from torch.overrides import TorchFunctionMode

import fusenorm
from fusenorm.patching import feed_forwards
from fusenorm.patching.feed_forwards import gated, steps_of

pytestmark = pytest.mark.usefixtures("plain_cpu")  # the interpreter would add only time
PATH = "kernel" if GPU else "torch"


@pytest.fixture
def products(monkeypatch):
    """For each linear layer that has run: its weight, the address of its result, and which earlier results live."""
    seen, results, linear = [], [], F.linear

    def watched(x, weight, bias=None):
        y = linear(x, weight, bias)
        seen.append((weight, y.data_ptr(), [own for own, storage in results if storage() is not None]))
        results.append((weight, weakref.ref(y.untyped_storage())))
        return y

    monkeypatch.setattr(F, "linear", watched)
    return seen


USUAL = ["wan", "flux", "qwen_image", "hunyuan_video", "ltx", "krea2"]


@pytest.mark.parametrize("family", [*USUAL, *repeats(*(name for name in DIFFUSION | IRREGULAR if name not in USUAL))])
def test_q_k_and_v_are_gone_when_the_output_layer_runs(family, products):
    example = (DIFFUSION | IRREGULAR)[family]
    fusenorm.patch(model := example.build(BF16, DEVICE), strict=True)
    with fusenorm.trace() as calls:
        example.run(model, example.inputs(BF16, DEVICE))
    assert ("norm_rope", PATH) in {(call.op, call.path) for call in calls}
    blocks = next(filter(None, (getattr(model, name, None) for name in ("transformer_blocks", "blocks", "layers"))))
    attention = next(module for module in blocks[0].modules() if hasattr(module, "to_v"))
    (alive,) = (alive for weight, _, alive in products if weight is attention.to_out[0].weight)
    assert not {id(layer.weight) for layer in (attention.to_q, attention.to_k, attention.to_v)} & set(map(id, alive))


def hidden_tensors(kind, prepare):
    """A feed-forward's hidden tensor, from the stock code and from fusenorm's."""
    ff = FeedForward(8, activation_fn="gelu-approximate").to(DEVICE, BF16).requires_grad_(False)
    first, value, x = ff.net[0], nn.Linear(8, 32).to(DEVICE, BF16).requires_grad_(False), rand(2, 3, 8)
    prepare(first)
    got = steps_of(ff)[0](x) if kind == "gelu" else gated(x, first.proj, nn.SiLU(), value)
    return got, first(x) if kind == "gelu" else F.silu(first.proj(x)) * value(x)


def lora(module):
    config = peft.LoraConfig(r=2, target_modules=["proj"], init_lora_weights=False)
    peft.inject_adapter_in_model(config, module).requires_grad_(False)


kinds = pytest.mark.parametrize("kind", ["gelu", "gated"])


@kinds
def test_the_activation_overwrites_its_input(kind, products):
    got, want = hidden_tensors(kind, lambda module: None)
    assert_same_bits(got, want)
    assert got.data_ptr() == products[0][1]


@kinds
def test_also_that_of_a_layer_with_lora(kind, monkeypatch):
    addresses, applied = [], feed_forwards._applied

    def watched(layer, x):
        addresses.append((result := applied(layer, x))[0].data_ptr())
        return result

    monkeypatch.setattr(feed_forwards, "_applied", watched)
    got, want = hidden_tensors(kind, lora)
    assert_same_bits(got, want)
    assert got.data_ptr() == addresses[0]


@kinds
def test_a_replaced_activation_is_called(kind, monkeypatch):
    monkeypatch.setattr(F, "gelu", lambda x, approximate: -x)
    monkeypatch.setattr(F, "silu", lambda x, inplace=False: -x)
    assert_same_bits(*hidden_tensors(kind, lambda module: None))


@kinds
@pytest.mark.parametrize("watcher", ["hook", "hook that removes itself", "hook inside LoRA", "subclass", "mode"])
def test_but_not_one_that_something_has_kept(kind, watcher):
    kept = []

    def keep(y):
        kept.append((y, y.clone()))
        return y

    class Keeping(nn.Linear):
        def forward(self, x):
            return keep(super().forward(x))

    class Mode(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            y = function(*args, **kwargs or {})
            return keep(y) if function is F.linear and watcher == "mode" else y

    def prepare(module):
        if watcher == "subclass":
            module.proj.__class__ = Keeping
        elif watcher == "hook that removes itself":
            handle = module.proj.register_forward_hook(lambda module, args, y: handle.remove() or keep(y))
        elif watcher != "mode":
            module.proj.register_forward_hook(lambda module, args, y: keep(y))
        if watcher == "hook inside LoRA":
            lora(module)
            module.proj.enable_adapters(False)

    if watcher == "mode":
        with Mode():
            assert_same_bits(*hidden_tensors(kind, prepare))
    else:
        assert_same_bits(*hidden_tensors(kind, prepare))
    assert_same_bits(*kept[0])


@kinds
def test_nor_one_that_a_gradient_needs(kind):
    layers = []
    results = hidden_tensors(kind, lambda module: layers.append(module.proj.requires_grad_()))
    assert_same_bits(*(torch.autograd.grad(y.sum(), layers[0].weight)[0] for y in results))


def test_recognising_a_norm_keeps_none_of_its_weights():
    class Widened(nn.LayerNorm):  # a new class, so that it is examined here
        def forward(self, x):
            return F.layer_norm(x.float(), self.normalized_shape, self.weight, self.bias, self.eps).to(x.dtype)

    weight = weakref.ref((model := Widened(8)).weight)
    gc.disable()
    try:
        assert fusenorm.patch(model).patched == [""]
        del model
        assert weight() is None
    finally:
        gc.enable()
