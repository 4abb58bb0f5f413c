"""The `torch.library` operators, and single operations under torch.compile, torch.export and dispatch modes."""

import io
from functools import partial
from unittest import mock

import pytest
import torch
from support import BF16, DEVICE, FP32, GPU, affine, assert_same_bits, cuda_arithmetic, rand
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import checkpoint
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode
from transformers.models.llama.modeling_llama import LlamaRMSNorm

import fusenorm
from fusenorm import Norm, reference
from fusenorm.bench.case import tensors_in
from fusenorm.dispatch import core, operator_text
from fusenorm.ops.rope.by_axes import axis_rope
from fusenorm.ops.row.functions import norm_modulate_and_pass

BACKEND = "inductor" if GPU else "aot_eager"
L, D = (67, 256) if GPU else (3, 16)
QUICK_CHECKS = ("test_schema", "test_autograd_registration", "test_faketensor")  # the fourth compiles, for seconds
COMPUTE, COMPUTE_INTO = torch.ops.fusenorm.compute.default, torch.ops.fusenorm.compute_into.default


@pytest.fixture(autouse=True)
def nothing_compiled():
    torch.compiler.reset()
    with torch.compiler.config.patch(force_disable_caches=True):
        yield


def row(residual, x, gate, table, temb, weight):
    norm = Norm("layer", weight)
    return fusenorm.add_norm_modulate(residual, x, norm, gate=gate, scale=(table, temb), shift=gate)


def rope(x, cos, sin, weight):
    return fusenorm.norm_rope(x, cos.detach(), sin.detach(), interleaved=True, norm=Norm("rms", weight))


def indexed(x, scale, index):
    return fusenorm.norm_modulate(x, Norm("rms_unfused"), scale=scale, index=index, scale_offset=0.5)


def by_axes(x, cos, sin):
    return axis_rope(x, [(cos, sin)], first_head=0, pad=0, pad_every=0, out=None)


def passing(x, table, index):
    return norm_modulate_and_pass(None, x, None, Norm("layer"), table, table, table, index)


def choices(n):
    return torch.arange(n, device=DEVICE)[None] % 2


# Each function, and its arguments for n tokens.
CASES = {
    "row": (row, lambda n: [rand(2, n, D), rand(2, n, D), rand(2, 1, D), rand(D, dtype=FP32), rand(2, 1, D), rand(D)]),
    "transposed": (fusenorm.gated_add, lambda n: [rand(2, D, n).transpose(1, 2), rand(2, n, D), rand(D)]),
    "indexed": (indexed, lambda n: [rand(1, n, D), rand(1, 2, D), choices(n)]),
    "rope": (rope, lambda n: [rand(1, n, 2, 2 * D)[..., :D], rand(n, 1, D // 2), rand(n, 1, D // 2), rand(D)]),
    "weight": (fusenorm.weight_norm, lambda n: [rand(n, D), rand(n, 1)]),
}
WITHOUT_BACKWARD_KERNELS = {
    "passing": (passing, lambda n: [rand(1, n, D), rand(1, 2, D), choices(n)]),
    "axis rope": (by_axes, lambda n: [rand(1, 1, 1, n, 2, D), *rand(2, 1, 1, 1, n, 1, D)]),
    "weight, middle": (partial(fusenorm.weight_norm, dim=1), lambda n: [rand(2, n, D).mT.contiguous().mT, rand(n)]),
}
ALL = CASES | WITHOUT_BACKWARD_KERNELS


class Spy(TorchDispatchMode):
    """Keeps the arguments of each call of an operator of fusenorm's."""

    _fusenorm_passive = True

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "fusenorm":
            self.calls.append((func, args))
        return func(*args, **kwargs or {})


def as_if_compiling():
    """Under a mere dispatch mode, a call whose gradients are PyTorch's anyway does not become an operator."""
    return mock.patch.object(core, "is_compiling", lambda: True)


def needing_gradients(tensors):
    return [t.detach().requires_grad_(t.is_floating_point()) for t in tensors]


def outcome(function, inputs, backward=False):
    """The results, then any gradients; and what ran."""
    inputs = needing_gradients(inputs) if backward else inputs
    with fusenorm.trace() as calls, torch.autograd.set_multithreading_enabled(False):
        results = list(tensors_in(function(*inputs)))
        if backward:
            wanted = [t for t in inputs if t.requires_grad]
            found = torch.autograd.grad(results, wanted, [t.detach().clone() for t in results], allow_unused=True)
            results += [t for t in found if t is not None]
    return results, [(call.op, call.path) for call in calls]


def assert_same_outcome(got, want, path="kernel"):
    assert got[1] == want[1]
    assert {ran for _, ran in got[1]} == {path}
    for result, expected in zip(got[0], want[0], strict=True):
        assert_same_bits(result, expected)


@pytest.mark.parametrize("name", ALL)
def test_opcheck(name, plain_cpu):
    """Of the forward's call, and of those that its backward makes."""
    function, inputs = ALL[name]
    with Spy() as spy, as_if_compiling():
        outcome(function, [t.float() if t.is_floating_point() else t for t in inputs(L)], backward=True)
    checks = {} if GPU or name in ("transposed", "weight") else {"test_utils": QUICK_CHECKS}
    (_, (text, tensors)), *backward = spy.calls
    torch.library.opcheck(COMPUTE, (text, needing_gradients(tensors)), **checks)
    for operator, (text, tensors) in backward:
        torch.library.opcheck(operator, (text, [t.detach() for t in tensors]), **checks)


@pytest.mark.parametrize("given", [["out"], ["residual_out"], ["out", "residual_out"]], ids=str)
def test_opcheck_with_destinations(given, plain_cpu):
    with Spy() as spy:
        fusenorm.add_norm_modulate(rand(L, D), rand(L, D), Norm("rms"), **{name: rand(D, L).T for name in given})
    ((operator, arguments),) = spy.calls
    assert operator is COMPUTE_INTO
    torch.library.opcheck(operator, arguments)


@pytest.mark.parametrize("name", CASES if GPU else ["row", "rope"])
def test_a_compiled_operation_and_its_backward_have_the_uncompiled_bits_at_any_length(name):
    function, inputs = CASES[name]
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend=BACKEND)
    for length, stance in ((L, "default"), (L + 2, "fail_on_recompile")):
        given = inputs(length)
        with torch.compiler.set_stance(stance):
            assert_same_outcome(outcome(compiled, given, backward=True), outcome(function, given, backward=True))


@pytest.mark.parametrize("name", ALL)
def test_the_operators_first_and_second_gradients(name, plain_cpu):
    function, inputs = ALL[name]
    given = [t.double() if t.is_floating_point() else t for t in inputs(3)]

    def gradients():
        tensors = needing_gradients(given)
        wanted, loss = (
            [t for t in tensors if t.requires_grad],
            sum(t.sin().sum() for t in tensors_in(function(*tensors))),
        )
        first = torch.autograd.grad(loss, wanted, create_graph=True, materialize_grads=True)
        return first, torch.autograd.grad(sum(t.square().sum() for t in first), wanted, materialize_grads=True)

    with Spy() as spy, as_if_compiling():
        got = gradients()
    assert spy.calls
    torch.testing.assert_close(got, gradients(), rtol=1e-4, atol=1e-4)  # the written-out norm sums in fp32


@pytest.mark.gpu  # on a CPU, Inductor would spend half a minute in the C++ compiler
def test_inductor_hands_over_eagers_strides():
    """Left alone, it would lay out `x * 2` as it likes. The sums follow the layout, and so does the path."""

    def function(x, out, scale):
        y = fusenorm.norm_modulate(x.T * 2, Norm("rms_unfused"), scale=scale)
        fusenorm.gated_add(out[:, :D], y, out=out[:, :D])
        return y, fusenorm.norm_modulate(y, Norm("layer"), scale=scale)

    x, out, scale = rand(D, L, dtype=FP32), rand(L, 2 * D, dtype=FP32), rand(D, dtype=FP32)
    (want, ran), twin = outcome(function, [x, expected := out.clone(), scale]), out.clone()
    got, paths = outcome(torch.compile(function, fullgraph=True, dynamic=True), [x, twin, scale])
    assert [path for _, path in paths] == [path for _, path in ran] == ["split", "kernel", "kernel"]
    for result, eager in zip([*got, twin], [*want, expected], strict=True):
        assert_same_bits(result, eager)
        assert result.stride() == eager.stride()


@pytest.mark.parametrize("path", ["kernel", "split", "torch"])
def test_fake_results_are_laid_out_as_real_ones(path):
    width, dtype = 130 if path == "split" else D, torch.float64 if path == "torch" else BF16
    x = rand(width, 2, 1, dtype=dtype).permute(1, 2, 0)
    for function in (
        lambda x: fusenorm.add_norm_modulate(x, x, Norm("layer"), scale=x),
        lambda x: fusenorm.norm_modulate(x, Norm("rms")),
        lambda x: fusenorm.norm_rope(x[None], x[..., :4], x[..., :4], interleaved=True, norm=Norm("layer")),
    ):
        with Spy():
            real, ran = outcome(function, [x])
        with FakeTensorMode() as mode:
            fake = tensors_in(function(mode.from_tensor(x)))
        assert [each for _, each in ran] == [path]
        assert [(t.shape, t.stride(), t.dtype) for t in fake] == [(t.shape, t.stride(), t.dtype) for t in real]
        assert len({t.untyped_storage().data_ptr() for t in (x, *real)}) == len(real) + 1


def test_an_empty_call_through_the_operator():
    with Spy() as spy:
        y, h = fusenorm.add_norm_modulate(rand(2, 0, D), rand(2, 0, D), Norm("rms"), scale=rand(2, 1, D))
        z = fusenorm.gated_add(rand(1, D), rand(0, D))
    assert (len(spy.calls), y.shape, h.shape, z.shape) == (2, (2, 0, D), (2, 0, D), (0, D))


def test_in_place_under_inductor():
    def function(qkv, h, x, cos):
        q = qkv[:, :, 0]
        fusenorm.norm_rope(q, cos, cos, interleaved=False, out=q)
        return fusenorm.add_norm_modulate(h, x, Norm("rms"), residual_out=h)

    got = [rand(1, L, 3, 2, D), rand(L, D), rand(L, D), rand(L, 1, D // 2)]
    want, version = [t.clone() for t in got], got[1]._version
    compiled = torch.compile(function, fullgraph=True, dynamic=True, options={"cpp.vec_isa_ok": False})
    assert_same_outcome(results := outcome(compiled, got), outcome(function, want))
    assert results[0][1] is got[1]
    assert got[1]._version > version
    for tensor, expected in zip(got, want, strict=True):
        assert_same_bits(tensor, expected)


ERRORS = {
    "out overlaps x without being it": lambda x: fusenorm.norm_modulate(x[1:], None, out=x[:-1]),
    "out overlaps itself": lambda x: fusenorm.norm_modulate(x, None, out=x[0].clone().expand_as(x)),
    "scale of shape": lambda x: fusenorm.norm_modulate(x, None, scale=x[0, :3]),
    "gate must be a tensor": lambda x: fusenorm.gated_add(x, x, 2),
    "rounding must be": lambda x: fusenorm.gated_add(x, x, rounding=["once"]),
    "out= cannot be used here": lambda x: fusenorm.gated_add(x, torch.nn.functional.silu(WEIGHT), out=x),
}
WEIGHT = torch.ones(D, device=DEVICE, requires_grad=True)


@pytest.mark.parametrize("message", ERRORS)
def test_errors_still_name_the_operand(message):
    with pytest.raises((RuntimeError, TypeError, ValueError), match=message):
        torch.compile(ERRORS[message], fullgraph=True, dynamic=True, backend="aot_eager")(rand(4, D))
    with Spy(), pytest.raises((TypeError, ValueError), match=message):
        ERRORS[message](rand(4, D))


@pytest.mark.parametrize("make", [torch.nn.RMSNorm, LlamaRMSNorm])
def test_a_module_as_the_norm_follows_its_settings(make):
    def function(x, module):
        return fusenorm.norm_modulate(x, module, scale=x)

    compiled, x = torch.compile(function, fullgraph=True, dynamic=True, backend="eager"), rand(L, D)
    for eps in (1e-5, 0.5):
        module = make(D, eps=eps).to(DEVICE, BF16).requires_grad_(False)
        assert_same_outcome(outcome(compiled, [x, module]), outcome(function, [x, module]))


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = torch.nn.LayerNorm(D, device=DEVICE, dtype=BF16).requires_grad_(False)

    def forward(self, h, x):
        y, h = fusenorm.add_norm_modulate(h, x, self.norm, gate=x[0])
        return fusenorm.gated_add(h, y, out=h)


@pytest.mark.parametrize("strict", [False, True] if GPU else [False])
def test_an_exported_program_saves_and_loads(strict):
    block, file, length = Block(), io.BytesIO(), torch.export.Dim("length")
    program = torch.export.export(block, (rand(4, D), rand(4, D)), dynamic_shapes=[{0: length}] * 2, strict=strict)
    assert [node.target for node in program.graph.nodes if "fusenorm" in str(node.target)] == [COMPUTE, COMPUTE_INTO]
    torch.export.save(program, file)
    file.seek(0)
    inputs = [rand(L, D), rand(L, D)]
    for each in (torch.export.load(file), program.run_decompositions()):
        assert_same_outcome(outcome(each.module(), inputs), outcome(block, inputs))


def test_the_stored_format():
    """Exported programs hold these schemas and texts, and need them for good."""
    assert str(COMPUTE._schema) == "fusenorm::compute(str call, Tensor[] inputs) -> Tensor[]"
    assert (
        str(COMPUTE_INTO._schema) == "fusenorm::compute_into(str call, Tensor[] inputs, Tensor(a!)[] outputs) -> Tensor"
    )
    norm = "norm=(Norm, '{}', 1e-06, False, False, None, False)"
    texts = {
        "row": "row(residual, x, gate, weight, scale, scale_term, shift, op='add_norm_modulate',"
        f" {norm.format('layer')}, rounding='eager', scale_offset=1.0, dtype=bfloat16, plain_gate=False)",
        "indexed": f"row(x, scale, indices, op='norm_modulate', {norm.format('rms_unfused')}, rounding='eager',"
        " scale_offset=0.5, dtype=None, plain_gate=False, autocast=bfloat16)",
        "rope": f"rope(x, cos, sin, weight, op='norm_rope', {norm.format('rms')}, interleaved=True, across_heads=False,"
        " arithmetic='separate', widened=False, per_channel=False)",
        "weight": "weight(v, g, op='weight_norm', dim=0)",
        "axis rope": "axis_rope(x, cos, sin, op='norm_rope', first_head=0, pad=0, pad_every=0)",
    }
    for name, text in texts.items():
        function, inputs = ALL[name]
        given = inputs(2)
        tensors = [given[i] for i in (0, 1, 2, 5, 3, 4, 2)] if name == "row" else given
        want = outcome(function, given)
        got, ran = outcome(COMPUTE, [text, tensors])
        assert_same_outcome((got[: len(want[0])], ran), want)


@pytest.mark.parametrize(
    "text", ["column(x)", "row(x, novel=1)", "row(y)", "row(x, op=print(1))", "row(", "row(op=os)"]
)
def test_a_text_that_cannot_be_read(text):
    with pytest.raises(ValueError, match="A newer release may have written it"):
        COMPUTE(text, [rand(D)])


def test_every_plain_option_survives_its_text():
    options = {"a": (-0.0, float("-inf"), 1e-45, -3), "b": ((True,), (), None), "c": torch.float16, "d": Norm, "e": "'"}
    assert repr(operator_text.parse(operator_text.text_of("f", ["x"], options))[:]) == repr(("f", ["x"], options))


def test_make_fx_records_the_operator():
    function, inputs = CASES["rope"]
    graph, given = make_fx(function, tracing_mode="symbolic")(*inputs(4)), inputs(L)
    assert_same_outcome(outcome(graph, given), outcome(function, given))


def test_flops_are_counted_around_a_kernel():
    x, w = rand(L, D), rand(D, D)
    with FlopCounterMode(display=False) as counter:
        got = outcome(lambda x: fusenorm.norm_modulate(x @ w, Norm("rms")), [x])
    assert counter.get_total_flops() == 2 * L * D * D
    assert_same_outcome(got, outcome(fusenorm.norm_modulate, [x @ w, Norm("rms")]))


@pytest.mark.parametrize("saved", [False, True])
def test_selective_checkpointing(saved):
    function, inputs = CASES["row"]
    context, given = partial(checkpoint.create_selective_checkpoint_contexts, [COMPUTE] * saved), inputs(L)
    got, ran = outcome(partial(checkpoint.checkpoint, function, use_reentrant=False, context_fn=context), given, True)
    want = outcome(function, given, backward=True)
    assert_same_outcome((got, ran[not saved :]), want)


def test_the_switch_and_transforms_keep_the_reference_under_torch_compile(monkeypatch):
    graphs, x, norm = [], rand(2, L, D, dtype=FP32), affine("rms_unfused", D, FP32)

    def function(x):
        return fusenorm.norm_modulate(x, norm)

    def compiled(function):
        return torch.compile(function, fullgraph=True, backend=lambda graph, _: graphs.append(graph.code) or graph)

    switched = compiled(function)
    for value in ("0", "1"):
        monkeypatch.setenv("FUSENORM_DISABLE", value)
        with cuda_arithmetic():
            assert_same_bits(function(x), reference.norm_modulate(x, norm))
        torch.testing.assert_close(switched(x), function(x))
    monkeypatch.delenv("FUSENORM_DISABLE")
    torch.testing.assert_close(compiled(torch.vmap(function))(x), function(x))
    assert ["fusenorm" in code for code in graphs] == [True, False, False]


def test_the_switch_reaches_a_graph_that_holds_the_operator(monkeypatch):
    graph = make_fx(lambda x: fusenorm.gated_add(x, x))(x := rand(D))
    monkeypatch.setenv("FUSENORM_DISABLE", "1")
    assert_same_outcome(outcome(graph, [x]), ([x + x], [("gated_add", "torch")]), "torch")
