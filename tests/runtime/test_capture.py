"""What other threads meet while a CUDA graph is recorded."""

import contextlib
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
import torch

from fusenorm.runtime import capture


@pytest.fixture
def synchronised(monkeypatch):
    """Has an entry for each synchronisation that has reached the driver."""
    calls = []
    monkeypatch.setattr(torch._C, "_cuda_synchronize", lambda: calls.append("cuda"), raising=False)
    monkeypatch.setattr(torch._C, "_accelerator_synchronizeDevice", lambda index: calls.append("accelerator"))
    monkeypatch.setattr(torch.cuda, "_lazy_init", lambda: None)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    return calls


@pytest.mark.parametrize("module", ["cuda", "accelerator"])
def test_another_threads_synchronisation_waits_for_the_recording(synchronised, module):
    own = torch._C._cuda_synchronize
    with ThreadPoolExecutor(1) as pool:
        with capture.synchronisations_put_off():
            other = pool.submit(getattr(torch, module).synchronize, 0)
            assert not wait([other], timeout=0.2).done and not synchronised
        other.result()
    assert synchronised == [module] and torch._C._cuda_synchronize is own


def test_a_recording_that_waits_for_that_thread_does_not_hang(synchronised, monkeypatch):
    monkeypatch.setattr(capture, "_LONGEST_WAIT_S", 0.01)
    with ThreadPoolExecutor(1) as pool, capture.synchronisations_put_off():
        pool.submit(torch.cuda.synchronize).result()
    assert synchronised == ["cuda"]
