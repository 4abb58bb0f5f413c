"""Patched norms, AdaLayerNorm modules, RoPE and weight norm in models that have no rewrite."""

import pickle
import pickletools
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from diffusers.models import normalization
from support import BF16, DEVICE, DTYPES, FP16, FP32, TOKENS, assert_same_bits, cuda_arithmetic, rand
from tiny import TINY, check_patched, run
from torch import nn
from torch.nn.utils import prune
from torch.utils import checkpoint
from transformers.models.gemma3.modeling_gemma3 import Gemma3RMSNorm
from transformers.models.llama import modeling_llama
from transformers.models.olmo2.modeling_olmo2 import Olmo2RMSNorm
from transformers.models.t5.modeling_t5 import T5LayerNorm

import fusenorm
from fusenorm.bench.case import tensors_in
from fusenorm.patching.installed import NEEDS_GRADIENT

D = 192


def written(formula, name="weight"):
    """A user's own module, whose class name says nothing."""

    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_parameter(name, nn.Parameter(torch.ones(D)))
            self.eps = 1e-5

        def forward(self, x):
            return formula(self, x, self._scale(x))

        def _scale(self, x):
            return torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + self.eps)

    return Layer


def rms(self, x, r):
    return (x * r).to(x.dtype) * self.weight


class Spelled(nn.Module):
    def __init__(self, squares):
        super().__init__()
        self.gamma, self.beta, self.squares = nn.Parameter(torch.ones(D)), nn.Parameter(torch.ones(D)), squares

    def forward(self, x):
        wide = x.float()
        squares = {"square": torch.square, "product": lambda t: t * t, "power": lambda t: t**2}[self.squares](wide)
        return (
            wide * torch.pow(torch.mean(squares, dim=-1, keepdim=True) + 1e-6, -0.5) * self.gamma + self.beta
        ).type_as(x)


class Upcasts(nn.Module):
    def forward(self, x):
        return F.layer_norm(x.float(), (x.size(-1),), None, None, 1e-6).to(x.dtype)


NORMS = {
    "Llama": lambda: modeling_llama.LlamaRMSNorm(D),
    "Gemma": lambda: Gemma3RMSNorm(D),
    "OLMo": lambda: Olmo2RMSNorm(D),
    "T5": lambda: T5LayerNorm(D),
    "diffusers": lambda: normalization.RMSNorm(D, 1e-5, bias=True),
    "Mochi": lambda: normalization.MochiRMSNorm(D, 1e-5),
    "FP32LayerNorm": lambda: normalization.FP32LayerNorm(D),
    "RMSNorm": lambda: nn.RMSNorm(D),
    "a weight named scale": written(lambda self, x, r: (x * r).to(x.dtype) * self.scale, "scale"),
    "square": lambda: Spelled("square"),
    "product": lambda: Spelled("product"),
    "power": lambda: Spelled("power"),
    "upcasts": Upcasts,
}


def trained(module, dtype=BF16):
    for parameter in module.parameters():
        parameter.data.normal_()
    return module.to(DEVICE, dtype).requires_grad_(False)


def compare(module, *args, **kwargs):
    """The patched call has the bits and the layout of the stock one. Returns its trace."""
    is_leaf = isinstance(module, modeling_llama.LlamaMLP) or not [*module.children()]
    with cuda_arithmetic():
        want = type(module).forward(module, *args, **kwargs) if is_leaf else module(*args, **kwargs)
        fusenorm.patch(module, strict=True)
        with fusenorm.trace() as calls:
            got = module(*args, **kwargs)
    for result, expected in zip(tensors_in(got), tensors_in(want), strict=True):
        assert_same_bits(result, expected)
        assert result.stride() == expected.stride()
    return calls


@pytest.mark.parametrize(("weights", "dtype"), [*zip(DTYPES, DTYPES, strict=True), (FP32, BF16), (FP16, FP32)], ids=str)
@pytest.mark.parametrize("name", NORMS)
def test_each_rounding(name, weights, dtype):
    calls = compare(trained(NORMS[name](), weights), rand(TOKENS, 2, D, dtype=dtype).transpose(0, 1) / 100)
    assert [(call.op, call.path) for call in calls] == [("norm_modulate", "kernel")]


@pytest.mark.parametrize("name", ["T5", "diffusers"])
def test_a_result_of_another_dtype_on_the_other_paths(name, monkeypatch):
    for weights, dtype in ((FP32, BF16), (FP16, FP32)):
        module, x = trained(NORMS[name](), weights), rand(D, 5, dtype=dtype).T
        assert compare(module, x)[0].path == "split"
        with monkeypatch.context() as switch:
            switch.setenv("FUSENORM_DISABLE", "1")
            assert compare(module, x)[0].path == "torch"


@pytest.mark.parametrize("cls", [nn.LayerNorm, nn.RMSNorm])
def test_with_a_gradient_pytorchs_own_norms_run_stock(cls):
    module = trained(cls(D))
    assert [call.path for call in compare(module, rand(3, D))] == ["kernel"]
    assert [call.reason for call in compare(module, rand(3, D).requires_grad_())] == [NEEDS_GRADIENT]
    with pytest.raises(RuntimeError, match="normalized_shape"):
        module(rand(8, D // 2))


@pytest.mark.gpu
@pytest.mark.parametrize("weights", [BF16, FP32], ids=str)
def test_layer_norm_returns_fp32_under_autocast(weights):
    with torch.autocast("cuda", BF16):
        assert [call.path for call in compare(trained(nn.LayerNorm(D), weights), rand(TOKENS, D))] == ["kernel"]


@pytest.mark.filterwarnings("ignore:Mismatch dtype")
@pytest.mark.parametrize(("weights", "dtype"), [(FP32, BF16), (BF16, BF16), (FP32, FP32), (BF16, FP32)], ids=str)
def test_rms_norm_under_autocast(weights, dtype):
    module, x = trained(nn.RMSNorm(D), weights), rand(TOKENS, D, dtype=dtype)
    with torch.autocast(DEVICE, BF16):
        assert [call.path for call in compare(module, x)] == ["kernel"]


def test_a_norm_with_its_own_call_is_called():
    class Steered(nn.LayerNorm):
        def __call__(self, x):
            return super().__call__(x) + 1

    module = normalization.AdaLayerNormContinuous(D, 8)
    module.norm = Steered(D)
    assert "it has hooks" in compare(trained(module), rand(1, 3, D), rand(1, 8))[0].reason


def mlp(activation="silu"):
    config = SimpleNamespace(hidden_size=16, intermediate_size=40, hidden_act=activation, mlp_bias=False)
    return trained(modeling_llama.LlamaMLP(config))


@pytest.mark.parametrize("activation", ["silu", "swish", "gelu", "gelu_pytorch_tanh"])
def test_a_gated_mlp_is_fused(activation):
    module = mlp(activation)
    assert [(call.op, call.path) for call in compare(module, rand(1, 4, 16) / 4)] == [("activation", "kernel")]


def test_a_gated_mlp_that_cannot_be_fused_says_why():
    assert not fusenorm.patch(mlp("gelu_new")).patched
    module, x = mlp(), rand(1, 4, 16)
    assert [call.reason for call in compare(module, x.clone().requires_grad_())] == [NEEDS_GRADIENT]
    assert not compare(module.float(), x.float())
    assert sorted("gradient" in why for why in fusenorm.patch(module).not_fused) == [False, True]
    module.act_fn.register_forward_hook(lambda module, args, y: y * 2)
    with torch.no_grad():
        assert "hooks" in compare(module.to(BF16), x)[0].reason


def remembers(self, x, r):
    self.last = r
    return rms(self, x, r)


UNKNOWN = {
    "divides": lambda self, x, r: (x / (1 / r)).to(x.dtype) * self.weight,
    "asks for the device": lambda self, x, r: 2 * x if x.is_cuda else rms(self, x, r),
    "asks for the length": lambda self, x, r: 2 * x if x.shape[0] == 7 else rms(self, x, r),
    "compares the length": lambda self, x, r: 2 * x if x.size(0) > 7 else rms(self, x, r),
    "asks for the layout": lambda self, x, r: rms(self, x, r) if x.is_contiguous() else 2 * x,
    "looks at the data": lambda self, x, r: rms(self, x, r) if x.min() > 0 else 2 * x,
    "draws numbers": lambda self, x, r: (torch.rand(1), rms(self, x, r))[1],
    "remembers": remembers,
    "reads an object": lambda self, x, r: 2 * x if self.options["double"] else rms(self, x, r),
    "tests an object's type": lambda self, x, r: 2 * x if isinstance(self.options, dict) else rms(self, x, r),
    "sets a buffer": lambda self, x, r: (setattr(self, "kept", r), rms(self, x, r))[1],
    "returns two": lambda self, x, r: (rms(self, x, r), x),
    "returns a list": lambda self, x, r: [rms(self, x, r)],
}


@pytest.mark.parametrize("name", UNKNOWN)
def test_anything_else_is_left_alone(name):
    module = trained(written(UNKNOWN[name])())
    module.options = {"double": False}
    module.register_buffer("kept", kept := torch.zeros(3))
    before, state = set(vars(module)), torch.get_rng_state()
    assert fusenorm.patch(module, strict=True) == fusenorm.Report()
    assert set(vars(module)) == before
    assert module.kept is kept
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("module", [nn.LayerNorm((4, D)), nn.InstanceNorm1d(4), nn.BatchNorm1d(4), nn.PReLU()], ids=str)
def test_pytorchs_other_modules_are_left_alone(module):
    assert fusenorm.patch(module) == fusenorm.Report()


def test_each_call_is_recognised_anew():
    def formula(self, x, r):
        return 2 * x if x.ndim == 4 or self.training else rms(self, x, r)

    module, x = trained(written(formula)()).eval(), rand(1, 3, D) / 100
    assert [compare(module, each)[0].path for each in (x, x[0], x[None])] == ["kernel", "kernel", "torch"]
    module.eps = 0.5
    assert compare(module, x)[0].path == "kernel"
    assert "not a norm that fusenorm knows" in compare(module.train(), x)[0].reason
    module.eval()._scale = lambda x: 3
    assert "not a norm that fusenorm knows" in compare(module, x)[0].reason


def test_modules_of_one_class_are_told_apart(monkeypatch):
    cls = written(lambda self, x, r: rms(self, x, r) if self.smooth is None else rms(self, x, r) / self.smooth)
    model, x = nn.Sequential(trained(cls()), trained(cls())), rand(3, D)
    for module, smooth in zip(model, (None, rand(D)), strict=True):
        module.register_buffer("smooth", smooth)
    assert fusenorm.patch(model).patched == ["0"]
    assert compare(model[0], x)[0].path == "kernel"
    monkeypatch.setattr(cls, "_scale", lambda self, x: 3)
    assert compare(model[0], x)[0].path == "torch"


@pytest.mark.parametrize("make", [lambda: nn.LayerNorm(D, bias=False), lambda: nn.RMSNorm(D)], ids=["layer", "rms"])
def test_a_pruned_norms_further_parameter_is_not_its_bias(make):
    module = prune.l1_unstructured(trained(make()), "weight", 0.25)
    assert compare(module, rand(3, D))[0].path == "kernel"


def test_an_odd_parameter_does_not_stop_patch():
    module = written(rms)()
    module.unused = nn.Parameter(torch.ones(4, 16))
    assert fusenorm.patch(module) == fusenorm.Report()


def test_recognition_is_unseen_by_selective_checkpointing():
    module, x, frozen = trained(written(rms)()), rand(3, D).requires_grad_(), rand(3, D)

    def scaled(x):
        return (x * module(frozen)).abs().rsqrt()

    with cuda_arithmetic():
        (want,) = torch.autograd.grad(scaled(x).square().sum(), x)
    fusenorm.patch(module)
    context = partial(checkpoint.create_selective_checkpoint_contexts, [torch.ops.aten.rsqrt.default])
    with fusenorm.trace() as calls:
        y = checkpoint.checkpoint(scaled, x, use_reentrant=False, context_fn=context)
    assert calls[0].path == "kernel"
    assert_same_bits(torch.autograd.grad(y.square().sum(), x)[0], want)


def test_further_arguments_go_to_the_stock_code():
    class Gated(modeling_llama.LlamaRMSNorm):
        def forward(self, x, gate=None):
            return super().forward(x if gate is None else x * gate)

    module, x = trained(Gated(D)), rand(3, D)
    assert [compare(module, x, **more)[0].path for more in ({}, {"gate": x})] == ["kernel", "torch"]


ADALN = {
    "AdaLayerNorm": lambda: (normalization.AdaLayerNorm(D, chunk_dim=1), {"temb": rand(2, D)}),
    "AdaLayerNorm, embedded": lambda: (normalization.AdaLayerNorm(D, 4), {"timestep": torch.tensor(3).to(DEVICE)}),
    "Zero": lambda: (normalization.AdaLayerNormZero(D, norm_type="fp32_layer_norm"), {"emb": rand(2, D)}),
    "ZeroSingle": lambda: (normalization.AdaLayerNormZeroSingle(D), {"emb": rand(2, D)}),
    "SD3.5": lambda: (normalization.SD35AdaLayerNormZeroX(D), {"emb": rand(2, D)}),
    "Continuous": lambda: (normalization.AdaLayerNormContinuous(D, 8), {"conditioning_embedding": rand(2, 8)}),
    "Lumina": lambda: (normalization.LuminaRMSNormZero(D, 1e-5, True), {"emb": rand(2, D)}),
    "CogVideoX": lambda: (
        normalization.CogVideoXLayerNormZero(8, D),
        {"encoder_hidden_states": rand(2, 1, D), "temb": rand(2, 8)},
    ),
}


@pytest.mark.parametrize("name", ADALN)
def test_ada_layer_norms(name):
    module, others = ADALN[name]()
    calls = compare(trained(module), rand(2, TOKENS, D), **others)
    assert [call.path for call in calls] == ["kernel"] * (2 if name in ("SD3.5", "CogVideoX") else 1)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("apply", [nn.utils.weight_norm, nn.utils.parametrizations.weight_norm], ids=["hook", "new"])
def test_weight_norm_through_both_interfaces(apply):
    module, x = apply(nn.Conv1d(4, 6, 3, device=DEVICE)), rand(2, 4, 9, dtype=FP32)
    want = torch.autograd.grad(module(x).square().sum(), [*module.parameters()])
    assert len(fusenorm.patch(module).patched) == 1
    with fusenorm.trace() as calls, torch.autograd.set_multithreading_enabled(False):
        torch.testing.assert_close(torch.autograd.grad(module(x).square().sum(), [*module.parameters()]), want)
    assert [(call.op, call.path) for call in calls] == [("weight_norm", "kernel"), ("weight_norm_backward", "kernel")]


@pytest.mark.parametrize(("dim", "path"), [(0, "kernel"), (1, "torch"), (2, "kernel"), (None, "torch")])
def test_weight_norm_calls_the_hooks_of_its_weights_in_eagers_order(dim, path):
    module, order = nn.utils.parametrizations.weight_norm(nn.Conv1d(4, 6, 3, device=DEVICE), dim=dim), []
    for name, weight in module.named_parameters():
        weight.register_hook(lambda _, name=name: order.append(name))
    module(x := rand(2, 4, 9, dtype=FP32)).sum().backward()
    fusenorm.patch(module)
    with fusenorm.trace() as calls:
        module(x).sum().backward()
    assert order[:3] == order[3:] and calls[0].path == path


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_the_older_weight_norms_pickle_format_and_removal():
    """Version 1 names one more class of fusenorm. Stored models need it for good."""
    module = nn.utils.weight_norm(nn.Linear(8, 4, device=DEVICE))
    assert fusenorm.patch(module).patched == ["weight"]
    names = {name for op, name, _ in pickletools.genops(pickle.dumps(module, 2)) if op.name == "GLOBAL"}
    assert {name for name in names if "fusenorm" in name} == {"fusenorm.patching.installed HookSite"}
    (hook,) = (twin := pickle.loads(pickle.dumps(module)))._forward_pre_hooks.values()
    assert hook.compute_weight.__self__.__reduce__()[1] == (hook, 1)
    with fusenorm.trace() as calls:
        torch.testing.assert_close(nn.utils.remove_weight_norm(twin).weight, module.weight)
    assert calls[0].path == "kernel"


def test_transformers_rope_is_patched_per_instance_and_follows_the_module(monkeypatch, plain_cpu):
    example, original = TINY["llama"], modeling_llama.apply_rotary_pos_emb
    stock, model, inputs = example.build(BF16, DEVICE), example.build(BF16, DEVICE), example.inputs(BF16, DEVICE)
    assert sum(call.op == "norm_rope" for call in check_patched(example, model, inputs)) == 4
    assert not run(example, stock, inputs)[1]
    for name, other in (
        ("rotate_half", lambda x: -x),
        ("apply_rotary_pos_emb", lambda q, k, c, s: original(q, k, s, c)),
    ):
        monkeypatch.setattr(modeling_llama, name, other)
        (got,), calls = run(example, model, inputs)
        assert_same_bits(got, run(example, stock, inputs)[0][0])
        assert [call.op for call in calls if "rotation" in call.reason] == ["apply_rotary_pos_emb"] * 2


def test_a_kernel_from_the_hub_is_kept(plain_cpu):
    model = TINY["llama"].build(BF16, DEVICE)
    attention = model.model.layers[0].self_attn
    kernels = vars(attention).setdefault("_kernel_funcs", {})
    kernels.setdefault("rotary_pos_emb", nn.Identity()).forward = lambda *args: args[:2]
    assert fusenorm.patch(model).skipped == {"model.layers.0.self_attn": "it uses a kernel from the Hub"}


def test_group_norm_is_fused_where_it_needs_no_gradient():
    module, x = nn.GroupNorm(2, 8).to(DEVICE), rand(2, 8, 9, dtype=FP32)
    with cuda_arithmetic(), fusenorm.trace() as calls:
        with torch.no_grad():
            want = module(x)
            assert fusenorm.patch(module).patched == [""]
            assert_same_bits(module(x), want)
            with pytest.raises(RuntimeError):
                module(x[:, 1:])
        assert module(x).requires_grad
    assert [call.path for call in calls] == ["kernel"] + ["torch"] * 2


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this PyTorch has no torch.jit.trace")
@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
def test_a_patched_layer_norm_can_be_traced():
    fusenorm.patch(model := nn.Sequential(nn.LayerNorm(8)).to(DEVICE))
    assert "aten::layer_norm" in str(torch.jit.trace(model, rand(2, 8, dtype=FP32)).inlined_graph)


def test_a_patched_group_norm_exports_with_any_batch_size():
    module, x = nn.Sequential(nn.GroupNorm(2, 8)).to(DEVICE), rand(2, 8, 9, dtype=FP32)
    assert fusenorm.patch(module).patched
    program = torch.export.export(module, (x,), dynamic_shapes=({0: torch.export.Dim("batch")},), strict=True)
    assert_same_bits(program.module()(x := x.repeat(3, 1, 1)), module(x))
