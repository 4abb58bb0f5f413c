"""Compiling a described graph into a file, and loading that. The first is a worker's job.

The worker must not start a CUDA context, which would take half a gigabyte of the GPU. So its tensors are fake, it is
told the verdicts of the self-checks, and it leaves its kernels unloaded.
"""

from __future__ import annotations

import contextlib
import functools
import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch._dynamo import config as dynamo_config
from torch._dynamo.aot_compile_types import BundledAOTAutogradSerializableCallable as Bundled
from torch._functorch import config as autograd_config
from torch._guards import TracingContext, tracing
from torch._inductor import config
from torch._inductor.codecache import write_atomic
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch._subclasses import fake_tensor
from torch.fx.experimental import proxy_tensor
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP

from ..dispatch.autograd import grad_dtype_of
from ..dispatch.selfcheck import adopt
from ..runtime.replacing import replaced
from ..sites.settings import restored
from . import inductor
from .description import Description
from .passes.verdicts import lacking

_BUNDLING = {"bundled_autograd_cache": True, "enable_autograd_cache": True}
_GUARDING = (
    "__getitem__",
    "__setitem__",
    "__invert__",
    "contiguous",
    "copy_",
)  # each opens a device guard, even on a fake
_IN_ONE_PROCESS = {"compile_threads": 1}  # or Inductor would start a pool of its own


class Code(NamedTuple):
    run: Callable[..., Any]
    is_fused: bool  # it has a kernel that is not PyTorch's
    guards: str | None = None  # on the dynamic sizes, beyond Dynamo's own

    def serves(self, sizes: Sequence[int]) -> bool:
        named = {f"t{n}": size for n, size in enumerate(sizes)}
        return not self.guards or bool(eval(self.guards, dict(SYMPY_INTERP), {"L": named}))


class Lacking(Exception):
    """A file has no code, but the checks whose verdicts that needs. They are the arguments, each with its device."""


def compiled_here(graph: Any, inputs: Sequence[Any]) -> Code:
    with inductor.autograd_settings(), inductor.generated_code() as modules:
        run = inductor.compiled(graph, inputs)
    return Code(run, not modules or any(map(inductor.has_own_kernel, modules)))


def compiled_on_fakes(graph: Any, fakes: Sequence[Any], mode: Any, called: Sequence[Callable[..., Any]] = ()) -> Code:
    """`called` are fusenorm's own functions in the graph, which PyTorch's cache must be told of."""
    known = {f"{function.__module__}.{function.__name__}": inductor.source_hash().hex() for function in called}
    with (
        tracing(TracingContext(mode)),
        torch.set_grad_enabled(torch.is_grad_enabled()),
        config.patch(unsafe_marked_cacheable_functions=config.unsafe_marked_cacheable_functions | known),
        _keeping_grad_dtypes() if any(map(_has_own_grad_dtype, fakes)) else contextlib.nullcontext(),
    ):
        return compiled_here(graph, fakes)


def _has_own_grad_dtype(t: Any) -> bool:
    return isinstance(t, torch.Tensor) and t.requires_grad and grad_dtype_of(t) != t.dtype


@contextlib.contextmanager
def _keeping_grad_dtypes() -> Iterator[None]:
    """PyTorch traces on copies that lack them, and leaves them out of its cache's key."""
    usual = vars(torch)["_mirror_autograd_meta_to"]

    def mirror(source: torch.Tensor, copy: torch.Tensor) -> None:
        if _has_own_grad_dtype(source):
            copy.requires_grad_().grad_dtype = source.grad_dtype
        else:
            usual(source, copy)

    with replaced(torch, "_mirror_autograd_meta_to", mirror), autograd_config.patch(enable_autograd_cache=False):
        yield


def compiled_from(description: Description, sizes: Sequence[int]) -> Code:
    graph, inputs, mode, symbols = description.rebuilt(sizes)
    code = compiled_on_fakes(graph, inputs, mode)
    assert mode.shape_env
    return code._replace(guards=mode.shape_env.produce_guards_expression(symbols) if symbols else None)


def build(description: Description, sizes: Sequence[int], verdicts: Mapping[Any, Any], path: Path) -> None:
    adopt(verdicts)
    lacking.clear()
    content: Any
    try:
        with (
            _without_a_context(),
            restored(description.settings),
            config.patch(_IN_ONE_PROCESS | {"fx_graph_cache": True}),
            autograd_config.patch(_BUNDLING),
            _even_without_a_key(),
        ):
            code = compiled_from(description, sizes)
            content = Bundled.serialize_compile_artifacts(Bundled(code.run)), *code[1:]
    except Exception:
        if not lacking:
            raise
        content = Lacking(*lacking.values())
    write_atomic(str(path), pickle.dumps(content), make_dirs=True)


def _even_without_a_key() -> contextlib.AbstractContextManager[Any]:
    """PyTorch bundles a graph's code on the way into its cache. This has it do so for a graph that it cannot cache."""
    if hasattr(autograd_config, "bypass_autograd_cache_key"):  # from PyTorch 2.11
        return autograd_config.patch(bypass_autograd_cache_key=True)  # type: ignore[no-any-return]
    return dynamo_config.patch(enable_aot_compile=True)  # type: ignore[no-any-return]


def loaded(path: Path) -> Code:
    if isinstance(content := pickle.loads(path.read_bytes()), Lacking):
        raise content
    bundle, *rest = content
    with config.patch(_IN_ONE_PROCESS):
        return Code(Bundled.deserialize_compile_artifacts(bundle).compiled_fn, *rest)


def _forgetting_the_device(method: Callable[..., Any]) -> Callable[..., Any]:
    """With no context, a device guard notes at its end that the device is still to be set, and the next one sets it.

    That starts a context. Choosing the current device drops the note, and sets nothing.
    """

    @functools.wraps(method)
    def run(*args: Any, **kwargs: Any) -> Any:
        try:
            return method(*args, **kwargs)
        finally:
            torch.accelerator.set_device_index(torch.cuda.current_device())

    return run


@contextlib.contextmanager
def _without_a_context() -> Iterator[None]:
    def nothing(*args: Any, **kwargs: Any) -> None:
        pass

    def as_a_leaf(source: torch.Tensor, copy: torch.Tensor) -> None:
        """PyTorch's gives the copy a node of autograd's, which asks for a stream. No gradient is computed here."""
        if source.requires_grad:
            copy.requires_grad_()

    with (
        replaced(fake_tensor, "init_gpu_context", nothing),
        replaced(fake_tensor.FakeTensorMode, "avoid_device_init", True),
        replaced(torch, "_mirror_autograd_meta_to", as_a_leaf),
        replaced(proxy_tensor, "CONSTANT_NUMEL_LIMIT", -1),  # it would compute with small constants, on their device
        replaced(CachingAutotuner, "_make_launchers", nothing),
        replaced(CachingAutotuner, "_dynamic_scale_rblock", nothing),
        contextlib.ExitStack() as stack,
    ):
        for name in _GUARDING if torch.cuda.is_available() else ():
            stack.enter_context(replaced(torch.Tensor, name, _forgetting_the_device(getattr(torch.Tensor, name))))
        yield
