"""The shortcut for PyTorch's own norm modules answers as the full lookup does."""

import contextlib
import itertools
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from support import BF16, DEVICE, FP16, FP32, Idle
from torch import nn

from fusenorm.patching import norms

D = 16


def described(found):
    """Tensors by their identity, since a `Norm` shares the module's."""
    if isinstance(found, str):
        return found
    return type(found), {name: id(v) if isinstance(v, torch.Tensor) else v for name, v in vars(found).items()}


def check(cls, surroundings):
    dtypes, shapes = (BF16, FP16, FP32, torch.float64), ((2, D), (D,), (2, D + 1), ())
    options = itertools.product((D, (2, D)), (1e-5, 0, None), (True, False), (BF16, FP32))
    for width, eps, affine, held in options:
        module = cls(width, eps, affine, device=DEVICE, dtype=held)
        for dtype, shape, cast in itertools.product((*dtypes, torch.int32), shapes, (None, FP32, torch.float64)):
            x = torch.zeros(shape, dtype=dtype, device=DEVICE)
            with surroundings():
                got = norms.norm_for(module, x, cast)
                with mock.patch.object(norms, "_usual_norm", lambda *args: None):
                    want = norms.norm_for(module, x, cast)
            assert described(got) == described(want), (module, x, cast)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("cls", [nn.LayerNorm, nn.RMSNorm])
def test_for_every_setting_and_input(cls, autocast):
    check(cls, lambda: torch.autocast(DEVICE, BF16) if autocast else contextlib.nullcontext())


@pytest.mark.parametrize("surroundings", [Idle, lambda: mock.patch.object(F, "rms_norm", lambda x, *rest: x)])
def test_where_other_code_may_stand_for_rms_norm(surroundings):
    check(nn.RMSNorm, surroundings)


@pytest.mark.parametrize(("cls", "cast"), [(nn.LayerNorm, None), (nn.RMSNorm, None), (nn.RMSNorm, FP32)])
def test_a_usual_call_takes_the_shortcut(cls, cast, monkeypatch):
    monkeypatch.setattr(norms, "recognised", None)
    module = cls(D, 1e-5, device=DEVICE, dtype=BF16)
    assert norms.norm_for(module, torch.zeros(2, D, dtype=BF16, device=DEVICE), cast).weight is module.weight
