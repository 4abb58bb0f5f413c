"""Noticing that a tensor which was saved for a backward has been changed in place, where autograd would not.

A fused call saves its inputs, where eager often saves a cast or a product. So code that is right in eager may change
one of them. Autograd checks for that, but not under a checkpoint, and not for the local part of a DTensor.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from ..runtime.private import checkpointing, saving_hooks, version_of, version_witness

Watch = Callable[[Tensor, Tensor], None]  # takes a DTensor and its local part

_CHANGED = (
    "fusenorm: a tensor of shape {} that is needed for gradient computation has been modified by an inplace "
    "operation. Pass a clone of it, or change it out of place."
)


def save(ctx: Any, tensors: Sequence[Tensor | None]) -> None:
    """`ctx.save_for_backward`. Parameters are not checked, since offloading may refill them between the passes."""
    ctx.save_for_backward(*tensors)
    ctx.versions = checkpointing() and [
        None if t is None or type(t) is nn.Parameter else version_of(t) for t in tensors
    ]


def saved(ctx: Any) -> Sequence[Tensor | None]:
    """`ctx.saved_tensors`. A checkpoint's second pass repeats the first one's writes, and so its versions."""
    tensors: Sequence[Any] = ctx.saved_tensors
    if ctx.versions:
        for t, version in zip(tensors, ctx.versions, strict=True):
            if version is not None:
                _check(t, version, t)
    return tensors


def unseen_by_checkpoint() -> saved_tensors_hooks:
    """Within it, autograd saves and checks tensors as it does outside any checkpoint."""
    return saved_tensors_hooks(_hold, _release)


@contextlib.contextmanager
def watching_wrappers() -> Iterator[Watch]:
    """Yields a function to call afterwards. If the block saved that local part, a write to its DTensor is an error."""
    hooks, in_checkpoint = saving_hooks(), checkpointing()
    if hooks is not None and not in_checkpoint:  # the user's own, which may well keep copies
        yield lambda wrapper, local: None
        return
    hold, release = hooks or (_hold, _release)
    witnesses: dict[int | None, list[tuple[Tensor, int]]] = {}  # by the address of each saved storage

    def pack(t: Tensor) -> Any:
        return hold(t), witnesses.setdefault(_address(t), [])

    def unpack(packed: Any) -> Tensor:
        t: Tensor = release(packed[0])
        for witness, version in packed[1]:
            _check(witness, version, t)
        return t

    def watch(wrapper: Tensor, local: Tensor) -> None:
        if (address := _address(local)) and address in witnesses and not wrapper.is_inference():
            witnesses[address].append((version_witness(wrapper), version_of(wrapper)))

    pack.__module__ = hold.__module__  # by which `checkpointing` knows a checkpoint's hooks
    with saved_tensors_hooks(pack, unpack):
        yield watch


def _address(t: Tensor) -> int | None:
    """None for a tensor with no memory of its own."""
    return (t.untyped_storage().data_ptr() or None) if type(t) in (Tensor, nn.Parameter) else None


def _hold(t: Tensor) -> tuple[Tensor, int]:
    return t.detach(), version_of(t)


def _release(held: tuple[Tensor, int]) -> Tensor:
    _check(*held, held[0])
    return held[0]


def _check(witness: Tensor, version: int, t: Tensor) -> None:
    if version_of(witness) > version:
        raise RuntimeError(_CHANGED.format(list(t.shape)))
