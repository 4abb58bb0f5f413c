"""Running replays in tests.

With a GPU they are real. Without, a graph is a list of ATen's calls, which a replay makes again on the same memory.
"""

import contextlib
from unittest import mock

import torch
from programs import assert_same
from support import GPU
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import fusenorm
from fusenorm.compiler.blocks import CompiledBlocks
from fusenorm.replay import arena, recording
from fusenorm.replay.operators import _written_by
from fusenorm.replay.way import REPLAYED, REPLAYED_STOCK
from fusenorm.runtime.layout import allocate
from fusenorm.sites.memory import Saved
from fusenorm.sites.way import Declined

UNTIL_REPLAYED = 12  # calls, with room for the outer modules to be refused first


class _Graph(TorchDispatchMode):
    def __init__(self, made):
        super().__init__()
        self._calls, self._made = [], made
        self.__enter__()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        saved = Saved()  # a recording runs nothing
        for t in _written_by(func, args, kwargs or {}):
            if t.untyped_storage().data_ptr() not in self._made:
                saved.copy(t)
        result = func(*args, **(kwargs or {}))
        saved.restore()
        given = {t.untyped_storage().data_ptr() for t in _tensors((args, kwargs))}
        new = [t if t.untyped_storage().data_ptr() not in given else None for t in _tensors(result)]
        self._made.update(t.untyped_storage().data_ptr() for t in new if t is not None)
        if func._schema.is_mutable or any(t is not None for t in new):
            self._calls.append((func, *tree_map_only(torch.Tensor, lambda t: t.data, (args, kwargs or {})), new))
        return result

    def end(self):
        self.__exit__(None, None, None)

    def replay(self):
        for func, args, kwargs, new in self._calls:
            for kept, t in zip(new, _tensors(func(*args, **kwargs)), strict=True):
                if kept is not None:
                    kept.untyped_storage().copy_(t.untyped_storage())


def _tensors(values):
    return [t for t in tree_leaves(values) if isinstance(t, torch.Tensor)]


class _Arena:
    device, generation = torch.device("cpu"), 0

    def hold(self):
        return self.generation

    def let_go(self):
        pass

    def recording(self):
        self._made = set()
        return contextlib.nullcontext()

    def begin(self):
        return _Graph(self._made)

    def borrowed(self, t):
        return t.detach()


def _zeros(layout, device):
    """What a recording reads must be a valid index."""
    (t := allocate(layout, device)).untyped_storage().fill_(0)
    return t


@contextlib.contextmanager
def replays(compiles=False):
    """Without `compiles`, blocks keep their stock code, which makes a test much quicker."""
    with contextlib.ExitStack() as stack:
        if not compiles:
            stack.enter_context(mock.patch.object(CompiledBlocks, "__call__", lambda *call: Declined("")))
        if not GPU:
            stack.enter_context(mock.patch.object(arena, "serves", lambda device: True))
            stack.enter_context(mock.patch.object(arena, "arena_for", {_Arena.device: _Arena()}.get))
            stack.enter_context(mock.patch.object(recording, "allocate", _zeros))
        yield


def count(calls):
    return calls.count(REPLAYED) + calls.count(REPLAYED_STOCK)


def as_stock(program, compiles=False, **options):
    """Assert that `program(use)` gives the same with replays as stock. Returns their number, and the refusals."""
    reports = []

    def compiled(model):
        reports.append(fusenorm.compile(model, **{"cuda_graphs": True, "wait": True} | options))
        return model

    def run(use):
        torch.manual_seed(0)
        with torch.no_grad():
            return program(use)

    want = run(lambda model: model)
    with replays(compiles), fusenorm.trace() as calls:
        got = run(compiled)
    assert_same(got, want)
    choices = [choice for report in reports for choice in report.choices]
    return count(calls), {choice.name: choice.reason for choice in choices if choice.way == "no replay"}
