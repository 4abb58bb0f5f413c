"""A VAE whose work is deferred, on the stand-in for ComfyUI."""

import logging
import sys

import pytest
import stand_in
import torch
from support import DEVICE, FP32, GPU, assert_same_bits, cuda_arithmetic, rand

import fusenorm
from fusenorm.comfyui import blocks, deferring, status
from fusenorm.comfyui.nodes import CompileVAE
from fusenorm.runtime.private import without_function_modes
from fusenorm.runtime.trace import Tally
from fusenorm.sites import timing


@pytest.fixture(autouse=True)
def as_comfyuis_own(monkeypatch):
    monkeypatch.setitem(sys.modules, "comfy.ops", stand_in)
    monkeypatch.setitem(deferring._KNOWN, "stand_in", ("Half",))
    monkeypatch.setattr(stand_in.Casting.forward, "__module__", "comfy.ops")
    yield
    assert not stand_in.loans and not blocks.graphs()


def check(vae, fast=None):
    """Returns each operation with its path, or why there is none."""
    x = rand(1, stand_in.WIDTH, 4, 6, dtype=FP32)
    with cuda_arithmetic():
        want = vae.decode(x)
        with fusenorm.trace() as calls:
            assert_same_bits((fast or CompileVAE().compile(vae)[0]).decode(x), want)
    return {(call.op, call.reason or call.path) for call in calls if not (GPU and call.op == "convolution")}


FUSED = {("group_norm", "kernel"), ("pointwise", "kernel")}


@pytest.mark.parametrize("is_dynamic", [False, True])
def test_a_weight_is_read_before_comfyui_takes_it_back(is_dynamic, monkeypatch):
    """The stand-in spoils it then, unseen, as another stream does."""
    take_back, vae = stand_in.uncast_bias_weight, stand_in.VAE()

    def unseen(*loan):
        with without_function_modes():
            take_back(*loan)

    monkeypatch.setattr(stand_in, "uncast_bias_weight", unseen)
    if is_dynamic:
        stand_in.dynamic_vram(vae.first_stage_model)
    assert check(vae) == FUSED


def test_hooks_and_the_layers_of_other_packages_keep_it_stock():
    class Foreign(torch.nn.Module):
        def forward(self, x):
            return x

    hooked, extended = stand_in.VAE(), stand_in.VAE()
    hooked.first_stage_model.decoder[1].register_forward_hook(lambda *call: None)
    extended.first_stage_model.decoder.append(Foreign())
    assert check(hooked) == check(extended) == {("Half", deferring.FOREIGN)}


def test_it_can_be_cancelled_and_then_runs_again():
    vae = stand_in.VAE()
    stand_in.cancel.set()
    with pytest.raises(stand_in.Cancelled):
        CompileVAE().compile(vae)[0].decode(rand(1, stand_in.WIDTH, 4, 6, dtype=FP32))
    assert check(vae) == FUSED


@pytest.mark.timed
def test_the_log_says_what_was_gained(monkeypatch, caplog):
    monkeypatch.setattr(timing, "can_time", lambda device: True)
    monkeypatch.setattr(timing, "winner", lambda laps, ways: timing.Winner(min(ways, default=1)))
    (fast,) = CompileVAE().compile(vae := stand_in.VAE())
    with caplog.at_level(logging.INFO, "fusenorm"):
        found = [check(vae, fast) for _ in range(20)]
    first, last = (message for message in caplog.messages if "Half" in message)
    assert first.endswith(status.TIMING) and last.endswith("x as fast") and found[-1] == FUSED


def test_a_half_that_moves_its_video_itself_works_and_is_timed_on_the_device_that_it_is_given(monkeypatch):
    video, device = torch.empty(1, 3, 9, 8, 8, device="meta"), torch.empty(0, device=DEVICE).device
    half = torch.nn.Identity()
    assert "meta" in deferring.obstacle(half, (video,), {"device": None})
    assert deferring.obstacle(half, (video,), {"device": device}) is None
    assert deferring.kind_of((video,), {"device": device})[0] == device
    monkeypatch.setattr(deferring, "run_deferred", lambda function, device, *call: device)
    assert deferring.run(half, (video,), {"device": device}, Tally()) == device
