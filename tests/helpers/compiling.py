"""Running the back end in tests.

With a GPU it is the real one. Without, a graph goes through the passes and is then interpreted, with the kernels on
Triton's interpreter, and both it and the eager graph have CUDA's arithmetic.
"""

import contextlib
import functools
from unittest import mock

import numpy as np
import torch
import written_operators
import written_orders as written
from support import GPU, assert_same_bits
from torch._dynamo.backends.common import aot_autograd
from torch._guards import TracingContext, detect_fake_mode
from torch._inductor.fx_passes.post_grad import view_to_reshape
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

import fusenorm
from fusenorm.compiler import graph as graph_module
from fusenorm.compiler import inductor
from fusenorm.compiler.autograd.uses import Uses
from fusenorm.compiler.backend import Backend
from fusenorm.compiler.graph import CompiledGraph
from fusenorm.compiler.passes import sequence
from fusenorm.compiler.passes.nodes import eager_arguments, is_view
from fusenorm.compiler.tracing import gate
from fusenorm.ops.convolution import launch
from fusenorm.recognition.blocks import repeated_blocks
from fusenorm.runtime.trace import Call

aten = torch.ops.aten


class AtenOnCuda(TorchDispatchMode):
    """`written_orders.CudaArithmetic` one level down, where a graph's operators are."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        x, array, tensor = args[0] if args else None, written.array, written.tensor
        if not isinstance(x, torch.Tensor) or type(x) not in (torch.Tensor, torch.nn.Parameter) or x.is_meta:
            return result
        if func is aten.mul.Tensor and result.dtype == torch.complex64:
            return result.copy_(written.complex_product(*args))
        if x.dtype not in (torch.bfloat16, torch.float16, torch.float32) or not x.numel():
            return result
        if func is aten.native_layer_norm.default and len(args[1]) == 1 and x.shape[-1] % 4 == 0:
            return written.native_layer_norm(result, *args)
        sums = {aten.mean.dim: written.mean, aten.sum.dim_IntList: written.row_sums}
        if func in sums and x.dtype == torch.float32 and x.stride(-1) == 1 and args[1] in ([-1], [x.ndim - 1]):
            return result.copy_(tensor(sums[func](array(x).reshape(-1, x.shape[-1])), result))
        if (written_out := written_operators.result_of(func, result, *args, **(kwargs or {}))) is not None:
            return written_out
        if func is aten.linalg_vector_norm.default and args[1:3] == (2, [1]) and x.ndim > 3:
            return result.copy_(tensor(np.sqrt(written.channel_sums(x, True)), result))
        if func is aten.mean.dim and args[1] == [1] and x.ndim > 3:
            return result.copy_(
                tensor(written.channel_sums(x) * (np.float32(result.numel()) / np.float32(x.numel())), result)
            )
        if func is aten.native_group_norm.default and x[0, 0].numel() > 1:
            result[0].copy_(written.group_norm(x, args[6], args[1], args[2], args[7]))
        if func is aten.convolution.default:
            return result.copy_(written.convolution(func, *args))
        if func is aten.rsqrt.default or (func is aten.pow.Tensor_Scalar and args[1] == -0.5):
            return result.copy_(tensor(1 / np.sqrt(array(x)), result))
        if func is aten.silu.default:
            return result.copy_(tensor(array(x) / (1 + np.exp(-array(x))), result))
        if func is aten.addcmul.default and not kwargs:
            return result.copy_(tensor(written.fma(array(args[1]), array(args[2]), array(x)), result))
        if func in (aten.add.Tensor, aten.add.Scalar) and isinstance(args[1], float) and not kwargs:
            return result.copy_(x.float() + args[1])
        if func in (aten.sub.Tensor, aten.rsub.Scalar) and isinstance(args[1], float) and not kwargs:
            return result.copy_(func(x.float(), args[1]))
        if func in (aten.div.Tensor, aten.div.Scalar) and not isinstance(args[1], torch.Tensor):
            return result.copy_(x.float() * (1 / args[1]))
        return result


def arithmetic(emulated=True):
    return contextlib.nullcontext() if GPU or not emulated else AtenOnCuda()


@contextlib.contextmanager
def in_blocks(model):
    """Give the model's blocks CUDA's arithmetic, as `back_end` does to graphs."""

    def emulating(block, *args, **kwargs):
        with arithmetic():
            return type(block).forward(block, *args, **kwargs)

    with contextlib.ExitStack() as stack:
        for block in repeated_blocks(model).values() or [model]:
            stack.enter_context(mock.patch.object(block, "forward", functools.partial(emulating, block)))
        yield


class _Interpreter(torch.fx.Interpreter):
    """Gives each operator the strides that Inductor would."""

    def run_node(self, node):
        if node.op not in ("call_function", "output") or is_view(node) or node.target is aten.copy_.default:
            return super().run_node(node)
        args, kwargs = self.fetch_args_kwargs_from_env(node)
        if getattr(node.target, "namespace", None) in ("aten", "fusenorm") or node.op == "output":
            given, structure = torch.utils._pytree.tree_flatten(args)
            fakes = tree_leaves(eager_arguments(node)[0])
            args = torch.utils._pytree.tree_unflatten(list(map(_laid_out, given, fakes)), structure)
        return getattr(self, node.op)(node.target, args, kwargs)


def _laid_out(t, fake):
    if not isinstance(fake, torch.Tensor) or not all(isinstance(n, int) for n in fake.stride()) or 0 in fake.stride():
        return t
    return t if t.stride() == fake.stride() else t.new_empty_strided(t.shape, fake.stride()).copy_(t)


def _without_inductor(graph, inputs):
    def rewritten(module, examples):
        if (context := TracingContext.try_get()) and context.fw_metadata:
            context.fw_metadata.bw_donated_idxs = []  # as `inductor.compiled` does, for `retain_graph=True`
        view_to_reshape(module)
        with detect_fake_mode(examples) or contextlib.nullcontext():
            sequence.rewrite(module.graph)
        module.graph.lint()

        def run(inputs):
            return _Interpreter(module).run(*inputs)

        run._boxed_call = True
        return run

    return aot_autograd(
        fw_compiler=rewritten,
        decompositions=inductor.decompositions(),
        partition_fn=inductor.Partition(),
        keep_inference_input_mutations=True,
    )(graph, inputs)


@contextlib.contextmanager
def back_end(real=GPU, emulated=True, stock_first=False):
    """Yields a list that receives each graph as the passes leave it: its operators' names, in order.

    Users' first calls run the stock code. Without `stock_first`, every graph is checked as one is that ends at a graph
    break, and no backward is waited for. So even a first call gives the compiled code's own results.
    """
    seen, rewrite, call = [], sequence.rewrite, CompiledGraph.__call__

    def noting(graph):
        rewrite(graph)
        seen.append(
            [str(node.target) for node in graph.nodes if hasattr(node.target, "namespace") and not is_view(node)]
        )

    def emulating(self, *inputs):
        with arithmetic(emulated):
            return call(self, *inputs)

    def emulating_python(*args, run=gate._uncompiled):
        with arithmetic(emulated):
            return run(*args)

    torch.compiler.reset()
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(gate, "_uncompiled", torch.compiler.disable(emulating_python)))
        if not stock_first:
            settings = graph_module.Settings
            stack.enter_context(mock.patch.object(graph_module, "Settings", lambda _, *rest: settings(False, *rest)))
            stack.enter_context(mock.patch.object(Uses, "why_stock", lambda uses, inputs: uses.of(inputs).reason))
        stack.enter_context(torch._inductor.config.patch(fx_graph_cache=False))
        stack.enter_context(torch._functorch.config.patch(enable_autograd_cache=False))
        stack.enter_context(mock.patch.object(sequence, "rewrite", noting))
        stack.enter_context(mock.patch.object(CompiledGraph, "__call__", emulating))
        if emulated and not GPU:  # inside an operator, the mode that gives CUDA's arithmetic is off
            like_cudnn = functools.partial(written.convolution, launch.run_cudnn)
            stack.enter_context(mock.patch.object(launch, "run_cudnn", like_cudnn))
        if not real:
            stack.enter_context(mock.patch.object(inductor, "compiled", _without_inductor))
        yield seen
    torch.compiler.reset()


def check_compiled(function, *args, real=GPU, dynamic=False, paths=("kernel",), is_fused=True):
    """Assert that it compiles to eager's bits, and that every operation took the kernel path. Returns the operators."""
    backend = Backend(strict=True)
    with arithmetic("kernel" in paths):
        want = function(*args)
    with back_end(real, "kernel" in paths) as seen, fusenorm.trace() as calls:
        got = torch.compile(function, backend=backend, fullgraph=True, dynamic=dynamic)(*args)
    assert [outcome.state for outcome in backend.outcomes] == ["equal"]
    ends = {True: [Call("graph", "kernel")], False: [graph_module.UNFUSED]}
    assert calls[-1] in ([*ends[True], *ends[False]] if is_fused is None else ends[is_fused or not real]), calls
    assert {call.path for call in calls[:-1]} <= set(paths), calls
    tree_map(assert_same_bits, got, want)
    return seen[0]


def check_gradients(function, *inputs):
    """Compare the compiled backward with eager's. Returns its operators, and the tensors that it saved."""
    inputs, backend = [t.requires_grad_() for t in inputs], Backend(strict=True)
    with arithmetic():
        want = torch.autograd.grad(y := function(*inputs), inputs, seed := torch.randn_like(y))
    with back_end() as graphs:
        compiled = torch.compile(function, backend=backend, dynamic=False)
        for _ in range(2):  # the first backward is watched, and is eager's
            saved = getattr((y := compiled(*inputs)).grad_fn, "saved_tensors", None)
            with arithmetic():
                got = torch.autograd.grad(y, inputs, seed)
    for each in zip(got, want, strict=True):
        assert_same_bits(*each)
    assert saved is not None and [outcome.state for outcome in backend.outcomes] == ["equal"]
    return graphs[1], saved
