"""PyTorch's own samples of its operators are equal through the back end, with the check turned off.

So the allow-list alone is what keeps the bits. A few operators run by default, and all with `--whole-matrix`.
"""

import functools
import itertools
import os
from unittest import mock

import pytest
import torch
from compiling import back_end
from support import BF16, DEVICE, FP32, GPU
from torch.utils._pytree import tree_leaves, tree_map_only

from fusenorm.compiler.backend import Backend
from fusenorm.compiler.checking.trial import same
from fusenorm.sites.outcomes import Cause
from fusenorm.sites.schedule import Schedule

USUAL = (
    "nn.functional.interpolate", "nn.functional.batch_norm", "nn.functional.instance_norm", "nn.functional.dropout",
    "nn.functional.layer_norm", "nn.functional.group_norm", "addcmul", "clamp", "where", "cat", "mean",
    "matmul",
)  # fmt: skip
SHARDS, SAMPLES = 128, int(os.environ.get("OPERATOR_SAMPLES", 2 if GPU else 4))
SAMPLES_MODULE = "torch.testing._internal.common_methods_invocations"
UNINITIALISED = ("empty", "new_empty", "resize")


@functools.cache
def operators():
    """Importing them takes seconds, and would freeze PyTorch's flags."""
    with mock.patch.object(torch.backends, "disable_global_flags"):
        from torch.testing._internal.common_methods_invocations import op_db
    return [op for op in op_db if not op.name.startswith((*UNINITIALISED, "jiterator"))]


def samples_of(op):
    """A spread of them in each dtype, as arguments and keywords."""
    for dtype in (BF16, FP32):
        if op.supports_dtype(dtype, DEVICE):
            own = list(itertools.islice(op.sample_inputs(DEVICE, dtype), 64))
            own = [((sample.input, *sample.args), sample.kwargs) for sample in own]
            yield from own[:: -max(len(own) // SAMPLES, 1)][:SAMPLES]


def copied(call, change=lambda t: t):
    return tree_map_only(torch.Tensor, lambda t: change(t.clone()), call)


def doubled(t):
    """Each element comes twice in a row, so that what was sorted stays so."""
    for dim in range(t.ndim if t.layout == torch.strided else 0):
        t = t.repeat_interleave(1 + (t.shape[dim] > 1), dim)
    return t


def outcome(function, calls):
    torch.manual_seed(0)
    given = copied(calls)
    return [tree_leaves(each) for each in zip(function(given), given, strict=True)]


def agree(got, want):
    def equal(a, b):
        if not isinstance(b, torch.Tensor):
            return repr(a) == repr(b)
        return same(a, b) if b.layout == torch.strided else same(a.to_dense(), b.to_dense())

    return len(got) == len(want) and all(map(equal, got, want))


def faults_of(op):
    """What differs, and the back end."""

    def function(calls):
        return [apply(*args, **kwargs) for args, kwargs in calls]

    def repeats(call):
        try:
            return agree(*outcome(function, [call]), *outcome(function, [call]))
        except Exception:
            return False

    def at_a_second_size(call):
        """The CPU tells whether that is valid, since a bad index would end the process's use of a GPU."""
        try:
            function([copied(larger := copied(call, doubled), torch.Tensor.cpu)])
        except Exception:
            return call
        return larger if repeats(larger) else call

    apply = op.op
    first, owner, faults = list(filter(repeats, samples_of(op))), Backend(), []
    with back_end(emulated=False):
        compiled = torch.compile(function, backend=owner)
        for size, calls in enumerate([first, list(map(at_a_second_size, first))] if first else []):
            pairs = zip(outcome(compiled, calls), outcome(function, calls), strict=True)
            faults += [f"{op.full_name}: sample {i}, size {size}" for i, pair in enumerate(pairs) if not agree(*pair)]
    return faults, owner


@pytest.fixture(autouse=True)
def unchecked(request, monkeypatch):
    if not GPU:
        request.getfixturevalue("plain_cpu")
    operators()  # its random operators are wrapped in a function that sets the seed, which Dynamo does not trace
    monkeypatch.setattr(f"{SAMPLES_MODULE}.wrapper_set_seed", lambda op, /, *args, **kwargs: op(*args, **kwargs))
    monkeypatch.setattr(Schedule, "is_due", lambda *_: False)


@pytest.mark.parametrize("name", USUAL)
def test_a_usual_operator(name):
    for op in [op for op in operators() if op.name == name and op.supported_dtypes(DEVICE)]:
        faults, owner = faults_of(op)
        assert not faults and owner.calls and not [each.reason for each in owner.outcomes if each.cause]


@pytest.mark.whole_matrix
@pytest.mark.parametrize("shard", range(SHARDS))
@pytest.mark.filterwarnings("ignore")
def test_every_operator(shard, record_property):
    faults, paths = [], {"compiled": 0, "eager": 0}
    for op in operators()[shard::SHARDS]:
        try:
            own, owner = faults_of(op)
        except Exception as error:
            faults.append(f"{op.full_name}: {type(error).__name__}: {str(error)[:200]}")
            continue
        faults += own
        left = [each for each in owner.outcomes if each.cause not in (None, Cause.REFUSED)]
        paths["compiled" if owner.calls and not left else "eager"] += 1
        print(op.full_name, owner.calls, [each.reason[:150] for each in left])
    record_property("operators", paths)
    assert not faults and paths["compiled"]
