"""Examining a call's operators, in an extra run of the stock code whose result is dropped.

A mode can change which kernels PyTorch picks, so this is never the real call. Each operator is examined before it
runs, and what the run writes is put back.
"""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch._C import DispatchKey
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from ..runtime.autocast import is_any_on, keeps_casts
from ..runtime.generators import draws
from ..runtime.layout import Memory, layout_of
from ..sites.memory import Saved, storage_address
from . import pauses
from .calls import Arguments, Copied
from .pauses import Late
from .refusal import Refused

aten = torch.ops.aten
_NAMESPACES = ("aten", "prims", "prim", "fusenorm")
_COPIES = (aten._to_copy.default, aten.copy_.default)
_ASSERTING = re.compile("assert|cross_entropy|loss")
_SIZED_ON_THE_HOST = (aten.index.Tensor, aten.repeat_interleave.Tensor)  # or else the capture itself fails
_KEPT_CAST = "autocast keeps its casts of the weights for later code. It does not if they are frozen, or has no cache"


class Findings(NamedTuple):
    read: list[int]  # the positions of the arguments that some operator is given
    written: list[int]  # the addresses of the state's storages that it writes to
    makers: list[tuple[Any, str]]  # of masks
    masks: list[Late | None]  # what each of their calls gave
    attended: list[tuple[Memory, bool]]  # the layout of each attention's result, and whether it gives weights too
    asserting: list[str]  # the operators that would end the process's use of the GPU if they were given bad values


def examined(
    run: Callable[..., Any], call: Arguments, device: torch.device, resident: set[int], makers: list[tuple[Any, str]]
) -> Findings:
    """`resident` are the addresses of the storages in the state. Raises `Refused`."""
    mode, found, pairs = _Examiner(call, device, resident), Findings([], [], makers, [], [], []), list[Any]()
    meanings: dict[int, Any] = {}  # of the keys' and values' stand-ins, by their ids

    def pause(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The cache is left alone, and the new tokens attend to themselves."""
        if function is pauses.update:
            pairs.append(pair := (Late(args[1]), Late(args[2])))
            meanings.update(zip(map(id, pair), args[1:3], strict=True))
            return pair
        if function is pauses.mask:
            if pairs or mode.written:
                raise Refused("it makes a mask after it has written to something")
            args, kwargs = pauses.substituted({id(copy.values[i]): call.values[i] for i in call.late}, args, kwargs)
            with _disable_current_modes():
                made = function(*args, **kwargs)[0]
            found.masks.append(None if made is None else Late(made))
            return found.masks[-1], None
        args, kwargs = pauses.substituted(meanings, args, kwargs)
        y, weights = function(*args, **kwargs)
        found.attended.append((layout_of(y), weights is not None))
        return y, None if weights is None else Late(weights)

    copy = Copied(call, {i: Late(call.values[i], pause) for i in call.late})
    try:
        with as_recorded(call, pause, makers), mode:
            run(*copy.args, **copy.kwargs)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        raise Refused(f"a trial run raised {type(error).__name__}: {error}") from None
    finally:
        mode.saved.restore()
        found.read.extend(i for i in call.tensors if storage_address(call.values[i]) in mode.read)
        found.written.extend(mode.written)
        found.asserting.extend(mode.asserting)
        pauses.disconnect(copy.values)
    return found


@contextlib.contextmanager
def as_recorded(call: Arguments, pause: pauses.Pause, makers: list[tuple[Any, str]]) -> Iterator[None]:
    with without_kept_casts(), pauses.paused_through(pause, makers) if call.late else contextlib.nullcontext():
        yield


@contextlib.contextmanager
def without_kept_casts() -> Iterator[None]:
    """A recording would read a cast that autocast keeps long after it has been freed. Dynamo guards on this setting."""
    keeps = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(keeps and not is_any_on())
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(keeps)


class _Examiner(TorchDispatchMode):
    def __init__(self, call: Arguments, device: torch.device, resident: set[int]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._device, self._resident, self._made = device, resident, set[int]()
        self._given = {storage_address(call.values[i]) for i in call.tensors}
        self.read, self.written, self.saved = set[int](), set[int](), Saved()
        self.asserting, self._keeps_casts = set[str](), keeps_casts()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(cls is not Tensor and cls is not nn.Parameter for cls in types):
            return NotImplemented  # the subclass makes calls on plain tensors, which come here
        if not isinstance(func, OpOverload) or func.namespace not in _NAMESPACES:
            raise Refused(f"it calls {func}, which may keep a state of its own")
        if _is_composite(func):  # as seen in inference mode
            with self:
                return func._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        given = _tensors_in(*args, *kwargs.values())
        if func is aten.lift_fresh.default and given[0].device != self._device:
            self._made.add(storage_address(given[0]))
        self._examine(func, given, args, kwargs)
        result = func(*args, **kwargs)
        made = _tensors_in(result)
        if func in _COPIES and made[0].device != given[-1].device:
            raise Refused(f"it copies a tensor from {given[-1].device} to {made[0].device}")
        self._made.update({*map(storage_address, made)} - self._resident - self._given)
        return result

    def _examine(self, func: Any, given: list[Tensor], args: Any, kwargs: dict[str, Any]) -> None:
        on_gpu = any(t.device == self._device for t in given)
        if torch.is_grad_enabled() and any(t.requires_grad for t in given):
            raise Refused("it needs a gradient")
        if self._keeps_casts and func is aten._to_copy.default and _is_trained_in_fp32(given[0]):
            raise Refused(_KEPT_CAST)
        if draws(func, args, kwargs):
            raise Refused("it draws random numbers")
        sized = torch.Tag.dynamic_output_shape in func.tags
        sized = sized and (func not in _SIZED_ON_THE_HOST or any(t.dtype == torch.bool for t in given[1:]))
        if on_gpu and (sized or torch.Tag.data_dependent_output in func.tags):
            raise Refused(f"its Python reads a tensor's values, through {func.__name__}")
        for t in given:
            if t.device != self._device and (
                storage_address(t) not in self._made or not t.is_cpu or (on_gpu and t.ndim)
            ):
                raise Refused(f"it uses a tensor on {t.device}")
            if (address := storage_address(t)) in self._given:
                self.read.add(address)
            elif address and address not in self._made and address not in self._resident:
                raise Refused("it uses a tensor that is made from Python's data, or is kept where it cannot be watched")
        if on_gpu and _may_assert(func, given):
            self.asserting.add(func.__name__)
        for t in _written_by(func, args, kwargs):
            if (address := storage_address(t)) in self._given and address:
                raise Refused("it writes to an argument")
            if address in self._resident:
                self.written.add(address)
                self.saved.copy(t)


def _is_trained_in_fp32(t: Tensor) -> bool:
    return t.requires_grad and t.is_leaf and t.dtype == torch.float32


def _may_assert(func: OpOverload, given: list[Tensor]) -> bool:
    """Integers may be indices, unless they are only moved or computed with."""
    is_plain = func.is_view or torch.Tag.pointwise in func.tags or func in (*_COPIES, aten.cat.default)
    has_integers = not all(t.is_floating_point() or t.is_complex() or t.dtype == torch.bool for t in given)
    return (has_integers and not is_plain) or bool(_ASSERTING.search(func.__name__))


@functools.cache
def _is_composite(func: OpOverload) -> bool:
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    return func.namespace == "aten" and has_kernel(func.name(), DispatchKey.CompositeImplicitAutograd)


def _written_by(func: Any, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    """A batch norm in training writes to its statistics without saying so."""
    if not func._schema.is_mutable and "batch_norm" not in func.__name__:
        return []
    named = dict(zip((a.name for a in func._schema.arguments), args, strict=False)) | kwargs
    written = [a.name for a in func._schema.arguments if a.alias_info is not None and a.alias_info.is_write]
    return _tensors_in(*map(named.get, written + ["running_mean", "running_var"] * bool(named.get("training"))))


def _tensors_in(*values: Any) -> list[Tensor]:
    flat = [x for value in values for x in (tree_leaves(value) if isinstance(value, (list, tuple)) else (value,))]
    return [t for t in flat if isinstance(t, Tensor)]
