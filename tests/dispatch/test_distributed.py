"""DTensors, FSDP2, DDP and context parallelism, in real processes over gloo. The kernels run on the interpreter.

The cases are in `distributed_ops.py` and `distributed_models.py`. One set of processes runs them all.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import ranks
from filelock import FileLock

ROOT = Path(__file__).parents[2]


def python(*arguments, **environment):
    path = os.pathsep.join([str(ROOT / "src"), *filter(None, [os.environ.get("PYTHONPATH")])])
    environment = os.environ | ranks.ENVIRONMENT | {"PYTHONPATH": path} | environment
    return subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True, timeout=900)


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """Where the ranks have left their outcomes. Under xdist, the first worker to ask starts them."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "ranks"
    with FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            folder.mkdir()
            (folder / "stderr").write_text(python(ranks.__file__, folder).stderr)
    return folder


@pytest.mark.parametrize("name", ranks.cases())
def test_on_every_rank(folder, name):
    outcomes = ranks.outcomes(folder, name)
    assert set(outcomes) == {"passed"}, "\n".join([*outcomes, (folder / "stderr").read_text()[-2000:]])


def test_the_example_trains_under_torchrun():
    launcher = "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"
    done = python(*launcher, ROOT / "examples" / "sequence_parallel.py", TRITON_INTERPRET="0")
    assert done.returncode == 0, done.stderr
    assert "add_norm_modulate took the 'torch' path" in done.stdout
    assert "y is (Shard(dim=1),), with 32 of 63 tokens" in done.stdout
    assert "the gradient of scale is (Partial(sum),)" in done.stdout
    first, second, third = map(float, re.findall(r"loss (\S+)", done.stdout))
    assert first > second > third


def test_plain_tensors_do_not_import_dtensor():
    code = "fusenorm.gated_add(*torch.ones(2, 1)); print('torch.distributed.tensor' in sys.modules)"
    done = python("-c", f"import sys, torch, fusenorm; {code}", FUSENORM_DISABLE="1")
    assert done.stdout == "False\n", done.stderr
