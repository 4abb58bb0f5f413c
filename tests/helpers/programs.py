"""Small programs that are run twice, stock and compiled, as users run them: their first calls are the checks."""

import contextlib
import random
from collections import Counter
from typing import NamedTuple

import torch
from compiling import back_end
from support import DEVICE, GPU, assert_same_bits
from torch import nn
from torch.utils._pytree import tree_flatten

import fusenorm
from fusenorm.compiler.autograd.uses import UNWATCHED
from fusenorm.compiler.graph import UNFUSED
from fusenorm.compiler.tracing.checkpoints import STOCK_FORWARD
from fusenorm.sites.schedule import CHECKING

WARM_UP = 4  # calls, after which compiled code has run
WAITING = {UNWATCHED, STOCK_FORWARD}  # the reasons of a first step


class Block(nn.Module):
    """Its forward is `steps(block, *arguments)`."""

    def __init__(self, steps, dtype=torch.float32, **parts):
        super().__init__()
        self.steps, self.linear = steps, nn.Linear(8, 8)
        for name, part in parts.items():
            (self.register_buffer if type(part) is torch.Tensor else self.__setattr__)(name, part)
        self.to(DEVICE, dtype)

    def forward(self, *arguments):
        return self.steps(self, *arguments)


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.linear = nn.LayerNorm(8), nn.Linear(8, 8)

    def forward(self, x):
        return x + self.linear(self.norm(x))


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, g):
        return 3 * ctx.saved_tensors[0] ** 2 * g


def two_layers():
    return Block(lambda block, x: block.second(block.linear(x).sin()) + x, second=nn.Linear(8, 8))


@contextlib.contextmanager
def one_thread():
    """For backwards. As a decorator, PyTorch's own would hold from the import on."""
    with torch.autograd.set_multithreading_enabled(False):
        yield


def called(block, x):
    return block(x)


def added_in_place(block, x):
    x += block(x)
    return x


def randn(*shape):
    return torch.randn(shape, device=DEVICE)


def warmed(model, *arguments):
    return [model(*arguments) for _ in range(WARM_UP)]


class Ran(NamedTuple):
    """What happened in the compiled run."""

    compiled: int  # calls of compiled code
    checks: int
    reasons: Counter  # of the other calls of stock code
    reports: list

    @property
    def graphs(self):
        return [graph for report in self.reports for graph in report.graphs]

    @property
    def states(self):
        return {graph.state for graph in self.graphs}

    def assert_all_compiled(self):
        assert self.compiled and not self.reasons and self.states <= {"equal"}, self


def assert_compiled_once_watched(ran):
    assert ran.compiled and ran.states == {"equal"} and ran.reasons.keys() <= WAITING, ran


def what_ran(calls, reports=()):
    own = [call for call in calls if call.op in ("graph", "Block")]
    stock = Counter(call.reason for call in own if call.path == "torch" and call not in (UNFUSED, CHECKING))
    return Ran(sum(call.path == "kernel" or call == UNFUSED for call in own), own.count(CHECKING), stock, list(reports))


def graph_paths(calls):
    """Compiled code counts as "kernel" here, also if all its kernels are PyTorch's."""
    return {"kernel" if call == UNFUSED else call.path for call in calls if call.op != "chain"}


def assert_same(got, want):
    (got, structure), (want, wanted_structure) = tree_flatten(got), tree_flatten(want)
    assert structure == wanted_structure
    for a, b in zip(got, want, strict=True):
        if isinstance(b, torch.Tensor):
            assert_same_bits(a.detach(), b.detach())
        else:
            assert a == b


def as_stock(program, real=GPU, grad=False, **options):
    """Assert that `program(use)` gives the same whether or not `use` compiles the model that it is given."""
    reports = []

    def compiled(model):
        reports.append(fusenorm.compile(model, **options))
        return model

    def run(use):
        torch.manual_seed(0)
        random.seed(0)
        with torch.set_grad_enabled(grad):
            return program(use)

    want = run(lambda model: model)
    with back_end(real, emulated=False, stock_first=True), fusenorm.trace() as calls:
        got = run(compiled)
    assert_same(got, want)
    return what_ran(calls, reports)


def training(program, **options):
    return as_stock(program, grad=True, wait=True, **options)
