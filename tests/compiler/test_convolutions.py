"""Convolutional graphs run channels-last, with fusenorm's GroupNorm."""

import pytest
import torch
import torch.nn.functional as F
from compiling import check_compiled
from diffusers.models.resnet import ResnetBlock2D
from support import BF16, DEVICE, DTYPES, GPU, rand

from fusenorm.ops.convolution import plan, trial

CONVOLVE, NORMALISE = "fusenorm.convolve.default", "fusenorm.normalise_groups.default"
C, SIDE = (64, 32) if GPU else (4, 4)


def resnet():
    block = ResnetBlock2D(in_channels=C, out_channels=C, temb_channels=8, groups=2)
    return block.to(DEVICE, BF16).eval().requires_grad_(False), rand(2, C, SIDE, SIDE), rand(2, 8)


def test_a_resnet():
    operators = check_compiled(*resnet(), paths=("kernel", "torch") if GPU else ("kernel",))
    assert [name for name in operators if name.startswith("fusenorm")] == [NORMALISE, CONVOLVE] * 2


def test_where_no_spelling_has_eagers_bits_its_own_call_runs(monkeypatch):
    monkeypatch.setattr(plan, "_choices", {})
    monkeypatch.setattr(trial, "same_bits", lambda got, want: False)
    assert CONVOLVE in check_compiled(*resnet(), paths=("kernel", "torch"))


@pytest.mark.parametrize("options", [{"groups": 2}, {"kernel_size": 1, "groups": C}], ids=str)
def test_grouped_convolutions_stay_atens(options):
    conv = torch.nn.Conv2d(C, C, **{"kernel_size": 3} | options, device=DEVICE, dtype=BF16).requires_grad_(False)
    assert check_compiled(lambda x: conv(x), rand(2, C, SIDE, SIDE), is_fused=False) == ["aten.convolution.default"]


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_batch_norm_stays_the_kernel_that_eager_chooses(dtype, layout):
    norm = torch.nn.BatchNorm2d(C, device=DEVICE).eval().requires_grad_(False)
    for t in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
        t.uniform_(0.5, 2)
    x = rand(2, C, SIDE, SIDE, dtype=dtype).contiguous(memory_format=layout)
    assert check_compiled(lambda x: norm(x).relu(), x)[0] == "aten.batch_norm.default"


def l2(x, gamma):
    return F.silu(F.normalize(x.float(), dim=1).to(x.dtype) * 2.5 * gamma + 0.0)


def rms(x, gamma):
    return (x * torch.rsqrt(x.float().pow(2).mean(1, keepdim=True) + 1e-6)).to(x.dtype) * gamma + gamma


def l2_rounded(x, gamma):
    return F.silu(F.normalize(x, dim=1) * 2.5 * gamma + 0)


@pytest.mark.parametrize("norm", [l2, l2_rounded, rms])
def test_a_norm_over_channels(norm):
    operators = check_compiled(norm, rand(2, 24, 3, SIDE, SIDE), rand(24, 1, 1, 1))
    assert operators == ["fusenorm.normalise_channels.default"]


def test_tokens_viewed_as_a_batch_of_one_map_are_not_channels_last():
    def function(tokens, weight, gamma):
        return l2(F.conv2d(tokens.transpose(2, 3).reshape(1, 24, SIDE, SIDE), weight), gamma)

    operands = rand(1, 1, SIDE * SIDE, 24), rand(24, 24, 1, 1), rand(24, 1, 1)
    assert "fusenorm.normalise_channels.default" in check_compiled(function, *operands)
