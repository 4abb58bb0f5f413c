"""Reading a graph that Dynamo has traced."""

from __future__ import annotations

import contextlib
import copy
import operator
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch._dispatch.python import enable_python_dispatcher
from torch._ops import OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import maybe_get_fake_mode
from torch.fx import GraphModule, Interpreter, Node
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ...dispatch.autograd import grad_dtype_of, new_leaf
from ...dispatch.sharded import has_dtensor
from ...runtime.generators import draws
from ..passes.nodes import symbolic

_RESHAPES = ("view", "reshape", "view_as", "reshape_as", "unflatten", torch.reshape)
_KNOWN_NAMESPACES = ("aten", "prims", "fusenorm")
_CHECKED_ON_GPUS = re.compile("linalg|cholesky|inverse|svd|solve|lu_|histc")


class Line(NamedTuple):
    file: str
    number: int
    function: str

    def __str__(self) -> str:
        return f"{self.file}:{self.number}"


class Effects(NamedTuple):
    """What a graph does besides giving its outputs."""

    written: list[int]  # the positions of the inputs that it writes to
    drawn_on: list[torch.device]  # where it draws random numbers


def all_nodes(graph: GraphModule) -> Iterator[Node]:
    """Also those inside a checkpoint, an autograd function and the like."""
    return (node for part in graph.modules() if isinstance(part, GraphModule) for node in part.graph.nodes)


def stack_of(node: Node) -> list[Line]:
    """The lines of the user's code that made it, from the outermost on."""
    found = re.findall(r'File "(.*)", line (\d+), in (\S+)', node.meta.get("stack_trace") or "")
    return [Line(file, int(number), function) for file, number, function in found]


def example(node: Node) -> Any:
    """The fake value that Dynamo traced with."""
    return node.meta.get("example_value")


def inputs_of(graph: GraphModule) -> list[Node]:
    return [node for node in graph.graph.nodes if node.op == "placeholder"]


def name_of_input(node: Node) -> str:
    return str(node.target).lower().removeprefix("l_").replace("_modules_", ".").replace("_parameters_", ".").strip("_")


def copy_of(graph: GraphModule) -> GraphModule:
    """For the compiler. A fake view to a batch of one may look channels-last, where the real one does not.

    That is told by the batch's stride, and `unsqueeze` gives the real view's.
    """
    nodes = copy.deepcopy(graph.graph)
    for node in list(nodes.nodes):
        y = example(node) if node.op != "placeholder" and node.target in _RESHAPES else None
        if isinstance(y, Tensor) and y.ndim in (4, 5) and symbolic(y.shape[0]) == symbolic(y.stride(1)) == 1:
            with nodes.inserting_before(node.next):
                one = nodes.call_method("squeeze", (node, 0))
                batch = nodes.call_method("unsqueeze", (one, 0))
            node.replace_all_uses_with(batch, lambda user, one=one: user is not one)
    for node in list(nodes.nodes):
        if (i := _laid_out_anew(node)) is not None:
            with nodes.inserting_before(node):
                node.update_arg(i, nodes.call_method("contiguous", node.args[i : i + 1]))
    return GraphModule(graph, nodes)


def _laid_out_anew(node: Node) -> int | None:
    """The position of an operand whose layout the fake result follows, where the real one is contiguous."""
    tensors = [i for i, x in enumerate(node.args) if isinstance(x, Node) and isinstance(example(x), Tensor)]
    if node.target is torch.pixel_unshuffle and tensors and not example(node).is_cpu:
        return 0
    return 1 if node.target in (operator.pow, torch.pow) and tensors == [1] else None


def as_reference(graph: GraphModule) -> GraphModule:
    """For running eagerly. A traced checkpoint would not rewind the generators, so its body is simply called."""
    nodes, checkpoint = copy.deepcopy(graph.graph), torch.ops.higher_order.tag_activation_checkpoint
    for node in nodes.find_nodes(op="call_function", target=checkpoint):
        node.target, node.kwargs = _call, {}
    return GraphModule(graph, nodes)


def run_unwinding(graph: GraphModule, *inputs: Any) -> Any:
    return _Unwinding(graph).run(*inputs)


class _Unwinding(Interpreter):
    """A graph has nodes that enter and leave a `with`, but no `finally`. So after an error, those are still run."""

    def run_node(self, n: Node) -> Any:
        try:
            return super().run_node(n)
        except Exception:
            self.extra_traceback, later = False, n
            while (later := later.next).op not in ("output", "root"):
                if later.op == "call_function" and not _has_tensor(later, *later.all_input_nodes):
                    with contextlib.suppress(Exception):
                        self.env[later] = super().run_node(later)
            raise


def _has_tensor(*nodes: Node) -> bool:
    return any(isinstance(t, Tensor) for node in nodes for t in tree_leaves(example(node)))


def _call(body: GraphModule, *args: Any) -> Any:
    return as_reference(body)(*args)


def fake_mode_of(graph: GraphModule) -> Any:
    return next(mode for node in graph.graph.nodes if (mode := maybe_get_fake_mode(example(node))))


@contextlib.contextmanager
def on_fakes(graph: GraphModule) -> Iterator[None]:
    mode = fake_mode_of(graph)
    with (
        mode,
        mode.shape_env.ignore_fresh_unbacked_symbols(),
        enable_python_dispatcher(),
        torch.set_grad_enabled(torch.is_grad_enabled()),  # the graph may leave it changed
    ):
        yield


def fakes_for(graph: GraphModule, inputs: Sequence[Any], written: Sequence[int]) -> list[Any]:
    """New ones for its inputs, since tracing wrote to Dynamo's own. Only a weight is a leaf."""
    fakes = list(map(example, inputs_of(graph)))
    with on_fakes(graph), torch.enable_grad():
        for i, real in enumerate(inputs):
            if isinstance(real, Tensor):
                fakes[i] = leaf = new_leaf(fakes[i], grad_dtype_of(real)) if real.requires_grad else fakes[i].detach()
                if real.requires_grad and not isinstance(real, nn.Parameter):
                    fakes[i] = leaf.clone() if i in written else torch.ops.aten.alias(leaf)
    return fakes


def is_plain(t: Tensor) -> bool:
    return type(t) in (Tensor, nn.Parameter) and t.layout == torch.strided


def effects_of(graph: GraphModule) -> Effects:
    """Found by running it again on fakes. Their versions start at 0, unlike those that Dynamo traced with."""
    fakes = list(map(example, inputs_of(graph)))
    try:
        again = Interpreter(as_reference(graph), garbage_collect_values=False)
        with on_fakes(graph), _Draws() as draws:  # type: ignore[no-untyped-call]
            again.run(*[t.data if isinstance(t, Tensor) else t for t in fakes])
    except Exception:  # it takes a gradient, say
        return Effects(_written_among(fakes, map(example, graph.graph.nodes)), list(devices_of(graph)))
    return Effects(_written_among(fakes, again.env.values()), list(devices_of(graph)) if draws.seen else [])


class _Draws(TorchDispatchMode):
    """Notes whether an operator draws random numbers. One of another library's may."""

    seen, supports_higher_order_operators = False, True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not isinstance(func, OpOverload) or func.namespace not in (*_KNOWN_NAMESPACES, "prim"):
            self.seen = True
        else:
            self.seen |= draws(func, args, kwargs or {})
        return func(*args, **kwargs or {})


def may_raise(graph: GraphModule) -> bool:
    """Whether it can fail for its inputs' values. A bad index raises nothing on a GPU, whose use it ends."""
    linear_algebra = any(_CHECKED_ON_GPUS.search(str(node.target)) for node in all_nodes(graph))
    return linear_algebra or bool(foreign_operators(graph)) or any(d.type != "cuda" for d in devices_of(graph))


def communication(graph: GraphModule) -> Line | None:
    """The line of a collective, or of a step on a DTensor, which may need one."""
    for node in all_nodes(graph):
        if node.op.startswith("call") and ("c10d" in str(node.target) or has_dtensor([example(node)])):
            return (stack_of(node) or [Line("an unknown file", 0, "")])[0]
    return None


def foreign_operators(graph: GraphModule) -> set[Any]:
    """Those of other libraries, which may keep a state of their own. Each comes with all its overloads."""
    packets = {getattr(node.target, "overloadpacket", node.target) for node in all_nodes(graph)}
    own = [p for p in packets if isinstance(p, OpOverloadPacket)]
    foreign = [p for p in own if p._qualified_op_name.partition("::")[0] not in _KNOWN_NAMESPACES]
    return {each for packet in foreign for each in (packet, *[getattr(packet, name) for name in packet.overloads()])}


def _written_among(inputs: Sequence[Any], values: Iterable[Any]) -> list[int]:
    """`t.data` has a version of its own, so every value of the graph is looked at."""
    written = {_storage_of(t) for t in values if isinstance(t, Tensor) and not t.is_inference() and t._version}
    return [
        i for i, t in enumerate(inputs) if isinstance(t, Tensor) and (t.is_inference() or _storage_of(t) in written)
    ]


def _storage_of(t: Tensor) -> Any:
    return t.untyped_storage() if t.layout == torch.strided else id(t)


def has_backward(graph: GraphModule, written: Sequence[int]) -> bool:
    """Whether autograd records how it computes a result, or what it writes to an input."""
    inputs = inputs_of(graph)
    ends = [node for node in graph.graph.output_node().all_input_nodes if node not in inputs]
    ends += [inputs[i] for i in written if torch.is_grad_enabled()]
    return any(isinstance(t := example(node), Tensor) and not t.is_leaf for node in ends)


def has_autograd_function(graph: GraphModule) -> bool:
    """Whether Dynamo has traced a `torch.autograd.Function`. Even run eagerly, its second derivative is then wrong."""
    return any(node.target is torch.ops.higher_order.autograd_function_apply for node in all_nodes(graph))


def has_gradient_hook(graph: GraphModule) -> bool:
    """Whether Dynamo has traced a `Tensor.register_hook`. Older releases break the graph there."""
    return any(getattr(node.target, "__name__", None) == "register_hook" for node in all_nodes(graph))


def checkpoints_in(graph: GraphModule) -> list[Node]:
    return [node for node in all_nodes(graph) if node.target is torch.ops.higher_order.tag_activation_checkpoint]


def has_autocast(graph: GraphModule) -> bool:
    """Whether it opens a region of its own."""
    return any(getattr(node.target, "__name__", None) == "_enter_autocast" for node in all_nodes(graph))


def devices_of(graph: GraphModule) -> set[torch.device]:
    tensors = [t for node in graph.graph.nodes if isinstance(t := example(node), Tensor)]
    return {t.device for t in tensors if not t.is_meta}


def resident_inputs(graph: GraphModule) -> list[int]:
    """The positions of the parameters, the buffers, and tensors that their owner has marked as staying in place."""
    return [
        i
        for i, node in enumerate(inputs_of(graph))
        if isinstance(example(node), nn.Parameter) or node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type")
    ]
