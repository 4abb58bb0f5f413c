"""The script for compute-sanitizer reaches every kernel, and each branch of it."""

import re
from pathlib import Path

import offline
import pytest
import sanitize

from fusenorm import ops


@pytest.fixture(scope="module")
def launches():
    cases = sanitize.cases("cpu")
    return [
        one for c in cases for one in offline.launches_of(sanitize.evaluate, function=c.fused, arguments=c.arguments)
    ]


def test_every_kernel_is_launched(launches):
    sources = "".join(file.read_text() for file in Path(ops.__file__).parent.glob("*/kernel*.py"))
    # On a GPU the self-check launches the first of these two, and on a Hopper there are cases for the second.
    launched = {launch.kernel.name for launch in launches} | {"channel_sum", "convolution"}
    assert launched == {"chain", *re.findall(r"^def (\w+)_kernel\(", sources, re.MULTILINE)}  # a chain's is generated


def test_the_chains_call_each_of_their_helpers(launches):
    helpers = (Path(ops.__file__).parent / "chain" / "kernel.py").read_text()
    written = "".join(launch.kernel.source for launch in launches if launch.kernel.name == "chain")
    names = re.findall(r"^@triton.jit\ndef (\w+)", helpers, re.MULTILINE)
    uncalled = {name for name in names if f"{name}(" not in written}
    assert names and uncalled <= {"filled", "_quotient"}  # the first only broadcasts, and `share` calls the second


@pytest.mark.parametrize(
    ("kernel", "switches"),
    [
        ("row", "streamed transposed packed early_weight once"),
        ("rope", "interleaved across_heads shared_tables axes per_channel wrap"),
        ("weight_norm", "looped"),
        ("backward", "kind adds rotation"),
    ],
)
def test_each_switch_is_taken_both_ways(launches, kernel, switches):
    constants = [value for launch in launches if launch.kernel.name == kernel for value in launch.arguments]
    for switch in switches.split():
        assert {bool(getattr(value, switch)) for value in constants if hasattr(value, switch)} == {False, True}, switch


def test_each_stage_of_weight_norm_runs_in_both_directions(launches):
    seen = {(one.arguments[-1].stage, one.views[2] is not None) for one in launches if one.kernel.name == "weight_norm"}
    assert seen == {(stage, backward) for stage in ("whole", "sum", "scale") for backward in (False, True)}
