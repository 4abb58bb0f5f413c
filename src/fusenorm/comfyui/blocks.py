"""The sites of a model's blocks, and a call of the model with them in place.

Compiled code and timings belong to the process, and not to a node. ComfyUI runs a node again whenever a LoRA ahead of
it changes, and another checkpoint of the same architecture can use the same graphs.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

from ..compiler import WORKERS_MODULE
from ..compiler.backend import Backend
from ..compiler.blocks import CompiledBlocks
from ..runtime import waiting, workers
from ..runtime.device import evictable
from ..runtime.private import switched_off
from ..runtime.trace import Tally, record_fallback
from ..sites import slots, timing
from ..sites.choosing import Fastest, Group, Trial, are_idle
from ..sites.idle import NAP
from ..sites.outcomes import History, Outcome
from ..sites.pacing import Pacing
from ..sites.site import Site
from ..sites.way import Declined, Way
from . import arguments, deferring, finding, layers, status
from .overlay import Overlay
from .whole_calls import WholeCalls

REPLACED = "something has replaced its forward"
_MOST_GRAPHS = 32  # for each kind of block. A server sees more kinds of call than Dynamo's 8


class _Kind:
    """Blocks of one class whose weights have the same shapes, in any model. It holds none of them."""

    def __init__(self, block: nn.Module, denoises: bool) -> None:
        self.group, self._denoises = Group(name := type(block).__name__, []), denoises
        is_deferred = not denoises and deferring.is_known(block)
        self._compiled = None if is_deferred else CompiledBlocks(Backend(name), _MOST_GRAPHS)
        self.history = None if self._compiled is None else self._compiled.backend.history

    def way(self, progress: status.Progress) -> Way:
        """For one block. A refused call is kept from the timing, or later workflows would inherit its outcome."""
        ways: dict[str, Way] = {"compiled": self._run_compiled} if self._compiled else {"fused": deferring.run}
        kind_of = timing.kind_of if self._compiled else deferring.kind_of
        fastest = Fastest(self.group, ways, kind_of=kind_of)

        def run(block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], tally: Tally) -> Any:
            if reason := _obstacle() or self._obstacle(block, args, kwargs):
                progress.refusal = reason
                return Declined(reason)
            progress.kinds_of_call.add(kind_of(args, kwargs))
            return fastest(block, args, kwargs, tally)

        return run

    def _obstacle(self, block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
        if self._compiled is None:
            return deferring.obstacle(block, args, kwargs)
        return arguments.PATCHED if self._denoises and arguments.is_patched_inside(args, kwargs) else None

    def _run_compiled(self, block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], tally: Tally) -> Any:
        assert self._compiled
        layers.raise_if_cancelled()
        with layers.traceable(block):
            if not self._denoises:
                return self._compiled(block, args, kwargs, tally)
            with arguments.generalised(args, kwargs) as general:
                return self._compiled(block, *general, tally)


def _obstacle() -> str | None:
    return "gradients are on" if torch.is_grad_enabled() else switched_off() or layers.obstacle()


class _Sites:
    """Of one model, which it does not hold."""

    def __init__(self, model: nn.Module, denoises: bool) -> None:
        self._denoises, self._pacing = denoises, Pacing(False, [])
        self._names = list((finding.of_denoiser if denoises else finding.of_autoencoder)(model))
        self._sites = WeakKeyDictionary[nn.Module, Site]()
        self.progress: dict[_Kind, status.Progress] = {}
        self.whole_calls = defaultdict[Any, WholeCalls](WholeCalls)

    def run(self, model: nn.Module, call: Callable[[], Any], evictable_bytes: int) -> Any:
        for progress in self.progress.values():
            progress.kinds_of_call, progress.refusal = set(), ""
        with Overlay() as overlay:
            for name in self._names:
                try:
                    block = model.get_submodule(name)  # a patcher may have replaced it since
                except AttributeError:
                    continue
                site = self._sites.get(block) or self._new_site(block)
                if slots.is_original(block, block.forward):
                    overlay.put(block, forward=site.forward)
                elif not slots.is_patched(block, block.forward):
                    record_fallback(type(block).__name__, REPLACED)
                    self._progress_of(_shared_kind(block, self._denoises)).refusal = REPLACED
            token = evictable.set(evictable_bytes)
            try:
                return self._pacing.run(call, type(model).__name__, lambda: False)
            finally:
                evictable.reset(token)

    def have_gained(self) -> bool:
        """In the latest call. Each block's stock code must have been timed, or it may not fit."""
        trials = self._trials()
        return bool(trials) and all(trial and trial.choice.gain for trial in trials) and not are_idle(trials)

    def nap(self) -> int:
        """How many calls like the latest may do without sites. They count towards the review of its choices."""
        if not are_idle(trials := self._trials()):
            return 0
        for trial in filter(None, trials):
            trial.calls += NAP * len(self._names)
        return NAP

    def _trials(self) -> list[Trial | None]:
        return [each.group.trials.get(kind) for each in self.progress.values() for kind in each.kinds_of_call]

    def _new_site(self, block: nn.Module) -> Site:
        kind = _shared_kind(block, self._denoises)
        site = self._sites[block] = Site(block, [kind.way(self._progress_of(kind))])
        return site

    def _progress_of(self, kind: _Kind) -> status.Progress:
        if kind not in self.progress:
            self.progress[kind] = status.Progress(kind.history, kind.group)
            if kind.history and not (kind.history.outcomes or waiting.thread.insists or _obstacle()):
                workers.start(len(self.progress), [WORKERS_MODULE])
        return self.progress[kind]


_kinds: dict[Any, _Kind] = {}
_models = WeakKeyDictionary[nn.Module, _Sites]()


def _shared_kind(block: nn.Module, denoises: bool) -> _Kind:
    likeness = type(block), denoises, *[weight.shape for weight in block.parameters()]
    if likeness not in _kinds:
        _kinds[likeness] = _Kind(block, denoises)
    return _kinds[likeness]


def histories() -> list[History]:
    """Of the graphs that the nodes have made in this process."""
    return [kind.history for kind in _kinds.values() if kind.history]


def graphs() -> list[Outcome]:
    return [outcome for history in histories() for outcome in history.outcomes]


def run(
    call: functools.partial[Any], model: nn.Module, display: status.Display, denoises: bool,
    evictable_bytes: Callable[[], int],
) -> Any:  # fmt: skip
    """Make one call of a denoiser or a VAE, in which each block takes its fastest way. Then show how things stand."""
    if model not in _models:
        _models[model] = _Sites(model, denoises)
    sites = _models[model]
    device = (kind := timing.kind_of(call.args, call.keywords))[0]
    is_stock, is_timed = (whole := sites.whole_calls[kind, None if denoises else call.func]).next_call()
    lap = timing.Lap(device) if is_timed and denoises and device and timing.can_time(device) else None
    with waiting.noted() as notes:
        result = call() if is_stock else sites.run(model, call, evictable_bytes())
    if lap is not None:
        lap.end()
    if not is_stock:
        whole.text = status.text(list(sites.progress.values()))
    if not is_stock and (notes[0] & ~waiting.AGAIN or not sites.have_gained()):
        whole.start_again(0 if notes[0] or not device else sites.nap())
    elif lap is not None and not notes[0]:
        whole.ran(lap)
        waiting.note(waiting.TIMED)
    display.show(type(model).__name__, whole.text)
    return result
