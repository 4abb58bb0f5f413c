"""A replay skips a module's Python. Whatever that Python reads or does, the results are the stock code's."""

import collections
import contextvars
import copy
import dataclasses
import functools
import gc
import importlib
import itertools
import os
import pickle
import random
import threading
import time
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import replaying
import torch
import torch.nn.functional as F
from programs import Block, Layer, assert_same, randn
from replaying import UNTIL_REPLAYED, as_stock
from support import BF16, DEVICE
from torch import nn

import fusenorm
from fusenorm.replay import way
from fusenorm.replay.recording import Recording

pytestmark = pytest.mark.usefixtures("plain_cpu")
FACTOR, SETTINGS, VARIABLE, LOCAL = (
    2.0,
    {"factor": 2.0},
    contextvars.ContextVar("factor", default=2.0),
    threading.local(),
)


class Model(nn.Module):
    """Two blocks, after `steps(model, *arguments)`."""

    shared = 2.0

    def __init__(self, steps=lambda model, x: x, **attributes):
        super().__init__()
        self.steps, self.layers = steps, nn.ModuleList([Layer(), Layer()])
        for name, value in attributes.items():
            (self.register_buffer if type(value) is torch.Tensor else self.__setattr__)(name, value)
        self.to(DEVICE)

    def forward(self, *arguments):
        x = self.steps(self, *arguments)
        for layer in self.layers:
            x = layer(x)
        return x


def repeated(model, *more, calls=UNTIL_REPLAYED):
    return [model(randn(2, 8), *more) for _ in range(calls)]


@pytest.mark.parametrize(
    "mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast(DEVICE, BF16, cache_enabled=False)]
)
def test_one_replay_spans_the_blocks_and_the_code_between_them(mode):
    def program(use):
        model = use(Model(lambda model, x: F.dropout(x.cos(), 0.5, False)))
        with mode():
            return repeated(model)

    assert as_stock(program) == (UNTIL_REPLAYED - 5, {})


def test_under_autocast_only_a_model_whose_casts_are_not_kept_is_replayed():
    def program(use):
        model, found = use(Model().requires_grad_(False)), []
        for trains in (False, True):
            with torch.autocast(DEVICE, BF16):
                found += repeated(model.requires_grad_(trains))
                model.layers[0].linear.weight.data += 1
                found += repeated(model, calls=1)
        return found

    replays, refusals = as_stock(program)
    assert replays == UNTIL_REPLAYED - 4 and "autocast keeps its casts" in refusals["Model"]


@dataclasses.dataclass(slots=True)
class Slotted:
    factor: float = 2.0


def with_a_closure():
    factor = 2.0

    def change(model, patch):
        nonlocal factor
        factor += 1

    return lambda model, x: x * factor, change


def helper(x, factor=2.0):
    return x * factor


def hooked(model, patch):
    model.layers[1].linear.register_forward_hook(lambda module, args, y: y * 3)


def transposed(model, patch):
    weight = model.layers[0].linear.weight
    weight.data = weight.data.T


def unchanged(model, x):
    return x


class Options:
    def __init__(self):
        self.factor = 2.0


options = functools.lru_cache(maxsize=4)(lambda: Options())
CHANGES = {
    "an attribute": (lambda m, x: x * m.factor, lambda m, patch: setattr(m, "factor", 3.0)),
    "the sign of a zero": (lambda m, x: (1 / (x * m.zero)).tanh(), lambda m, patch: setattr(m, "zero", -0.0)),
    "a computed attribute": (lambda m, x: x * getattr(m, "fac" + "tor"[:]), lambda m, patch: setattr(m, "factor", 3.0)),
    "a class's attribute": (lambda m, x: x * m.shared, lambda m, patch: patch.setattr(Model, "shared", 3.0)),
    "a list": (lambda m, x: x * m.factors[0], lambda m, patch: m.factors.insert(0, 3.0)),
    "a nested object": (lambda m, x: x * m.options.factor, lambda m, patch: setattr(m.options, "factor", 3.0)),
    "a slot": (lambda m, x: x * m.slotted.factor, lambda m, patch: setattr(m.slotted, "factor", 3.0)),
    "an order": (lambda m, x: x * next(iter(m.ordered.values())), lambda m, patch: m.ordered.move_to_end("a")),
    "a global": (lambda m, x: x * FACTOR, lambda m, patch: patch.setitem(globals(), "FACTOR", 3.0)),
    "a global dict": (lambda m, x: x * SETTINGS["factor"], lambda m, patch: patch.setitem(SETTINGS, "factor", 3.0)),
    "a cached object": (lambda m, x: x * options().factor, lambda m, patch: patch.setattr(options(), "factor", 3.0)),
    "a dict's key": (lambda m, x: x * min(m.keyed).factor, lambda m, patch: setattr(min(m.keyed), "factor", 3.0)),
    "a closure": with_a_closure,
    "a default": (lambda m, x: helper(x), lambda m, patch: patch.setattr(helper, "__defaults__", (3.0,))),
    "a partial": (lambda m, x: m.scaled(x), lambda m, patch: m.scaled.keywords.update(factor=3.0)),
    "a context variable": (lambda m, x: x * VARIABLE.get(), lambda m, patch: VARIABLE.set(3.0)),
    "a thread's own": (
        lambda m, x: x * getattr(LOCAL, "factor", 2.0), lambda m, patch: patch.setattr(LOCAL, "factor", 3.0, False),
    ),
    "the environment": (
        lambda m, x: x * float(os.environ.get("A_FACTOR", "2")), lambda m, patch: patch.setenv("A_FACTOR", "3"),
    ),
    "one of PyTorch's functions": (lambda m, x: F.silu(x), lambda m, patch: patch.setattr(F, "silu", torch.sin)),
    "a method": (unchanged, lambda m, patch: patch.setattr(Layer, "forward", lambda self, x: self.linear(x))),
    "a function's code": (
        lambda m, x: helper(x), lambda m, patch: patch.setattr(helper, "__code__", (lambda x, factor: -x).__code__),
    ),
    "a hook": (unchanged, hooked),
    "a submodule": (unchanged, lambda m, patch: setattr(m.layers[0], "norm", nn.Tanh())),
    "a weight's values": (unchanged, lambda m, patch: m.layers[0].linear.weight.mul_(2)),
    "a weight": (unchanged, lambda m, patch: setattr(m.layers[0].linear, "weight", nn.Parameter(randn(8, 8)))),
    "a weight's memory": (unchanged, lambda m, patch: setattr(m.layers[0].linear.weight, "data", randn(8, 8))),
    "a weight's strides": (unchanged, transposed),
}  # fmt: skip


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_is_seen_by_the_next_call(name):
    def program(use):
        steps, change = CHANGES[name]() if callable(CHANGES[name]) else CHANGES[name]
        attributes = {"factor": 2.0, "zero": 0.0, "factors": [2.0], "options": types.SimpleNamespace(factor=2.0)}
        attributes |= {"keyed": {Options(): 0}, "slotted": Slotted(), "scaled": functools.partial(helper, factor=2.0)}
        model = use(Model(steps, ordered=collections.OrderedDict(a=2.0, b=3.0), **attributes))
        with pytest.MonkeyPatch.context() as patch:
            before = repeated(model)
            change(model, patch)
            return before, repeated(model)

    replays, refusals = as_stock(lambda use: contextvars.copy_context().run(program, use))
    assert replays >= UNTIL_REPLAYED and not refusals


def test_a_change_that_is_undone_keeps_the_recording():
    def program(use):
        model, results = use(Model(lambda m, x: x * m.scaling["a"], scaling={"a": 2.0})), []
        for _ in range(UNTIL_REPLAYED):
            model.scaling["a"] *= 4
            model.scaling["a"] /= 4
            results.append(model(randn(2, 8)))
        return results

    assert as_stock(program) == (UNTIL_REPLAYED - 5, {})


def counting(model, x):
    model.calls += 1
    return x * model.calls


def keeping(model, x):
    model.kept = None
    model.kept = x * 2
    return x


EFFECTS = {
    "a counter": (counting, "it changes an attribute of Model"),
    "a log": (lambda m, x: m.log.append(x.sum()) or x, "it changes an attribute of Model"),
    "a tensor that it keeps": (keeping, "it changes an attribute of Model"),
    "an iterator": (lambda m, x: x * next(m.numbers), "is a count"),
    "an array": (lambda m, x: x * float(m.array[0]), "is a ndarray"),
    "a clock": (lambda m, x: x * (time.time() > 0), "it calls time"),
    "print": (lambda m, x: print(end="") or x, "it calls print"),
    "Python's random": (lambda m, x: x * (random.random() < 2), "it calls Random.random"),
    "NumPy's random": (lambda m, x: x * float(np.random.rand() < 2), "may draw NumPy's random numbers"),
    "PyTorch's random": (lambda m, x: x + torch.randn_like(x), "it draws random numbers"),
    "a branch on values": (lambda m, x: x * 2 if x.sum() > 0 else x, "reads a tensor's values"),
    "a mask's count": (lambda m, x: x * x[x > 0].mean(), "reads a tensor's values"),
    "a list of values": (lambda m, x: x * x.tolist()[0][0], "it calls Tensor.tolist"),
    "a write to an argument": (lambda m, x: x.mul_(2), "it writes to an argument"),
    "an id": (lambda m, x: x * (id(x) > 0), "it calls id"),
    "a cached tensor": (lambda m, x: x * cached_ones(), "cannot be watched"),
}
cached_ones = functools.lru_cache(maxsize=4)(lambda: torch.ones(8, device=DEVICE))


@pytest.mark.parametrize("name", EFFECTS)
def test_python_that_does_more_is_refused_and_the_blocks_inside_it_are_replayed(name):
    steps, reason = EFFECTS[name]

    def program(use):
        model = use(Model(steps, calls=0, log=[], kept=None, numbers=itertools.count(), array=np.ones(1)))
        return repeated(model, calls=2 * UNTIL_REPLAYED), model.calls, model.log, model.kept, randn(1)

    replays, refusals = as_stock(program)
    assert list(refusals) == ["Model"] and reason in refusals["Model"] and replays >= UNTIL_REPLAYED


@pytest.mark.parametrize("where", ["attribute", "class", "list", "closure", "weight"])
def test_an_extra_run_that_is_cut_short_leaves_nothing_changed(where):
    def program(use):
        factor = 1.0

        def scale(model, by):
            nonlocal factor
            weight = model.layers[0].linear.weight
            model.factor *= by if where == "attribute" else 1
            Model.shared *= by if where == "class" else 1
            model.factors[0] *= by if where == "list" else 1
            factor *= by if where == "closure" else 1
            weight.data = weight.data.T if where == "weight" else weight.data

        def steps(model, x):
            scale(model, 2)
            x = x * x.sum().item() * model.factor * model.shared * model.factors[0] * factor
            scale(model, 0.5)
            return x

        return repeated(use(Model(steps, factor=1.0, factors=[1.0])), calls=2 * UNTIL_REPLAYED)

    assert "reads a tensor's values" in as_stock(program)[1]["Model"]


def test_a_hook_that_collects_results_sees_every_call():
    def program(use):
        model, seen = use(Model()), {}
        repeated(model)
        model.layers[0].linear.register_forward_hook(lambda module, args, y: seen.update(y=y))
        return [(model(randn(2, 8)), seen.pop("y")) for _ in range(2 * UNTIL_REPLAYED)]

    replays, refusals = as_stock(program)
    assert replays > UNTIL_REPLAYED and set(refusals) == {"Model", "Layer"}


def test_writes_to_buffers_are_made_once_for_each_call():
    def steps(model, x):
        model.calls += 1
        return model.batch_norm(x) * model.calls

    def program(use):
        model = use(Model(steps, calls=torch.zeros(()), batch_norm=nn.BatchNorm1d(8)))
        return repeated(model, calls=24), model.state_dict()

    replays, refusals = as_stock(program)
    assert replays >= 16 and not refusals


def test_results_keep_their_structure_strides_and_aliases():
    def steps(block, x, y):
        z = block.linear(x + y)
        return {"all": z, "part": z[1:, ::2].T, "again": [z, x, None, 3]}

    def program(use):
        model, results = use(Block(steps)), []
        for _ in range(UNTIL_REPLAYED):
            got = model(x := randn(8, 4).T, randn(9)[1:].expand(4, 8))
            got["all"].add_(1)
            results.append((got, got["part"].stride(), got["again"][0] is got["all"], got["again"][1] is x))
        return results

    assert as_stock(program) == (UNTIL_REPLAYED - 5, {})


def test_a_list_among_the_arguments_is_filled_as_the_stock_code_fills_it():
    def steps(block, x, cache, at):
        y, cache[at[0]] = block.linear(x + cache[at[0]]), x * 2
        at[0] += 1
        return y

    def program(use):
        model, cache = use(Block(steps)), [randn(2, 8), other := randn(2, 8)]
        return [(model(randn(2, 8), cache, at := [0]), at, cache[0], cache[1] is other) for _ in range(UNTIL_REPLAYED)]

    assert as_stock(program) == (UNTIL_REPLAYED - 5, {})


def test_a_number_that_is_new_on_every_call_leaves_the_replay_to_the_blocks():
    def program(use):
        model = use(Model(lambda model, x, t: x * t))
        return [model(randn(2, 8), step / 7) for step in range(2 * UNTIL_REPLAYED)]

    assert as_stock(program)[0] >= UNTIL_REPLAYED


@pytest.mark.timed
def test_calls_that_never_repay_a_recording_stop_being_recorded(monkeypatch):
    recordings, record = [], Recording.__init__
    monkeypatch.setattr(Recording, "__init__", lambda *args: recordings.append(record(*args)))
    monkeypatch.setattr(way.Replay, "_is_worth_trying", lambda self, kind: True)

    def program(use):
        model = use(Block(lambda block, x: block.linear(x)))
        return [model(randn(rows, 8)) for rows in range(1, 100) for _ in range(5)]

    as_stock(program, cuda_graphs=None)
    assert 0 < len(recordings) < 10


def test_an_attribute_that_is_new_on_every_call_leaves_the_replay_to_the_blocks():
    def program(use):
        model = use(Model(lambda model, x: x * model.step))
        return [model(randn(2, 8)) for model.step in range(2 * UNTIL_REPLAYED)]

    replays, refusals = as_stock(program)
    assert replays >= UNTIL_REPLAYED and refusals == {"Model": "an attribute of Model changes between its calls"}


def test_a_slice_of_a_module_list_is_no_change_while_dynamo_is_in_use():
    def program(use):
        model, compiled = use(Model(lambda model, x: model.layers[:1][0](x))), torch.compile(torch.sin, backend="eager")
        return [compiled(model(randn(2, 8))) for _ in range(UNTIL_REPLAYED)]

    assert as_stock(program) == (UNTIL_REPLAYED - 5, {})


def test_a_replay_that_differs_is_dropped(monkeypatch):
    run = Recording.run
    monkeypatch.setattr(Recording, "run", lambda *args: (run(*args)[0] + 1, ()))
    replays, refusals = as_stock(lambda use: repeated(use(Block(lambda block, x: block.linear(x)))))
    assert not replays and "did not have the stock code's bits" in refusals["Block"]


def test_a_call_that_needs_a_gradient_is_not_replayed():
    def program(use):
        repeated(model := use(Model()))
        with torch.enable_grad():
            return [torch.autograd.grad(y.sum(), model.layers[0].linear.weight) for y in repeated(model)]

    assert as_stock(program)[0] == UNTIL_REPLAYED - 5


def test_a_frozen_model_is_replayed_with_gradients_on_until_a_weight_is_thawed():
    def program(use):
        model = use(Model().requires_grad_(False))
        with torch.enable_grad():
            before, weight = repeated(model), model.layers[0].linear.weight.requires_grad_()
            return before, [torch.autograd.grad(y.sum(), weight) for y in repeated(model)]

    assert as_stock(program)[0] >= UNTIL_REPLAYED - 5


def test_a_vector_that_a_hook_adds_to_a_frozen_model_is_trained():
    def program(use):
        model, vector = use(Model().requires_grad_(False)), randn(8).requires_grad_()
        model.layers[1].linear.register_forward_hook(lambda module, args, y: y + vector)
        with torch.enable_grad():
            return [torch.autograd.grad(y.sum(), vector) for y in repeated(model, calls=2 * UNTIL_REPLAYED)]

    replays, refusals = as_stock(program)
    assert replays and refusals == {"Model": "it needs a gradient", "Layer": "it needs a gradient"}


def test_a_cache_that_knows_an_argument_by_its_identity():
    def steps(block, x, text):
        if text is not block.text:
            block.text, block.projected = text, block.linear(text)
        return x + block.projected

    def program(use):
        model = use(Block(steps, text=None))
        return [repeated(model, text) for text in (randn(8), randn(8))]

    assert as_stock(program) == (0, {"Block": "it keeps an argument"})


def test_a_result_with_an_attribute_of_its_own():
    def steps(block, x):
        result = collections.OrderedDict(y=block.linear(x))
        result.note = x * 2
        return result

    replays, refusals = as_stock(lambda use: [result.note for result in repeated(use(Block(steps)))])
    assert not replays and "adds an attribute" in refusals["Block"]


def test_a_relative_import_inside_a_function(tmp_path, monkeypatch):
    (package := tmp_path / "a_users_package").mkdir()
    (package / "settings.py").write_text("FACTOR = 2.0")
    (package / "model.py").write_text("def steps(block, x):\n    from .settings import FACTOR\n    return x * FACTOR")
    monkeypatch.syspath_prepend(tmp_path)
    code, settings = (importlib.import_module(f"a_users_package.{name}") for name in ("model", "settings"))

    def program(use):
        model = use(Model(code.steps))
        return [repeated(model) for settings.FACTOR in (2.0, 3.0)]

    assert as_stock(program)[0] >= UNTIL_REPLAYED


def test_a_hook_that_is_removed_is_freed():
    def program(use):
        model, held = use(Model()), randn(8)
        alive = weakref.ref(held)
        with model.layers[0].linear.register_forward_hook(lambda module, args, y, held=held: y + held):
            results = repeated(model)
        del held
        return results, alive() is None

    assert as_stock(program)[0]


HOLDERS = {
    "list": (lambda t: [t], lambda held: held[0]),
    "tuple": (lambda t: (1, t), lambda held: held[1]),
    "dict": (lambda t: {"key": t}, lambda held: held["key"]),
    "nested": (lambda t: collections.OrderedDict(key=[(t,)]), lambda held: held["key"][0][0]),
    "object in a deque": (lambda t: collections.deque([Holder(t)]), lambda held: held[0].t),
    "named tuple": (lambda t: Pair(t, 1), lambda held: held.t),
}
Holder, Pair = dataclasses.make_dataclass("Holder", ["t"]), collections.namedtuple("Pair", "t n")


@pytest.mark.parametrize("kind", HOLDERS)
def test_a_container_is_followed_and_is_freed_when_it_is_taken_off(kind):
    hold, fetch = HOLDERS[kind]

    def program(use):
        model, results, freed = use(Model(lambda model, x: x + fetch(model.held))), [], []
        for _ in range(2):
            model.held = hold(randn(8))
            results.append(repeated(model))
            alive = weakref.ref(fetch(model.held))
            del model.held
            freed.append(alive() is None)
        return results, freed

    assert as_stock(program)[0] >= UNTIL_REPLAYED


def test_looking_for_a_container_adds_nothing_to_a_defaultdict():
    def program(use):
        kept = collections.defaultdict(list, shift=[randn(8)])
        results = repeated(model := use(Model(lambda m, x: x + m.kept["shift"][0] if m.kept else x, kept=kept)))
        kept.clear()
        return results, repeated(model), len(kept)

    assert as_stock(program)[0]


@pytest.mark.parametrize(("looks_up", "dropped"), [(False, 1), (True, 0)])
def test_a_replay_starts_before_its_python_is_checked_unless_an_index_might_be_bad(looks_up, dropped, monkeypatch):
    def steps(model, x):
        return (x[model.order] if looks_up else x) * model.factor

    def program(use):
        results = repeated(model := use(Model(steps, factor=2.0, order=torch.tensor([1, 0]))))
        model.factor = 3.0
        return results, repeated(model)

    launches, run = [], Recording.run
    monkeypatch.setattr(Recording, "run", lambda *args: launches.append(args) or run(*args))
    checks = 2  # one for each recording
    assert as_stock(program)[0] == len(launches) - checks - dropped


def test_threads_share_a_recording():
    def program(use):
        repeated(model := use(Model()))
        with ThreadPoolExecutor(4) as pool:
            work = torch.no_grad()(
                functools.partial(lambda context, x: context.copy().run(model, x), contextvars.copy_context())
            )
            return list(pool.map(work, randn(100, 2, 16)[..., :8].contiguous()))

    assert as_stock(program)[0] > 90


@torch.no_grad()
def test_nothing_keeps_the_model_or_a_replaced_weight_alive():
    model = Model()
    with replaying.replays(), fusenorm.trace() as calls:
        report = fusenorm.compile(model, cuda_graphs=True, wait=True)
        repeated(model)
    assert replaying.count(calls) and "replay" in str(report)
    gc.disable()
    try:
        replaced, own = weakref.ref(model.layers[0].linear.weight), weakref.ref(model.layers[1].linear.weight)
        model.layers[0].linear.weight = None
        assert replaced() is None
        del model
        assert own() is None
    finally:
        gc.enable()


@torch.no_grad()
@pytest.mark.parametrize("copied", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_runs_its_own_weights(copied):
    model, x = Model(unchanged), randn(2, 8)
    with replaying.replays():
        fusenorm.compile(model, cuda_graphs=True, wait=True)
        repeated(model)
        twin, want = copied(model), model(x)
        model.layers[0].linear.weight.zero_()
        assert_same(twin(x), want)
