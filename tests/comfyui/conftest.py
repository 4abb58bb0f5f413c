import contextlib
from weakref import WeakKeyDictionary

import pytest

from fusenorm.runtime import waiting


@pytest.fixture(autouse=True)
def no_graphs_yet(request, monkeypatch):
    """The nodes wait for the compiler, but in the tests that are marked `no_wait`."""
    monkeypatch.setattr("fusenorm.comfyui.blocks._kinds", {})
    monkeypatch.setattr("fusenorm.comfyui.blocks._models", WeakKeyDictionary())
    with contextlib.nullcontext() if request.node.get_closest_marker("no_wait") else waiting.insisting():
        yield
