"""`fusenorm.compat.flashinfer_bench` against its contract, and the Solution that is exported from it."""

import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import BF16, DEVICE, FP16, FP32, GPU, assert_same_bits, check_contract, cuda_arithmetic, rand

import fusenorm
from fusenorm.bench import contracts
from fusenorm.cli import main
from fusenorm.compat.flashinfer_bench import run

BATCHES = [1, 7, 18, 32, 64, 539, 11949, 14521] if GPU else [1, 7, 18]


@pytest.mark.parametrize("batch", BATCHES)
def test_the_benchmarks_batch_sizes(batch):
    given = rand(batch, 7168), rand(batch, 7168), rand(7168)
    before = [t.clone() for t in given]
    check_contract(run, *given)
    assert all(map(torch.equal, given, before))


def test_other_dtypes_and_widths():
    assert check_contract(run, rand(3, 576, dtype=FP32), rand(3, 576, dtype=FP16), rand(576, dtype=FP32)).dtype == BF16
    check_contract(run, rand(3, 130), rand(3, 130), rand(130), path="split")
    check_contract(run, rand(0, 7168), rand(0, 7168), rand(7168), path="torch")


@pytest.mark.gpu
def test_cpu_inputs_go_to_the_gpu_and_come_back():
    given = rand(7, 7168), rand(7, 7168), rand(7168)
    with fusenorm.trace() as calls:
        got = run(*(t.cpu() for t in given))
    assert (calls[0].path, got.device.type) == ("kernel", "cpu")
    assert_same_bits(got, contracts.run(*given).cpu())


def test_bad_operands_are_named():
    with pytest.raises(ValueError, match=r"residual has shape \[1, 8\], but hidden_states of shape \[2, 8\]"):
        run(rand(2, 8), rand(1, 8), rand(8))
    with pytest.raises(TypeError, match="weight must be a tensor"):
        run(rand(2, 8), rand(2, 8), None)


@pytest.fixture
def exported(tmp_path):
    assert main(["export-solution", str(tmp_path / "solution.json"), "--author", "tester"]) == 0
    return (tmp_path / "solution.json").read_text()


ALONE = """
import sys
sys.modules["fusenorm"] = None
import torch
if not torch.cuda.is_available():
    import interpreter
    interpreter.mend()
from unpacked.main import run
from unpacked.fusenorm.runtime.trace import trace
with trace() as calls:
    torch.save([run(*given) for given in torch.load("inputs.pt")], "results.pt")
print(*(call.path for call in calls))
assert torch.ops.fusenorm.compute  # which a call needs under a compiler or a dispatch mode
"""


def test_the_solution_runs_without_fusenorm(exported, tmp_path):
    for source in json.loads(exported)["sources"]:
        (file := tmp_path / "unpacked" / source["path"]).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(source["content"])
    (hidden, residual), weight = rand(2, max(BATCHES), 7168), rand(7168)
    torch.save(inputs := [(hidden[:batch], residual[:batch], weight) for batch in BATCHES], tmp_path / "inputs.pt")
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1] / "helpers")}
    done = subprocess.run([sys.executable, "-c", ALONE], capture_output=True, text=True, cwd=tmp_path, env=environment)
    assert done.stdout.split() == ["kernel"] * len(BATCHES), done.stderr
    assert done.returncode == 0, done.stderr
    with cuda_arithmetic():
        for got, given in zip(torch.load(tmp_path / "results.pt"), inputs, strict=True):
            assert_same_bits(got, contracts.run(*given))


@pytest.mark.skipif(importlib.util.find_spec("flashinfer_bench") is None, reason="`make test` installs it")
def test_flashinfer_bench_validates_and_builds_the_solution(exported, tmp_path, monkeypatch):
    monkeypatch.setenv("FIB_CACHE_PATH", str(tmp_path))
    from flashinfer_bench import Definition, Solution
    from flashinfer_bench.compile import BuilderRegistry

    rows = {"shape": ["batch_size", "hidden_size"], "dtype": "bfloat16"}
    definition = Definition(
        name="fused_add_rmsnorm_h7168",
        op_type="rmsnorm",
        axes={"batch_size": {"type": "var"}, "hidden_size": {"type": "const", "value": 7168}},
        inputs={"hidden_states": rows, "residual": rows, "weight": {"shape": ["hidden_size"], "dtype": "bfloat16"}},
        outputs={"output": rows},
        reference="from fusenorm.bench import contracts\ndef run(*inputs): return contracts.run(*inputs)",
    )
    solution = Solution.model_validate_json(exported)
    assert (solution.definition, solution.author) == (definition.name, "tester")
    runnable = BuilderRegistry.get_instance().build(definition, solution)
    (tracing,) = (module for name, module in sys.modules.items() if name.endswith(".fusenorm.runtime.trace"))
    given = rand(7, 7168), rand(7, 7168), rand(7168)
    with cuda_arithmetic(), tracing.trace() as calls:
        assert_same_bits(runnable(*given), contracts.run(*given))
    assert (calls[0].path, given[0].device.type) == ("kernel", DEVICE)


def test_the_solution_holds_the_packages_own_kernel(capsys):
    assert main(["export-solution"]) == 0
    sources = {source["path"]: source["content"] for source in json.loads(capsys.readouterr().out)["sources"]}
    assert sources["fusenorm/ops/row/kernel.py"] == (Path(fusenorm.__file__).parent / "ops/row/kernel.py").read_text()
    assert not any("patching" in path for path in sources)


@pytest.mark.parametrize("arguments", [["absent/solution.json"], ["--name", " "]])
def test_export_refuses_bad_arguments(arguments, capsys):
    with pytest.raises(SystemExit):
        main(["export-solution", *arguments])
    assert arguments[0] in capsys.readouterr().err.splitlines()[-1]
