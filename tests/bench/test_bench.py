"""`fusenorm bench`: every suite at tiny sizes with stand-ins for CUDA, the workers, and stored results."""

import io
import itertools
import json
import os
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import fake_gpu
import pytest
import torch
from support import GPU
from tiny import TINY
from tiny_conv import AUTOENCODERS, UNETS, encoding

from fusenorm import cli
from fusenorm.bench import (
    backward,
    cases,
    contenders,
    first_call,
    ops,
    peers,
    plots,
    run,
    runs,
    suites,
    sweep,
    tables,
    timing,
    workers,
)
from fusenorm.bench.case import Case, Maker, least_bytes
from fusenorm.bench.results import load

TESTS = Path(__file__).parents[1]
STORED = sorted([*TESTS.glob("stored/results-*.json"), *TESTS.parent.glob("docs/results/*.json")])
no_gpu = pytest.mark.skipif(GPU, reason="replaces parts of torch.cuda")

MODULATE, ADD = cases.row_cases("Flux {}", partial(cases.flux, 2))
ROPE = Case("RoPE", "norm_rope", partial(cases.rope, 2, 2, False))
BROKEN = Case("Broken", "norm_modulate", lambda new: {"x": new(2, 8), "norm": None, "scale": new(3)})
BOTH = replace(backward.CASES[-1], make=partial(backward._modulated_rms, 4, 64))
SHORT = replace(AUTOENCODERS["ltx"], name="Video, 3 frames")
LONG = replace(SHORT, name="Video, 7 frames", sizes=replace(SHORT.sizes, grid=(4, 2, 3)), compiled=False)
TINY_CASES = {
    "vae": [SHORT, LONG, *(replace(case, compiled=False) for case in (encoding(AUTOENCODERS["kl"]), UNETS["unet2d"]))],
    "ops": [MODULATE, BROKEN, ROPE],
    "sweep": [sweep.WIDTH_CASES[0], *(replace(sweep.ROW_CASES[0], name=f"{n} rows", rows=n, usual=1) for n in (1, 10))],
    "models": [TINY["wan"], replace(TINY["llama"], new_tokens=2)],
    "training": [
        *(backward.Differentiated(case.name, case.op, case.make, case.results) for case in (ADD, ROPE)),
        BOTH,
        runs.Run("Full", TINY["qwen3"].cls, TINY["qwen3"].config, TINY["qwen3"].sizes, exact="exact"),
        runs.Run("LoRA", TINY["wan"].cls, TINY["wan"].config, TINY["wan"].sizes, exact="exact", has_lora=True),
    ],
}


@pytest.fixture
def bench(plain_cpu, monkeypatch, tmp_path):
    """The command, on the CPU and in this process. `torch.compile` changes nothing."""
    fake_gpu.install(monkeypatch.setattr)
    monkeypatch.setenv("FUSENORM_CACHE", str(tmp_path))
    monkeypatch.setattr(torch, "compile", lambda function, **options: function)
    monkeypatch.setattr(cli.common, "has_gpu", lambda parser: True)
    monkeypatch.setattr(run, "run", lambda chosen, first, device, real=run.run: real(chosen, first, "cpu"))
    monkeypatch.setattr(run, "_import", len)
    monkeypatch.setattr(ops, "host_us", partial(timing.host_us, count=1, rounds=1))
    monkeypatch.setattr(timing, "_MOST_ROUNDS", 1)
    monkeypatch.setattr(runs, "FEW_STEPS", 1)
    monkeypatch.setattr(runs, "STEPS", 2)
    monkeypatch.setattr(contenders, "compile", lambda model, wait: None)
    monkeypatch.setattr("gc.collect", lambda: None)
    monkeypatch.setattr("gc.set_threshold", lambda *counts: None)
    for module in (run, first_call):
        monkeypatch.setattr(module, "Worker", fake_gpu.InlineWorker)
    for name, own in TINY_CASES.items():
        monkeypatch.setitem(suites.SUITES, name, suites.SUITES[name]._replace(cases=own))
    yield lambda *arguments: cli.main(["bench", *map(str, arguments)])
    timing._copy_us.cache_clear()


@no_gpu
def test_every_suite_in_one_run(bench, tmp_path, capsys):
    choice = tmp_path / "bench/inductor/ab/kernel.best_config"
    choice.parent.mkdir(parents=True)
    choice.touch()
    assert bench("all", "--json", tmp_path / "out", "--first-call", "wan", "--plot", tmp_path / "plots") == 1
    shown = capsys.readouterr().out
    found = {results["suite"]: results for results in load(tmp_path / "out")}
    assert not choice.exists()

    assert {suite: list(results["failures"]) for suite, results in found.items() if results["failures"]} == {
        "ops": ["Broken"]
    }
    assert [case["case"] for case in found["ops"]["cases"]] == [MODULATE.name, ROPE.name]
    assert "- Failed: Broken: " in shown
    assert not any("skipped" in case for results in found.values() for case in results["cases"])

    first = found["sweep"]["cases"][0]
    assert first["us"]["fusenorm"] == 1e3 * fake_gpu.MS / timing.rotation(first["bytes"])
    assert first["extra_bytes"] == 8000 - 2 * 512 * 64
    assert "ten times 1 rows take 1.00 times as long" in shown

    wan, llama = found["models"]["cases"]
    assert (set(wan["first_call_s"]), llama["first_call_s"]) == ({"compile", "fusenorm"}, {})
    assert llama["differing"] == {"eager": 0, "fusenorm": 0}

    short, long, *others = found["vae"]["cases"]
    assert short["differing"].keys() == {"eager", "compile", "fusenorm"}
    assert all(case["differing"] == {"eager": 0, "fusenorm": 0} for case in (long, *others))
    assert long["output_mb"] == 2 * 3 * 7 * 8 * 12 / 1e6
    assert "Video: 7 frames take 1.00 times as long as 3" in shown

    *operations, full, lora = found["training"]["cases"]
    assert all(0 < error < 0.02 for case in operations for error in case["error"].values())
    assert all(
        each["loss"]["exact"] == each["loss"]["eager"] > 0 == each["differing"]["exact"] for each in (full, lora)
    )
    assert {path.stem for path in (tmp_path / "plots").iterdir()} == {"ops", "rows", "models", "training", "vae"}

    assert bench("all", "--from", tmp_path / "out") == 0
    assert capsys.readouterr().out == shown


@no_gpu
@pytest.mark.parametrize(("name", "wrong_step"), [("fusenorm", 1), ("exact", 2)])
def test_a_run_whose_last_step_goes_wrong_differs(bench, monkeypatch, name, wrong_step):
    def prepare(run, contender, device):
        weight, steps = torch.zeros(3), itertools.count(1)
        return lambda: weight.add_(1 + (contender == name and next(steps) == wrong_step)).new_zeros(()), [weight]

    monkeypatch.setattr(runs, "prepare", prepare)
    differing = runs.measure(TINY_CASES["training"][-1], "cpu")["differing"]
    assert {contender: share for contender, share in differing.items() if share} == {name: 3 / (3 + wrong_step)}


@no_gpu
def test_results_are_written_as_they_come(bench, monkeypatch, tmp_path):
    def interrupted(case, device):
        if case is ROPE:
            raise KeyboardInterrupt
        return ops.measure(case, device)

    monkeypatch.setitem(suites.SUITES, "ops", suites.SUITES["ops"]._replace(measure=interrupted))
    with pytest.raises(KeyboardInterrupt):
        bench("ops", "--json", tmp_path / "ops.json")
    assert [case["case"] for case in load(tmp_path / "ops.json")[0]["cases"]] == [MODULATE.name]


@no_gpu
def test_a_peer_is_timed_where_it_works_and_left_out_where_it_fails(bench, monkeypatch, capsys):
    library = SimpleNamespace(adaln=lambda x, scale, shift, eps: x * float("nan"))
    monkeypatch.setitem(sys.modules, "comfy_kitchen", library)
    monkeypatch.setattr(peers.Peer, "installed", property(lambda peer: peer.module == "comfy_kitchen"))
    assert bench("ops", "--only", "flux", "--only", "rope", "--json") == 0
    modulate, rope = json.loads(capsys.readouterr().out)["cases"]
    assert modulate["differing"] == {"eager": 0, "compile": 0, "fusenorm": 0, "comfy_kitchen": 1}
    assert "rms_rope1" in rope["skipped"]["comfy_kitchen"]
    assert set(rope["us"]) == {"copy", "eager", "compile", "fusenorm"}


@no_gpu
def test_a_vae_case_is_kept_where_torch_compile_fails_or_is_left_out(bench, monkeypatch, capsys):
    monkeypatch.setattr(torch, "compile", lambda function, **options: 1 / 0)
    for flags, skipped in (([], {"compile": "ZeroDivisionError: division by zero"}), (["--no-compile"], None)):
        assert bench("vae", "--only", "3 frames", "--json", *flags) == 0
        (case,) = json.loads(capsys.readouterr().out)["cases"]
        assert (set(case["ms"]), case.get("skipped")) == ({"eager", "fusenorm"}, skipped)


@no_gpu
def test_a_model_that_does_not_repeat_itself_is_named(bench, monkeypatch, capsys):
    monkeypatch.setattr(type(SHORT), "run", lambda self, model, inputs: (torch.randn(8),))
    assert bench("vae", "--only", "7 frames") == 0
    assert "- Video, 7 frames: eager does not repeat itself (100% differ)" in capsys.readouterr().out


def test_the_cases_that_peers_compute():
    def kinds(peer):
        return {case.name.partition(",")[0] for case in cases.CASES if peers.PEERS[peer].computes(case)}

    modulations = {f"{name} norm + modulate" for name in ("Wan", "Flux", "Transposed")}
    assert kinds("liger") == modulations | {cases.ADD_RMS}
    assert kinds("comfy_kitchen") == modulations | {"RoPE"}
    assert peers.PEERS["liger"].computes(backward.CASES[-1])


def test_comfy_kitchens_rotation_matrices_give_the_references_rotation():
    arguments = ROPE.make(Maker("cpu"))
    _, (x, rotations, _, _) = peers.PEERS["comfy_kitchen"].translate(ROPE.op, arguments)
    got = (rotations.float() @ x.float().unflatten(-1, (-1, 2, 1))).flatten(3)
    torch.testing.assert_close(got, ROPE.eager(**arguments | {"norm": None}).float(), atol=0.05, rtol=0.02)


def test_a_worker_outlives_an_error_and_is_replaced_if_it_ends(monkeypatch):
    worker = workers.Worker({"FUSENORM_TEST": "set"})
    try:
        assert (worker(partial(os.getenv, "FUSENORM_TEST")), os.getenv("FUSENORM_TEST")) == ("set", None)
        first = worker(os.getpid)
        with pytest.raises(workers.Failed, match="ValueError: invalid literal"):
            worker(partial(int, "x"))
        assert worker(os.getpid) == first
        with pytest.raises(workers.Failed, match="ended with status 3"):
            worker(partial(os._exit, 3))
        monkeypatch.setattr(worker, "_start", partial(sys.exit, "starting another"))  # which would take seconds
        with pytest.raises(SystemExit, match="starting another"):
            worker(os.getpid)
    finally:
        worker.close()


def test_case_names_are_unique():
    for suite in suites.SUITES.values():
        assert len({case.name for case in suite.cases}) == len(suite.cases)


def test_the_sweeps_sizes():
    assert len(sweep.WIDTH_CASES) == 3 * 20 * 4
    assert all(abs(least_bytes(case) / 200e6 - 1) < 0.002 for case in sweep.WIDTH_CASES if case.rows > 512)
    for case in sweep.CASES:
        assert case.make(Maker("meta", fill=False))["x"].numel() == case.rows * case.width
        assert case.usual is None or {1, case.usual, 10 * case.usual} <= {
            other.rows for other in sweep.ROW_CASES if other.series == case.series
        }


def test_a_backwards_least_bytes():
    tensors = {case.name: backward.moved_bytes(case) for case in backward.CASES}
    assert tensors["Backward: Flux norm + modulate, 4096 x 3072"] == 2 * (3 * 4096 + 4) * 3072
    assert tensors["Backward: Flux add + norm + modulate, 4096 x 3072"] == 2 * (6 * 4096 + 6) * 3072
    assert backward.moved_bytes(backward.CASES[-1]) == 2 * (5 * 16384 + 9) * 3072


def test_the_sweeps_checks(capsys):
    def entry(rows, eager, fusenorm, extra=0):
        place = {"case": f"{rows} rows", "series": "A", "rows": rows, "width": 8, "usual_rows": 100}
        times = {"copy": rows, "eager": eager, "fusenorm": fusenorm}
        return place | {"bytes": 2e6 * rows, "path": "kernel", "us": times, "extra_bytes": extra}

    entries = [entry(1, 4, 5), entry(100, 500, 125, extra=64), entry(1000, 5000, 1050)]
    tables.show({"suite": "sweep", "environment": {}, "cases": entries})
    assert {
        "- Of 2 cases over 100 MB, 1 are below 90% of the limit. The least: 80.0% (100 rows); 95.2% (1000 rows)",
        "- Of 3 cases, 1 are slower than eager. The worst takes 1.25 of eager's time (1 rows)",
        "- A: ten times 100 rows take 8.40 times as long",
        "- Memory beyond the outputs: up to 64 bytes (100 rows)",
    } <= set(capsys.readouterr().out.splitlines())


@pytest.mark.parametrize("path", STORED, ids=lambda path: path.name)
def test_stored_results_open_whole(path, capsys):
    assert cli.main(["bench", "all", "--from", str(path)]) == 0
    shown, (results,) = capsys.readouterr().out, load(path)
    for case in results["cases"]:
        if results["suite"] != "sweep" or case["usual_rows"]:
            row = shown[shown.index(f"| {case['case']} |") :]
            times = (case.get("us") or case["ms"]).values()
            assert all(f"| {time:.1f}" in row or f"| {time:.0f}" in row for time in times)
    if results["suite"] in ("models", "vae"):
        rows = {name: [y.get_text() for y in plot.axes[0].get_yticklabels()] for name, plot in plots.figures(results)}
        both = [c["case"] for c in results["cases"] if "compile" in c["ms"] and "exact" in c["ms"]]
        assert rows.pop(results["suite"]) == [c["case"] for c in results["cases"]]
        assert rows == ({"compilers": both} if both and results["suite"] == "models" else {})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 2}, "has format 2"),
        ({"format": "1"}, 'format must be a whole number, not "1"'),
        ({"suite": "ops", "cases": []}, "no results of models"),
        ({"cases": None}, "does not hold"),
    ],
)
def test_results_that_cannot_be_shown_are_named(change, message, tmp_path, capsys):
    changed = load(TESTS / "stored/results-1-models.json")[0] | change
    (tmp_path / "results.json").write_text(json.dumps({key: v for key, v in changed.items() if v is not None}))
    with pytest.raises(SystemExit):
        cli.main(["bench", "models", "--from", str(tmp_path)])
    assert message in capsys.readouterr().err


def test_an_accent_is_escaped_where_the_locale_lacks_it(tmp_path, monkeypatch):
    (results,) = load(TESTS / "stored/results-1-models.json")
    results["cases"][0]["case"] = "café"
    (tmp_path / "results.json").write_text(json.dumps(results))
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(shown := io.BytesIO(), "ascii", write_through=True))
    assert cli.main(["bench", "models", "--from", str(tmp_path)]) == 0
    assert b"| caf\\xe9 |" in shown.getvalue()
