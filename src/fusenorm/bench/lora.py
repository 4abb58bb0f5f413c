"""One LoRA training step of a few blocks of a real model: forward, loss, backward and optimizer."""

from __future__ import annotations

import contextlib
import importlib
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..runtime.trace import trace
from . import models
from .case import Maker
from .contenders import as_contender, each_of
from .example import Example
from .timing import Work, passes_ms, peak_bytes
from .zoo import FLUX, WAN_1_3B

CASES = [replace(example, name=f"LoRA step: {example.name}") for example in (WAN_1_3B, FLUX)]
_RANK, _TARGETS = 16, ["to_q", "to_k", "to_v", "to_out.0"]


def warm_ups(example: Example) -> dict[str, float]:
    return {name: models.footprint(example, activations=2.5) for name in models.names_for(example)[1:]}


def warm(example: Example, name: str, device: str) -> None:
    models.rehearse(prepare(models.shortened(example), name, device))
    models.release()


def measure(example: Example, device: str) -> dict[str, Any]:
    steps: dict[str, Work] = {}
    paths = set[str]()

    def first_steps(name: str) -> dict[str, float]:
        step = prepare(example, name, device)
        with trace() as calls:
            loss = float(step())
        paths.update(call.path for call in calls)
        figures = {"loss": loss, "peak_mb": peak_bytes(step) / 1e6}
        steps[name] = step
        return figures

    measured = each_of(models.names_for(example), first_steps)
    measured["ms"] = passes_ms(steps)
    steps.clear()
    models.release()
    return {"case": example.name, "path": "+".join(sorted(paths))} | measured


def prepare(example: Example, name: str, device: str) -> Work:
    """A function that takes one step and returns its loss. Each contender starts from the same weights.

    In torch 2.11, cuDNN's attention gives the stock Flux wrong gradients, so Flux takes the flash back end.
    """
    model, inputs = example.build(torch.bfloat16, device), example.inputs(torch.bfloat16, device)
    config = importlib.import_module("peft").LoraConfig(r=_RANK, lora_alpha=_RANK, target_modules=_TARGETS)
    model.add_adapter(config)
    trained, new = [p for p in model.parameters() if p.requires_grad], Maker(device)
    for parameter in trained:  # half of them start as zeros, which would keep the adapters out of the first loss
        parameter.data.copy_(0.01 * new(*parameter.shape))
    model, optimizer = as_contender(model.train(), name), torch.optim.AdamW(trained, lr=1e-4)
    target = new(*inputs["hidden_states"].shape).float()

    def step() -> Tensor:
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION) if example.cls == FLUX.cls else contextlib.nullcontext():
            loss = F.mse_loss(model(**inputs).sample.float(), target)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step
