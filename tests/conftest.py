"""With a GPU, the tests run the kernels on it. Without one, they run the same kernels on Triton's interpreter."""

import functools
import multiprocessing
import os
import shutil
import threading
import traceback
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import replace
from unittest import mock

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
    import interpreter

    interpreter.mend()
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)

import offline

from fusenorm import entry
from fusenorm.dispatch import core, exactness, selfcheck, twin
from fusenorm.ops.activation import plan as activation_plan
from fusenorm.ops.row import launch as row_launch
from fusenorm.runtime import device, workers
from fusenorm.runtime.launch import variant_of
from fusenorm.sites import timing
from fusenorm.sites.pacing import Pacing


def pytest_addoption(parser):
    parser.addoption("--whole-matrix", action="store_true", help="compile every benchmark case for every GPU")


def pytest_collection_modifyitems(config, items):
    def is_usual(item):
        """A GPU's time is not spent on the offline compiler, whose tests are the same without one."""
        is_offline = torch.cuda.is_available() and "compiling_process" in item.fixturenames
        return not (is_offline or item.get_closest_marker("whole_matrix"))

    if not config.getoption("--whole-matrix"):
        config.hook.pytest_deselected(items=[item for item in items if not is_usual(item)])
        items[:] = filter(is_usual, items)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """A machine with a GPU may be cut off from the Hub. Elsewhere that is a failure."""
    try:
        return (yield)
    except (Exception, SystemExit) as error:
        if torch.cuda.is_available() and "LocalEntryNotFoundError" in "".join(traceback.format_exception(error)):
            pytest.skip("the Hub cannot be reached")
        raise


def pytest_terminal_summary(terminalreporter):
    """How many of the property tests' cases took each path. Reports carry the counts back from xdist's workers."""
    totals = defaultdict(Counter)
    for report in terminalreporter.getreports("passed") + terminalreporter.getreports("failed"):
        for title, paths in getattr(report, "user_properties", ()):
            totals[title].update(paths)
    for title, paths in sorted(totals.items()):
        counts = ", ".join(f"{count} {path}" for path, count in paths.most_common())
        terminalreporter.write_line(f"{paths.total()} {title} passed: {counts}")


@pytest.fixture(autouse=True, scope="session")
def no_tuning_file(tmp_path_factory):
    """The tests neither read nor write the user's."""
    os.environ["FUSENORM_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def threaded_backwards():
    """As users have them on a GPU. A module that switched them off on import would do so for the whole suite."""
    assert torch.autograd.is_multithreading_enabled()


@pytest.fixture(autouse=True)
def untimed(request, monkeypatch):
    """A site takes its first way, whatever the clock says. Only the tests that are marked `timed` choose by it."""
    if not request.node.get_closest_marker("timed"):
        monkeypatch.setattr(timing, "can_time", lambda device: False)


@pytest.fixture(autouse=True)
def waiting_for_the_compiler(request, monkeypatch):
    """As with `wait=True`, but in the tests that are marked `no_wait`."""
    if not request.node.get_closest_marker("no_wait"):
        monkeypatch.setattr(entry, "Pacing", lambda waits, choices: Pacing(True, choices))
        monkeypatch.setattr(workers, "start", lambda count, imports: None)


@pytest.fixture(autouse=True)
def little_cached_memory():
    """Sixteen workers share the GPU, and each would keep the most that any of its tests took."""
    yield
    if torch.cuda.is_initialized() and torch.cuda.memory_reserved() > 2**30:
        torch.cuda.empty_cache()


@pytest.fixture
def fresh(monkeypatch):
    """No plan, verdict, lookup table or device fact is carried into the test or out of it."""
    monkeypatch.setattr(activation_plan, "_tables", {})
    monkeypatch.setattr(core, "_plans", {})
    monkeypatch.setattr(selfcheck, "_verdicts", {})
    device.facts.cache_clear()
    yield
    device.facts.cache_clear()


@pytest.fixture
def imitate(fresh, monkeypatch):
    """Changes the facts of the device under test. With `interpreted=False`, the self-checks run on the interpreter."""

    def set_facts(**changes):
        facts = replace(device.facts(torch.device("cuda" if torch.cuda.is_available() else "cpu")), **changes)
        for module in (exactness, selfcheck, row_launch, twin):
            monkeypatch.setattr(module, "facts", lambda _: facts)
        if not torch.cuda.is_available():
            monkeypatch.setattr(exactness, "compiled_for", lambda *args: None)
        core.forget_plans()

    return set_facts


@pytest.fixture
def plain_cpu(fresh, monkeypatch):
    """CPU tensors take the "torch" path, as they do for users."""
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)


@pytest.fixture
def device_thread(monkeypatch):
    """A backward runs on a thread of its own, as a GPU's does. That has its own locals and node numbers."""
    run, caller = torch.autograd._engine_run_backward, threading.current_thread()

    def elsewhere(*args, **kwargs):
        if threading.current_thread() is not caller or not torch.autograd.is_multithreading_enabled():
            return run(*args, **kwargs)
        return thread.submit(run, *args, **kwargs).result()

    with ThreadPoolExecutor(1, initializer=torch.set_num_threads, initargs=[torch.get_num_threads()]) as thread:
        if not torch.cuda.is_available():
            monkeypatch.setattr(torch.autograd, "_engine_run_backward", elsewhere)
        yield


@pytest.fixture(scope="session")
def checkout(tmp_path_factory, pytestconfig):
    """A copy of the project, which a build may write to."""
    made = shutil.ignore_patterns(
        ".*_cache", ".git", ".hypothesis", ".venv", "__pycache__", "*.egg-info", "build", "dist"
    )
    return shutil.copytree(pytestconfig.rootpath, tmp_path_factory.mktemp("checkout") / "fusenorm", ignore=made)


@pytest.fixture(scope="session")
def compiling_process():
    """Calls a function in a process where Triton compiles, and does not interpret."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with mock.patch.dict(os.environ, TRITON_INTERPRET="0"):
            pool.submit(int).result()
        yield lambda function, *args: pool.submit(function, *args).result()


@pytest.fixture(scope="session")
def compiler(compiling_process):
    """`compiler(90, launch)` gives an `offline.Code`, and `compiler("gfx942", launch)` what `offline.amd_code` does."""

    @functools.cache
    def compiled(arch, variant):
        return compiling_process(offline.amd_code if isinstance(arch, str) else offline.examine, arch, variant)

    return lambda arch, launch: compiled(arch, variant_of(launch))
