"""Jobs that share the GPU's memory while they fill the compilers' caches."""

import random
from functools import partial
from unittest import mock

import fake_gpu
import pytest
import torch

from fusenorm.bench import warming, workers
from fusenorm.bench.warming import Job


class Scripted(fake_gpu.InlineWorker):
    """Its job's call gives the memory of a pass, and what is held during each compile. `taken` is what all hold."""

    def __init__(self, taken, history):
        super().__init__({})
        self._taken, self._history = taken, history

    def submit(self, call):
        self._memory, self._compiles = call()
        self._run()

    def send(self, content):
        self._theirs.send(workers.Request(("take_back",))) if content else self._run()

    def receive(self):
        if (message := super().receive()) is None:
            del self._taken[self]
        elif message.content[0] == "lend":
            self._taken[self] = message.content[1]
        return message

    def _run(self):
        self._taken[self] = self._memory
        self._history.append(sorted(self._taken.values()))
        compiles = self._compiles
        self._theirs.send(workers.Request(("lend", compiles.pop())) if compiles else (None, None, True))


def held_together(scripts, processes, memory):
    """What the jobs held whenever one began a pass."""
    taken, history = {}, []
    jobs = [Job("", partial(tuple, script), script[0]) for script in scripts]
    warming.side_by_side(jobs, [Scripted(taken, history) for _ in range(processes)], memory)
    assert not taken and not any(compiles for _, compiles in scripts)
    return history


def test_jobs_run_side_by_side_only_as_far_as_memory_allows():
    assert held_together([(size, []) for size in (6, 5, 20, 3, 1)], 2, 10) == [[6], [3, 6], [5], [1, 5], [20]]


def test_more_of_them_fit_while_they_compile():
    assert max(map(len, held_together([(4, [1]) for _ in range(4)], 4, 10))) == 3


@pytest.mark.parametrize("seed", range(10))
def test_every_job_ends_and_only_one_that_is_alone_exceeds_the_memory(seed):
    draw = random.Random(seed)
    sizes = [draw.choice([1, 3, 5, 10, 17, 60]) for _ in range(60)]
    scripts = [(size, [draw.uniform(0, size) for _ in range(draw.randrange(5))]) for size in sizes]
    assert all(sum(held) <= 50 or held == [60] for held in held_together(scripts, 8, 50))


@pytest.mark.parametrize(("failures", "tries"), [(1, 2), (9, 4)])
def test_a_job_that_runs_out_of_memory_tries_again_until_it_has_had_all(failures, tries, capsys):
    call = mock.Mock(side_effect=[*[torch.OutOfMemoryError("CUDA out of memory")] * failures, None])
    worker = fake_gpu.InlineWorker({})
    worker.submit = lambda call: worker._theirs.send(workers.outcome(call))  # a mock cannot be pickled
    warming.side_by_side([Job("a job", call, 10)], [worker], 80)
    assert call.call_count == tries and ("Could not warm up a job" in capsys.readouterr().err) == (failures > tries)
