"""Cases that take turns on the GPU, in real processes. Each notes in a file what it is doing."""

import os
import time
from functools import partial

import pytest
import torch

from fusenorm.bench import lending, turns, warming, workers

pytestmark = pytest.mark.skipif(turns.most(2, 8, 80e9) < 2, reason="this system cannot stop a process")


@pytest.fixture(scope="module")
def pool():
    yield (pool := [workers.Worker({"OMP_NUM_THREADS": "1"}) for _ in range(3)])
    workers.close_all(pool)


def note(log, text):
    with log.open("a") as file:
        file.write(f"{text}\n")


def compiling(log, meanwhile):
    def backend(graph, inputs):
        note(log, "compiles")
        meanwhile(log)
        return graph

    log.touch()
    torch.compiler.reset()
    torch.compile(lambda x: x + 1, backend=backend)(torch.ones(1))
    note(log, "runs")


def until_the_other_has_timed(log):
    while "timed" not in log.read_text():
        note(log, "tick")
        time.sleep(0.01)


def timing(log):
    with lending.idle_host():
        time.sleep(0.5)  # for the signal
        note(log, "times")
        time.sleep(0.2)
        note(log, "timed")
    time.sleep(0.2)
    note(log, "ends")


def in_turn(pool, total_bytes, log, meanwhile):
    """One case that compiles, and then one that is timed. Their outcomes, and what they noted."""
    calls = {"compiling": partial(compiling, log, meanwhile), "timing": partial(timing, log)}
    outcomes = {name: outcome for _, name, outcome in turns.in_turns([turns.Team(pool[:2], calls)], total_bytes)}
    return [outcomes["compiling"], outcomes["timing"]], log.read_text().split()


def test_a_case_that_compiles_lends_the_gpu_is_stopped_for_the_timing_and_then_waits(pool, tmp_path):
    errors, events = in_turn(pool, 80e9, tmp_path / "log", until_the_other_has_timed)
    assert errors == [None, None] and events[events.index("times") + 1] == "timed"
    assert [event for event in events if event != "tick"] == ["compiles", "times", "timed", "ends", "runs"]


def test_it_keeps_the_gpu_if_it_holds_too_much_of_its_memory(pool, tmp_path):
    errors, events = in_turn(pool, 59e9, tmp_path / "log", a_while)
    assert errors == [None, None] and events == ["compiles", "runs", "times", "timed", "ends"]


def a_while(log):
    time.sleep(1)


def test_a_later_team_has_the_gpu_only_while_the_whole_earlier_one_compiles(pool, tmp_path):
    log = tmp_path / "log"
    first = dict.fromkeys("ab", partial(compiling, log, until_the_other_has_timed))
    teams = [
        turns.Team(pool[:2], first | {name: partial(note, log, name) for name in "cd"}),
        turns.Team(pool[2:], {"timing": partial(timing, log), "last": partial(note, log, "last")}),
    ]
    assert [(team, outcome) for team, _, outcome in turns.in_turns(teams, 80e9)] == [
        (team, None) for team in (1, 0, 0, 0, 0, 1)
    ]
    events = log.read_text().split()
    assert events[events.index("times") + 1] == "timed"
    assert " ".join(filter("tick".__ne__, events)) == "compiles compiles times timed ends runs runs c d last"


def die(log):
    os._exit(3)


def test_one_that_dies_while_it_compiles_holds_up_no_other(pool, tmp_path):
    (died, error), events = in_turn(pool, 80e9, tmp_path / "log", die)
    assert "ended with status 3" in str(died) and error is None and events[-1] == "ends"


def die_while_timing(log):
    with lending.idle_host():
        note(log, "timed")
        die(log)


def test_one_that_dies_while_the_others_are_stopped_leaves_none_so(pool, tmp_path):
    log = tmp_path / "log"
    calls = {"a": partial(compiling, log, until_the_other_has_timed), "b": partial(die_while_timing, log)}
    (_, _, died), ended = turns.in_turns([turns.Team(pool[:2], calls)], 80e9)
    assert "ended with status 3" in str(died) and ended == (0, "a", None)


def test_warming_up_goes_on_past_a_job_that_dies_while_it_compiles(pool, tmp_path, capsys):
    jobs = [warming.Job(each.__name__, partial(compiling, tmp_path / "log", each), 6) for each in (die, a_while)]
    warming.side_by_side(jobs, pool[:2], 10)
    assert (tmp_path / "log").read_text().split() == ["compiles", "compiles", "runs"]
    assert "Could not warm up die: its process ended with status 3" in capsys.readouterr().err
