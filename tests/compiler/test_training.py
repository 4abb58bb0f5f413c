"""Training under `fusenorm.compile`: whole runs end with eager's weights, and autograd behaves as it does stock."""

import contextlib
import functools
import gc

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from compiling import back_end
from programs import Block, assert_compiled_once_watched, randn, training
from support import BF16, DEVICE, FP32, GPU
from tiny import TINY, changed
from tiny_conv import UNETS
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import fusenorm
from fusenorm.bench.runs import repeatable_attention
from fusenorm.compiler.autograd import layouts, terms
from fusenorm.compiler.shared_casts import UNSHARED
from fusenorm.sites.attachment import Attachment

pytestmark = pytest.mark.usefixtures("plain_cpu", "device_thread")
STEPS = 4


def gradients(model, loss_of, steps=STEPS):
    """Those of each step, for the weights and for the input."""
    found = []
    for step in range(steps):
        loss_of(x := randn(4, 8).requires_grad_(), step).backward()
        found += [x.grad, *(weight.grad for weight in model.parameters())]
        model.zero_grad()
    return found


def blocks(steps, count=3, **parts):
    parts["spare"] = lambda: nn.Linear(8, 8)  # a module of one layer is no block
    return nn.Sequential(*[Block(steps, **{name: make() for name, make in parts.items()}) for _ in range(count)])


# Whole models


def vit():
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = transformers.ViTModel(transformers.ViTConfig(**sizes, image_size=8, patch_size=4)).to(DEVICE)
    return model, {"pixel_values": randn(2, 3, 8, 8)}


def built(example, **more):
    return lambda: (example.build(FP32, DEVICE), example.inputs(FP32, DEVICE) | more)


MODELS = {
    "wan": built(TINY["wan"]),
    "flux": built(TINY["flux"]),
    "unet": built(next(iter(UNETS.values()))),
    "qwen3": built(changed(TINY["qwen3"], use_cache=False)),
    "vit": vit,
}


def with_lora(model):
    targets = [name for name, layer in model.named_modules() if type(layer) is nn.Linear]
    config = peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False, lora_dropout=0.1)
    return peft.inject_adapter_in_model(config, model)


def checkpointed(model):
    if isinstance(model, transformers.PreTrainedModel):
        model.gradient_checkpointing_enable({"use_reentrant": False})
    else:
        model.enable_gradient_checkpointing()
    return model


def trained(model, inputs, autocast):
    """Each step adds up the gradients of two batches."""
    weights, losses = [weight for weight in model.parameters() if weight.requires_grad], []
    optimiser = torch.optim.AdamW(weights, 1e-3)
    with repeatable_attention() if GPU and autocast else sdpa_kernel(SDPBackend.MATH):
        for step in range(2 * STEPS):
            with torch.autocast(DEVICE, BF16, autocast):
                losses.append(model(**inputs)[0].float().square().mean())
            losses[-1].backward()
            if step % 2:
                optimiser.step()
                optimiser.zero_grad()
    return losses, weights


def run_of(name, kind, *marks):
    return pytest.param(name, kind, marks=marks)


@pytest.mark.filterwarnings("ignore:.*gradient_checkpointing_enable")
@pytest.mark.parametrize(
    ("name", "kind"),
    [
        run_of(name, kind, *[pytest.mark.whole_matrix] * (i % 2 == j))
        for i, name in enumerate(MODELS)
        for j, kind in enumerate(("lora", "full"))
    ],
)
def test_a_run_ends_with_eagers_weights(name, kind):
    def program(use):
        model, inputs = MODELS[name]()
        model = checkpointed(with_lora(model)) if kind == "lora" else model.requires_grad_()
        return trained(use(model.train()), inputs, autocast=kind == "lora" or GPU)

    assert_compiled_once_watched(training(program))


# The order of a gradient's terms


def modulated(block, x, t):
    return x * t.sin() + block.linear(x + t) * t


def shared_run(use, call=lambda block, *args: block(*args)):
    model = use(blocks(modulated))

    def loss_of(x, _):
        t = x.cos()
        for block in model:
            x = call(block, x, t)
        return (x * t).square().sum()

    return gradients(model, loss_of)


@pytest.mark.parametrize("real", [GPU, pytest.param(True, marks=pytest.mark.whole_matrix, id="inductor")])
def test_a_tensor_that_every_block_reads_gets_its_terms_in_eagers_order(real):
    assert_compiled_once_watched(training(shared_run, real=real))


@pytest.mark.parametrize("reentrant", [False, True])
def test_that_holds_in_a_checkpoint(reentrant):
    ran = training(lambda use: shared_run(use, lambda *call: checkpoint(*call, use_reentrant=reentrant)))
    assert_compiled_once_watched(ran)


def test_the_check_notices_terms_that_are_added_in_another_order(monkeypatch):
    monkeypatch.setattr(terms, "nodes_behind", lambda results: ())
    with pytest.warns(UserWarning, match="differs from eager, first in the gradient of"):
        assert training(shared_run).states == {"eager"}


SHARERS = {
    "a second pass": lambda model, x: model(x) * model(2 * x),
    "three passes": lambda model, x: model(x) * model(2 * x) + model(x.cos()),
    "a later reader": lambda model, x: F.linear(model(x), model[0].linear.weight),
    "readers on both sides": lambda model, x: model[1].linear.forward(model(model[1].linear.forward(x))),
    "a reader in fp32 too": lambda model, x: model(x) * model(2 * x) * model[0].linear.weight.sum(0),
}


@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize("from_step", [0, 3])
@pytest.mark.parametrize("name", SHARERS)
def test_a_weights_cast_is_shared_with_all_that_read_it_under_autocast(name, from_step, checkpointed):
    def program(use):
        model = use(blocks(lambda block, x: block.linear(block.linear(x.sin()).sin()).float()))

        @torch.autocast(DEVICE, BF16)
        def loss_of(x, step):
            run = functools.partial(SHARERS[name], model) if step >= from_step else model
            return (checkpoint(run, x * 2, use_reentrant=False) if checkpointed else run(x * 2)).float().square().sum()

        return gradients(model, loss_of, 6)

    assert_compiled_once_watched(training(program))


def test_a_weight_that_is_updated_inside_an_autocast_region_keeps_its_old_cast():
    def program(use):
        model, found = use(blocks(lambda block, x: block.linear(x.sin()).float())), []
        for step in range(8):
            with torch.autocast(DEVICE, BF16):
                found += [model(randn(4, 8))]
                model[1].linear.weight.data += step > 5
                found += [model(randn(4, 8))]
            (found[-1] * found[-2]).sum().backward()
        return found, [weight.grad for weight in model.parameters()]

    assert_compiled_once_watched(training(program))


def test_the_weights_of_a_convolution_and_of_pytorchs_attention_share_their_casts():
    def steps(block, x):
        y = block.conv(x.view(1, 2, 4, 4).sin()).reshape(4, 8).float()
        return block.attention(y, y, y, need_weights=False)[0].float()

    def program(use):
        parts = {"conv": lambda: nn.Conv2d(2, 2, 3, padding=1), "attention": lambda: nn.MultiheadAttention(8, 2)}
        model = use(blocks(steps, **parts))

        @torch.autocast(DEVICE, BF16)
        def loss_of(x, step):
            return (model(x * 2) * (model(x * 3) if step > 2 else 1)).square().sum()

        with sdpa_kernel(SDPBackend.MATH):
            return gradients(model, loss_of, 6)

    assert_compiled_once_watched(training(program))


@pytest.mark.parametrize("first", [False, True])
def test_autocasts_cache_may_be_switched_midway(first):
    def program(use):
        model = use(blocks(lambda block, x: block.linear(block.linear(x.sin()).sin()).float()))

        def loss_of(x, step):
            with torch.autocast(DEVICE, BF16, cache_enabled=first == (step < 4)):
                return (model(x * 2) * model(x * 3)).square().sum()

        return gradients(model, loss_of, 8)

    assert_compiled_once_watched(training(program))


def test_a_late_gradient_in_a_new_layout_reaches_the_shared_cast():
    def program(use):
        model = use(blocks(lambda block, x: block.linear(block.linear(x.sin()).sin()).float() * x, count=2))

        def loss_of(x, step):
            with torch.autocast(DEVICE, BF16):
                y = model[1].linear.forward(x * 2), model(x * 3)
            return y[0].float().norm() + (AFTERWARDS["transposed"] if step > 2 else torch.norm)(y[1])

        return gradients(model, loss_of, 6)

    assert_compiled_once_watched(ran := training(program))
    assert len(ran.graphs) == 2


@pytest.mark.parametrize("readers", [1, 2])
def test_a_leaf_that_autocast_casts_once_does_not_take_the_code_for_another_tensor(readers):
    def program(use):
        steps = lambda block, x: block.linear(x) * (block.other(x) if readers > 1 else 2)  # noqa: E731
        model = use(Block(steps, other=nn.Linear(8, 8)))

        def loss_of(x, step):
            with torch.autocast(DEVICE, BF16):
                return (model(x if step > 4 else x * 2) * (x @ x.T @ x)).float().square().sum()

        return gradients(model, loss_of, 8)

    ran = training(program)
    assert ran.compiled and any("a leaf that autocast casts once" in reason for reason in ran.reasons)


def in_fp16(block, x):
    with torch.autocast(DEVICE, torch.float16):
        return block.linear(x)


@pytest.mark.parametrize(
    "steps",
    [
        lambda block, x: block.linear(x) * block.linear.bias,
        lambda block, x: block.linear(x) * block.linear.weight.detach()[0],
        lambda block, x: block.linear(x) * block.linear.bias.to(BF16),
        in_fp16,
        lambda block, x: [block.linear.weight.data.clamp_(-0.2, 0.2), block.linear(x)][1],
    ],
    ids=["in fp32", "detached", "cast by itself", "in another dtype", "written to"],
)
def test_a_weight_that_autocast_casts_and_that_is_also_read_otherwise_is_refused(steps):
    def program(use):
        model = use(Block(steps))
        return gradients(model, torch.autocast(DEVICE, BF16)(lambda x, _: model(x * 2).float().square().sum()))

    with pytest.warns(UserWarning, match="autocast casts a weight of its once"):
        assert training(program).states == {"eager"}


@pytest.mark.parametrize(
    "steps",
    [
        lambda block, x: block.linear(x).type_as(block.linear.weight).sin(),
        lambda block, x: block.linear(x.to(block.linear.weight)).float(),
        lambda block, x: F.linear(x, block.linear.weight.to(x.dtype).contiguous(), block.linear.bias.float()).float(),
    ],
    ids=["type_as", "to", "no-ops"],
)
def test_a_step_that_reads_none_of_a_weights_values_leaves_its_cast_shared(steps):
    def program(use):
        model = use(Block(steps))
        loss_of = torch.autocast(DEVICE, BF16)(lambda x, _: (model(x * 2) * model(x * 3) + model(-x)).square().sum())
        return gradients(model, loss_of)

    assert_compiled_once_watched(training(program))


@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_block_with_its_own_autocast_runs_stock_once_a_region_around_it_keeps_the_casts(checkpointed):
    def program(use):
        model = use(Block(in_fp16))
        call = functools.partial(checkpoint, model, use_reentrant=False) if checkpointed else model

        def loss_of(x, step):
            with torch.autocast(DEVICE, enabled=False) if step > 3 else contextlib.nullcontext():
                return (call(x * 2) * call(x * 3)).float().square().sum()

        return gradients(model, loss_of, 6)

    ran = training(program)
    assert ran.compiled and ran.reasons[UNSHARED] == 4


def test_a_graph_that_runs_again_has_its_forwards_casts():
    def program(use):
        model = use(blocks(lambda block, x: block.linear(x.sin()).float() * x, count=2))

        @torch.autocast(DEVICE, BF16)
        def loss_of(x, step):
            first = model(x * 2).norm()
            model[1].linear.weight.data += step > 5
            return first + (AFTERWARDS["transposed"] if step > 5 else torch.norm)(model(x * 3))

        return gradients(model, loss_of, 7)

    assert_compiled_once_watched(training(program))


def test_a_graph_does_not_run_again_on_weights_that_have_changed_with_no_new_version():
    """As fused AdamW leaves them."""

    def program(use):
        model = use(blocks(lambda block, x: block.linear(x).sin(), count=2))

        def loss_of(x, step):
            (y := model(x)).norm().backward(retain_graph=True)
            model[1].linear.weight.data *= 0.9 if step > 5 else 1
            return (AFTERWARDS["transposed"] if step > 5 else torch.norm)(y)

        return gradients(model, loss_of, 7)

    torch.manual_seed(0)
    want = program(lambda model: model)
    torch.manual_seed(0)
    with back_end(GPU, emulated=False, stock_first=True), pytest.warns(UserWarning, match="weights was written to"):
        torch.testing.assert_close(program(lambda model: fusenorm.compile(model, wait=True) and model), want)


def test_a_reentrant_checkpoint_inside_a_block_is_refused():
    def program(use):
        model = use(Block(lambda block, x: x + checkpoint(block.linear, x.sin(), use_reentrant=True)))
        return gradients(model, lambda x, _: (model(x) * model(2 * x) * model(3 * x)).sum())

    with pytest.warns(UserWarning, match="it has a reentrant checkpoint"):
        assert training(program).states == {"eager"}


def test_a_weight_that_the_block_casts_itself_shares_no_cast():
    def program(use):
        model = use(Block(lambda block, x: block.linear(x) * block.gain.to(BF16), gain=nn.Parameter(randn(8))))
        loss_of = torch.autocast(DEVICE, BF16)(lambda x, _: (model(x * 2) * model(x * 3)).float().square().sum())
        return gradients(model, loss_of)

    assert_compiled_once_watched(training(program))


@pytest.mark.parametrize("dtype", [FP32, None], ids=str)
@pytest.mark.parametrize("from_step", [0, 3])
def test_a_weights_gradient_is_not_rounded_if_it_has_a_dtype_of_its_own(dtype, from_step):
    def program(use):
        model = use(blocks(lambda block, x: (x * block.linear.bias).sin()).to(BF16))

        def loss_of(x, step):
            for weight in model.parameters() if step == from_step else ():
                weight.grad_dtype = dtype
            return model(x).square().sum()

        return gradients(model, loss_of, 5)

    ran = training(program)
    assert_compiled_once_watched(ran)
    assert len(ran.graphs) == 1 + bool(from_step)


def test_a_language_model_under_autocast_is_compiled_whole():
    def program(use):
        model, inputs = MODELS["qwen3"]()
        return trained(use(model.requires_grad_().train()), inputs, autocast=True)

    assert_compiled_once_watched(ran := training(program))
    assert [graph.name for graph in ran.graphs] == ["Qwen3DecoderLayer"]


# Layouts

AFTERWARDS = {
    "transposed": lambda y: (y.T.contiguous() * torch.arange(4, device=DEVICE)).square().sum(),
    "sliced": lambda y: torch.cat([y, y.detach()], 1).sin().square().sum(),
    "expanded": lambda y: y.sum(0).square().sum(),
}


@pytest.mark.parametrize("first", [0, 2])
@pytest.mark.parametrize("name", AFTERWARDS)
def test_a_gradient_in_another_layout_gets_code_of_its_own(name, first):
    def program(use):
        model = use(blocks(lambda block, x: block.linear(x) * x, count=2))
        return gradients(model, lambda x, step: (AFTERWARDS[name] if step >= first else torch.norm)(model(x)), 8)

    assert_compiled_once_watched(ran := training(program))
    assert len(ran.graphs) == 2


@pytest.mark.parametrize(
    "laid_out",
    [
        lambda t: t.permute(2, 0, 1).contiguous().permute(1, 2, 0),
        lambda t: F.pad(t, (0, 3, 0, 5))[:, :3, :4],
        lambda t: torch.stack([t, t], -1)[..., 0],
        lambda t: t[:, :1].clone().expand_as(t),
    ],
)
def test_a_layout_is_made_again_from_its_description(laid_out):
    want = laid_out(randn(2, 3, 4))
    got = layouts._laid_out(layout := layouts.layout_of(want.shape, want.stride()), want.contiguous())
    assert torch.equal(got, want) and layouts.layout_of(got.shape, got.stride()) == layout


def test_a_block_whose_layout_keeps_changing_goes_back_to_its_stock_code():
    def program(use):
        model = use(Block(lambda block, x: block.linear(x) * x))
        return gradients(model, lambda x, step: (AFTERWARDS["transposed"] if step % 2 else torch.norm)(model(x)), 16)

    assert any("keeps changing" in reason for reason in training(program).reasons)


# Autograd as stock


@pytest.mark.parametrize("real", [GPU, pytest.param(True, marks=pytest.mark.whole_matrix, id="inductor")])
def test_an_input_that_eager_does_not_save_may_be_written_to(real):
    def program(use):
        weight = lambda: nn.Parameter(randn(8))  # noqa: E731
        steps = lambda block, x: block.linear((x + block.position) * block.gain)  # noqa: E731
        model = use(blocks(steps, position=weight, gain=weight))

        def loss_of(x, step):
            x = x * 1
            for block in model:
                if step < STEPS - 1:
                    x = x + block(x)
                else:
                    x += block(x)
                    block.position.detach().mul_(0.5)
            return x.square().sum()

        return gradients(model, loss_of)

    assert_compiled_once_watched(training(program, real=real))


def test_a_tensor_that_the_block_keeps_gets_its_whole_gradient():
    def attend(block, x):
        block.attention = (x @ x.T).softmax(-1)
        return block.linear(block.attention @ x)

    def program(use):
        model = use(Block(attend))
        gradients(model, lambda x, _: model(x).square().sum())
        y = model(randn(4, 8).requires_grad_())
        return torch.autograd.grad(y.square().sum(), model.attention)

    with pytest.warns(UserWarning, match="it also uses one of its results itself"):
        assert training(program).states == {"eager"}


def test_a_result_that_an_earlier_step_saves_keeps_its_block_stock():
    def program(use):
        model = use(Block(lambda block, x: ((y := block.linear(x)).tanh(), y * x)))
        return gradients(model, lambda x, _: sum(y.square().sum() for y in model(x)))

    with pytest.warns(UserWarning, match="a step ahead of its last saves one of its results"):
        assert training(program).states == {"eager"}


def test_independent_results_are_differentiated_apart():
    def program(use):
        model = use(Block(lambda block, x: (block.linear(x), block.critic(x)), critic=nn.Linear(8, 1)))
        gradients(model, lambda x, _: sum(y.square().sum() for y in model(x)))
        for y in model(randn(4, 8)):
            y.sum().backward()
        return [weight.grad for weight in model.parameters()]

    with pytest.warns(UserWarning, match="two of its results are independent"):
        assert training(program).states == {"eager"}


@pytest.mark.parametrize("first", [0, 2])
def test_a_result_that_the_loss_does_not_use_gives_no_nan(first):
    def steps(block, x):
        shared = block.linear(x).relu()
        return shared * x, shared.sqrt() * x

    def program(use):
        model = use(Block(steps))
        return gradients(model, lambda x, step: sum(y.square().sum() for y in model(x)[: 1 + (step < first)]), 5)

    assert any("gets no gradient" in reason for reason in training(program).reasons)


def test_a_tensor_that_crosses_a_graph_break_gets_its_whole_gradient():
    def program(use):
        def steps(block, x):
            y = block.linear(h := x.softmax(-1))
            torch.compiler.disable(lambda: (h.retain_grad(), kept.append(h)))()
            return y * h

        model, kept = use(Block(steps)), []
        gradients(model, lambda x, _: model(x).square().sum())
        return [h.grad for h in kept]

    with pytest.warns(UserWarning, match="it also uses one of its results itself"):
        assert "eager" in training(program).states


def test_a_partial_backward_after_a_weight_has_been_updated():
    def program(use):
        model, found = use(Block(lambda block, x: block.other(block.linear(x).tanh()), other=nn.Linear(8, 8))), []
        for _ in range(STEPS):
            loss = model(randn(4, 8).requires_grad_()).square().sum()
            model.linear.weight.detach().mul_(0.9)
            found += torch.autograd.grad(loss, model.other.weight)
        return found

    assert any("written to ahead of a backward" in reason for reason in training(program).reasons)


def test_a_checkpoint_whose_forward_passed_no_site_is_recomputed_stock():
    def program(use):
        model = use(blocks(lambda block, x: block.linear(x).tanh() * x))
        sites = list(filter(None, map(Attachment.of, model.modules())))

        def loss_of(x, step):
            for site in sites * (step == STEPS - 1):
                site.take_site_out()
            loss = checkpoint(model, x, use_reentrant=False).square().sum()
            assert all(site.put_site_back() for site in sites)
            return loss

        return gradients(model, loss_of)

    assert_compiled_once_watched(training(program))


def test_a_gradient_penalty_runs_stock_and_has_eagers_bits():
    def program(use):
        model = use(blocks(lambda block, x: block.linear(x).tanh() * x))

        def loss_of(x, _):
            (slope,) = torch.autograd.grad(y := model(x).square().sum(), x, create_graph=True)
            return y + slope.square().sum()

        return gradients(model, loss_of)

    ran = training(program)
    assert not ran.compiled and any("differentiated again" in reason for reason in ran.reasons)


@pytest.mark.parametrize(("checkpointed", "in_a_dict"), [(False, False), (True, False), (False, True)])
@pytest.mark.parametrize("point", [lambda x: x.detach().requires_grad_(), lambda x: x * 0.5], ids=["real", "mixed"])
def test_a_penalty_on_only_some_steps_has_eagers_bits_and_leaves_the_others_compiled(point, checkpointed, in_a_dict):
    def given(x):
        return {"points": [x]} if in_a_dict else x

    class Critic(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.rest = nn.Linear(8, 8), blocks(lambda block, x: block.linear(x).tanh() * x)

        def forward(self, x):
            x = self.first(x["points"][0] if in_a_dict else x)
            for block in self.rest:
                x = checkpoint(block, x, use_reentrant=False) if checkpointed else block(x)
            return x.square().sum()

    def program(use):
        model = use(Critic().to(DEVICE))

        def loss_of(x, step):
            with fusenorm.trace() as calls:
                loss = model(given(x.detach())) * x.sum()
            paths.append({call.path for call in calls if call.op == "graph"})
            if step % 3 < 2:
                return loss
            (slope,) = torch.autograd.grad(y := model(given(x := point(x))), x, create_graph=True)
            return loss + y + slope.square().sum()

        return gradients(model, loss_of, 10)

    paths = []
    assert any("differentiated again" in reason for reason in training(program).reasons) and paths[-1] == {"kernel"}


def test_batched_gradients_after_ordinary_steps():
    def program(use):
        model = use(blocks(lambda block, x: block.linear(x).tanh() * x + x))
        gradients(model, lambda x, _: model(x).square().sum())
        return [torch.autograd.functional.jacobian(model, randn(4, 8), vectorize=True) for _ in range(2)]

    ran = training(program)
    assert ran.compiled and any("batched" in reason for reason in ran.reasons)


def test_a_result_that_eager_does_not_save_is_freed_ahead_of_the_backward():
    def program(use):
        model = use(Block(lambda block, x: block.linear(x.sin())))

        def loss_of(x, _):
            storage = StorageWeakRef((y := model(x)).untyped_storage())
            y = y + x
            assert storage.expired()
            return y.square().sum()

        return gradients(model, loss_of)

    assert_compiled_once_watched(training(program))


def test_calls_whose_gradients_are_never_taken_are_compiled_and_hold_nothing():
    def program(use):
        model, results, storages = use(blocks(lambda block, x: block.linear(x) * x)), [], []
        with contextlib.ExitStack() as stack:
            gc.disable()
            stack.callback(gc.enable)
            for _ in range(STEPS):
                storages.append(StorageWeakRef((x := randn(4, 8)).untyped_storage()))
                results.append(model(x).detach())
            assert storages[2].expired()
        return results

    assert_compiled_once_watched(training(program))
