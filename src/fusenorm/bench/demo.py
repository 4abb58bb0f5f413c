"""`python -m fusenorm.bench.demo`: one denoising loop on Wan, stock and then patched."""

from __future__ import annotations

import argparse
import importlib.util
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .. import patch, trace
from ..eager.equality import same_bits
from .example import Example
from .outcome import show_outcome
from .zoo import TINY_WAN, WAN_1_3B

GUIDANCE = 5.0


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m fusenorm.bench.demo", description=__doc__)
    parser.add_argument("checkpoint", nargs="?", help="a diffusers Wan's name or folder; without one, random weights")
    parser.add_argument("--steps", type=int, default=10, help="denoising steps (default: 10)")
    args = parser.parse_args(argv)
    if args.steps < 1:
        parser.error("--steps must be at least 1")
    if importlib.util.find_spec("diffusers") is None:
        parser.error("it needs diffusers, which the bench extra installs")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    whole = replace(WAN_1_3B, name="Wan 1.3B", config=WAN_1_3B.config | {"num_layers": 30})
    wan = whole if device == "cuda" else TINY_WAN
    if args.checkpoint is None:
        model, name = wan.build(torch.bfloat16, device), f"{wan.name} with random weights"
    else:
        try:
            model, name = _load(args.checkpoint).to(device), args.checkpoint
        except (OSError, ValueError) as error:
            parser.error(f"checkpoint: cannot load {args.checkpoint}: {error}")
        wan = replace(wan, config=dict(model.config), sizes=replace(wan.sizes, batch=1, text=512))
    where = torch.cuda.get_device_name() if device == "cuda" else "the CPU"
    print(f"{name} on {where}: {wan.sizes.tokens} tokens, {args.steps} UniPC steps with guidance, a random prompt")

    stock, stock_s = _timed("stock", model, wan, args.steps)
    print(patch(model))
    with trace() as calls:
        patched, patched_s = _timed("patched", model, wan, args.steps)
    show_outcome(calls, stock_s, patched_s)
    print("latents equal:", equal := same_bits(stock, patched))
    return 0 if equal else 1


def _load(checkpoint: str) -> Any:
    """From a pipeline's repository or folder, or from the transformer's own folder."""
    from diffusers import WanTransformer3DModel

    subfolder = None if Path(checkpoint, "config.json").is_file() else "transformer"
    return WanTransformer3DModel.from_pretrained(checkpoint, subfolder=subfolder, torch_dtype=torch.bfloat16)


@torch.no_grad()
def _timed(label: str, model: Any, wan: Example, steps: int) -> tuple[Tensor, float]:
    inputs, seconds = wan.inputs(torch.bfloat16, model.device.type), []
    for count in (1, steps):  # the first step alone pays for compiling and loading kernels
        started = time.perf_counter()
        latents = _denoise(model, inputs, count).cpu()
        seconds.append(time.perf_counter() - started)
    print(f"{label}: {seconds[1]:.2f} s, after a warm-up step of {seconds[0]:.2f} s", flush=True)
    return latents, seconds[1]


def _denoise(model: Any, inputs: dict[str, Tensor], steps: int) -> Tensor:
    from diffusers import UniPCMultistepScheduler

    scheduler = UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0)
    scheduler.set_timesteps(steps, device=model.device)
    # An image-to-video model takes its conditioning in further channels.
    latents, condition = inputs["hidden_states"].float().tensor_split([model.config.out_channels], 1)
    prompt = inputs["encoder_hidden_states"]
    for t in scheduler.timesteps:
        step = {"hidden_states": torch.cat([latents, condition], 1).bfloat16(), "timestep": t.expand(len(latents))}
        prompted, unprompted = (
            model(**inputs | step | {"encoder_hidden_states": text}).sample
            for text in (prompt, torch.zeros_like(prompt))
        )
        latents = scheduler.step(unprompted + GUIDANCE * (prompted - unprompted), t, latents).prev_sample
    return latents


if __name__ == "__main__":
    raise SystemExit(main())
