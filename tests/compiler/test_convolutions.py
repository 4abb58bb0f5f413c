"""Convolutional graphs run channels-last, with fusenorm's GroupNorm."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from compiling import check_compiled
from diffusers.models.resnet import ResnetBlock2D
from programs import as_stock, randn, warmed
from support import BF16, DEVICE, GPU, rand
from torch import nn
from torch.utils.checkpoint import checkpoint_sequential

from fusenorm.compiler.passes import feature_norms, sequence
from fusenorm.ops.convolution import launch, plan, trial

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


def test_a_variant_that_is_equal_but_far_slower_is_refused(monkeypatch):
    monkeypatch.setattr(plan, "_choices", {})
    monkeypatch.setattr(trial, "_milliseconds", lambda call, device: 50 if call.func is launch.run_variant else 1)
    check_compiled(
        lambda x, weight: F.conv2d(x, weight), rand(2, C, SIDE, SIDE), rand(C, C, 3, 3), paths=("kernel", "torch")
    )
    assert [choice.variant for choice in plan._choices.values()] == [None]


def test_where_only_the_3_d_call_has_eagers_bits_that_is_taken(monkeypatch):
    run_variant = launch.run_variant
    monkeypatch.setattr(plan, "_choices", {})
    monkeypatch.setattr(trial, "_milliseconds", lambda call, device: 1)  # other tests share the GPU
    monkeypatch.setattr(launch, "run_variant", lambda variant, *rest: run_variant(variant, *rest) * variant.as_volume)
    check_compiled(lambda x, weight: F.conv2d(x, weight, padding=1), rand(2, C, SIDE, SIDE), rand(C, C, 3, 3))
    assert [choice.variant.as_volume for choice in plan._choices.values()] == [True]


OTHERS = {
    "grouped": partial(nn.Conv2d, C, C, 3, padding=1, groups=2),
    "1-D": partial(nn.Conv1d, C, C, 7, padding=9, dilation=3),
    "transposed": partial(nn.ConvTranspose2d, C, C, 3, 2, 1, 1),
    "1-D, transposed": partial(nn.ConvTranspose1d, C, C, 4, 2, 1),
    "grouped, transposed": partial(nn.ConvTranspose2d, C, C, 2, 2, groups=2),
}


@pytest.mark.parametrize("name", OTHERS)
def test_two_convolutions_change_the_layout_only_at_their_ends(name):
    model = nn.Sequential(OTHERS[name](), nn.LeakyReLU(), OTHERS[name]()).to(DEVICE, BF16).requires_grad_(False)
    x = rand(2, C, *([SIDE * SIDE] if "1-D" in name else [SIDE, SIDE]))
    assert check_compiled(model, x, paths=("kernel", "torch") if GPU else ("kernel",)).count(CONVOLVE) == 2


def test_mono_audio_that_pytorch_takes_for_channels_last():
    inputs = rand(2, 16, 1).transpose(1, 2), rand(4, 1, 3)
    check_compiled(lambda x, weight: F.conv1d(x, weight) * 2, *inputs, paths=("kernel", "torch"))


def test_a_depthwise_convolution_stays_atens():
    conv = nn.Conv2d(C, C, 3, groups=C, device=DEVICE, dtype=BF16).requires_grad_(False)
    assert check_compiled(lambda x: conv(x), rand(2, C, SIDE, SIDE), is_fused=False) == ["aten.convolution.default"]


def test_a_group_norm_straight_after_a_convolution_gets_eagers_layout(monkeypatch):
    seen, normalise = [], feature_norms.group_norm_into
    monkeypatch.setattr(
        feature_norms, "group_norm_into", lambda out, x, *rest: seen.append(x) or normalise(out, x, *rest)
    )
    inputs = rand(2, C, SIDE, SIDE), rand(C, C, 1, 1)
    check_compiled(lambda x, weight: F.group_norm(F.conv2d(x, weight), 2), *inputs, paths=("kernel", "torch"))
    assert seen and all(x.is_contiguous() for x in seen)


class Network(nn.Module):
    def __init__(self, depth=3):
        super().__init__()
        self.stem, self.blocks = nn.Conv2d(3, 4, 3), nn.Sequential(*[Residual() for _ in range(depth)])

    def forward(self, x):
        return self.blocks(self.stem(x)).mean((2, 3))


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4)

    def forward(self, x):
        return (x + self.norm(self.conv(x))).relu()


@pytest.mark.usefixtures("plain_cpu")
class TestARunOfConvolutionalBlocks:
    def names_after(self, calls, depth=3):
        ran = as_stock(lambda use: calls(use(Network(depth).to(DEVICE).eval())))
        assert ran.compiled
        return [(graph.name, graph.state) for graph in ran.graphs]

    def test_is_compiled_whole_and_only_so(self):
        assert self.names_after(lambda model: warmed(model, randn(2, 3, 8, 8))) == [("Network", "equal")]

    def test_has_blocks_for_a_call_that_passes_it_by(self):
        assert self.names_after(lambda model: warmed(model.blocks, randn(2, 4, 8, 8))) == [("Residual", "equal")]

    def test_has_blocks_if_it_is_too_long_to_trace(self):
        assert self.names_after(lambda model: warmed(model, randn(2, 3, 8, 8)), 65) == [("Residual", "equal")]

    def test_has_blocks_if_its_own_code_breaks_the_graph(self, monkeypatch):
        def forward(model, x):
            log.append(float((x := model.stem(x)).std()))
            return model.blocks(x) * len(log)

        def calls(model):
            log.clear()
            return [model(randn(2, 3, 8, 8)) for _ in range(12)]

        log = []
        monkeypatch.setattr(Network, "forward", forward)
        assert ("Residual", "equal") in self.names_after(calls)

    def test_has_blocks_for_gradients_which_may_be_those_between_them(self, monkeypatch):
        def forward(model, x):
            (feature := model.stem(x)).retain_grad()
            return checkpoint_sequential(model.blocks, 2, feature, use_reentrant=False), feature

        def program(use):
            model = use(Network(4).to(DEVICE).eval())
            model(randn(2, 3, 8, 8))[0].sum().backward()
            steps = [model(randn(2, 3, 8, 8)) for _ in range(4)]
            return [y.sum().backward() or feature.grad for y, feature in steps]

        monkeypatch.setattr(Network, "forward", forward)
        monkeypatch.setattr(Residual, "forward", lambda block, x: x * x.roll(1, 1) + x)
        ran = as_stock(program, grad=True)
        assert ran.compiled and {graph.name for graph in ran.graphs} == {"Residual"}

    def test_has_blocks_if_it_cannot_be_compiled(self, monkeypatch):
        def rewrite(graph, usual=sequence.rewrite):
            assert not graph.find_nodes(op="call_function", target=torch.ops.aten.mean.dim)
            usual(graph)

        monkeypatch.setattr(sequence, "rewrite", rewrite)
        with pytest.warns(UserWarning, match="Network"):
            names = self.names_after(lambda model: warmed(model, randn(2, 3, 8, 8)))
        assert sorted(names) == [("Network", "eager"), ("Residual", "equal")]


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
