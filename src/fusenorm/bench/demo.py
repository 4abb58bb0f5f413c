"""`python -m fusenorm.bench.demo`: one request to Wan, denoising and decoding, stock and then patched."""

from __future__ import annotations

import argparse
import importlib.util
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import patch, trace
from ..eager.equality import same_bits
from .outcome import show_outcome, timed
from .vae_zoo import TINY_WAN_DECODE, WAN_DECODE
from .zoo import TINY_WAN, WAN_1_3B

GUIDANCE = 5.0


class Stage(NamedTuple):
    result: Tensor
    seconds: float


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m fusenorm.bench.demo", description=__doc__)
    parser.add_argument("checkpoint", nargs="?", help="a diffusers Wan's name or folder; without one, random weights")
    parser.add_argument("--steps", type=int, default=4, help="denoising steps (default: 4)")
    parser.add_argument(
        "--picture", metavar="FILE", type=Path, default=Path("demo.png"), help="the PNG to save (default: demo.png)"
    )
    args = parser.parse_args(argv)
    if args.steps < 1:
        parser.error("--steps must be at least 1")
    if args.picture.is_dir() or not args.picture.parent.is_dir():
        parser.error(f"--picture: {args.picture} is not a file in a folder that exists")
    if importlib.util.find_spec("diffusers") is None:
        parser.error("it needs diffusers, which the bench extra installs")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    whole = replace(WAN_1_3B, name="Wan 1.3B", config=WAN_1_3B.config | {"num_layers": 30})
    wan, decode = (whole, WAN_DECODE) if device == "cuda" else (TINY_WAN, TINY_WAN_DECODE)
    if args.checkpoint is None:
        model, name = wan.build(torch.bfloat16, device), f"{wan.name} with random weights"
        vae = decode.build(torch.bfloat16, device)
    else:
        try:
            model, name = _load(args.checkpoint).to(device), args.checkpoint
            vae = _load_vae(args.checkpoint, device)
        except (OSError, ValueError) as error:
            parser.error(f"checkpoint: cannot load {args.checkpoint}: {error}")
        wan = replace(wan, config=dict(model.config), sizes=replace(wan.sizes, batch=1, text=512))
    where = torch.cuda.get_device_name() if device == "cuda" else "the CPU"
    print(f"{name} on {where}: {wan.sizes.tokens} tokens, {args.steps} UniPC steps with guidance, a random prompt")

    if vae is None:
        print("The checkpoint has no VAE, so nothing is decoded.")

    request = partial(_request, model, vae, wan.inputs(torch.bfloat16, device), args.steps)
    stock = request("stock")
    for part in [model] if vae is None else [model, vae]:
        print(patch(part))
    with trace() as calls:
        patched = request("patched")
    show_outcome(calls, *(sum(stage.seconds for stage in stages.values()) for stages in (stock, patched)))
    equal = {name: same_bits(stock[name].result, patched[name].result) for name in stock}
    for name, verdict in equal.items():
        print(f"{name} equal: {verdict}")
    if vae is not None:
        from .picture import save_picture

        save_picture(stock["video"].result, patched["video"].result, args.picture)
        print(f"Saved both results and their difference in {args.picture.resolve()}")
    return 0 if all(equal.values()) else 1


def _load(checkpoint: str) -> Any:
    """From a pipeline's repository or folder, or from the transformer's own folder."""
    from diffusers import WanTransformer3DModel

    subfolder = None if Path(checkpoint, "config.json").is_file() else "transformer"
    return WanTransformer3DModel.from_pretrained(checkpoint, subfolder=subfolder, torch_dtype=torch.bfloat16)


def _load_vae(checkpoint: str, device: str) -> Any:
    """The pipeline's, or None."""
    from diffusers import AutoencoderKLWan

    try:
        config = AutoencoderKLWan.load_config(checkpoint, subfolder="vae")
    except OSError:
        return None
    if config.get("_class_name") != "AutoencoderKLWan":  # diffusers falls back on a lone transformer's config
        return None
    return AutoencoderKLWan.from_pretrained(checkpoint, subfolder="vae", torch_dtype=torch.bfloat16).to(device)


@torch.no_grad()
def _request(model: Any, vae: Any, inputs: dict[str, Tensor], steps: int, label: str) -> dict[str, Stage]:
    """The stages, by what they make. Each follows a warm-up, which pays for compiling and loading kernels."""
    denoise = partial(_denoise, model, inputs)
    stages = {"latents": _stage(f"{label} denoising", partial(denoise, 1), partial(denoise, steps))}
    if vae is not None:
        decode = partial(_decode, vae, stages["latents"].result)
        stages["video"] = _stage(f"{label} decode", decode, decode)
    return stages


def _stage(label: str, warm_up: Callable[[], Tensor], work: Callable[[], Tensor]) -> Stage:
    first_s, (result, seconds) = timed(warm_up)[1], timed(work)
    print(f"{label}: {seconds:.2f} s, after a warm-up of {first_s:.2f} s", flush=True)
    return Stage(result, seconds)


def _decode(vae: Any, latents: Tensor) -> Tensor:
    mean, std = (latents.new_tensor(vae.config[key]).view(-1, 1, 1, 1) for key in ("latents_mean", "latents_std"))
    video: Tensor = vae.decode((latents * std + mean).bfloat16()).sample
    return video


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
