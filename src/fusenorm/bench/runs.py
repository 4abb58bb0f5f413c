"""Training runs of real models, as people train: fp32 weights or adapters, autocast and AdamW."""

from __future__ import annotations

import contextlib
import importlib
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..runtime.waiting import settled
from . import models
from .case import Maker
from .contenders import as_contender, each_of
from .example import Example
from .field import QWEN3
from .inputs import Sizes
from .peers import PEERS
from .timing import Work, differing_share, passes_ms, peak_bytes
from .vae_zoo import UNETS
from .zoo import FLUX, WAN_1_3B

STEPS = 50  # after which `fusenorm.compile` is compared with eager
FEW_STEPS = 5  # for the others: `patch` trains in the stock code, and the peers differ from their first step on
_RANK = 16


@dataclass(frozen=True)
class Run(Example):
    """With `has_lora`, each linear layer but a language model's head gets one, and the blocks are checkpointed."""

    has_lora: bool = False
    gigabytes: float = 0  # about how many it takes on the GPU to warm up

    def compiled_by_pytorch(self, model: Any) -> None:
        model.compile(dynamic=False)

    @property
    def has_labels(self) -> bool:
        return self.cls.endswith("ForCausalLM")


_MODELS = {
    "Wan 1.3B, 4 blocks, 17 frames": (WAN_1_3B.cls, WAN_1_3B.config, Sizes(grid=(5, 30, 52))),
    "Flux, 1 + 2 blocks": (FLUX.cls, FLUX.config | {"num_layers": 1, "num_single_layers": 2}, FLUX.sizes),
    "SD 1.5": (UNETS[1].cls, UNETS[1].config, UNETS[1].sizes),
    "ViT-B, 6 blocks, batch 64": ("transformers.ViTModel", {"num_hidden_layers": 6}, Sizes(64, text=197)),
    "Qwen3 0.6B, 8 blocks": ("transformers.Qwen3ForCausalLM", QWEN3 | {"use_cache": False}, Sizes(2, text=2048)),
}
_GIGABYTES = {"Full fine-tuning": (7, 9, 10, 4, 15), "LoRA": (4, 4, 4, 2, 11)}  # of each model
# A whole UNet and its backward would take `torch.compile` many minutes.
CASES = [
    Run(f"{kind}: {name}", *model, compiled=name != "SD 1.5", exact="exact", has_lora=kind == "LoRA", gigabytes=size)
    for kind, sizes in _GIGABYTES.items()
    for (name, model), size in zip(_MODELS.items(), sizes, strict=True)
]


def names_for(run: Run) -> list[str]:
    liger = ["liger"] * (run.has_labels and not run.has_lora and PEERS["liger"].installed)
    return ["eager", *["compile"] * run.compiled, "fusenorm", "exact", *liger]


def warm_ups(run: Run) -> dict[str, float]:
    return {name: run.gigabytes * 1e9 for name in names_for(run)[1:] if name != "fusenorm"}


def warm(run: Run, name: str, device: str) -> None:
    """No compiler sees the optimiser, so it is one that keeps no state."""
    models.rehearse(prepare(run if name == "compile" else models.shortened(run), name, device, torch.optim.SGD)[0])
    models.release()


def measure(run: Run, device: str) -> dict[str, Any]:
    steps: dict[str, Work] = {}
    paths, want = set[str](), dict[int, list[Tensor]]()  # eager's losses and weights, by the number of steps

    def first_steps(name: str) -> dict[str, float]:
        (step, trained), losses = prepare(run, name, device), list[Tensor]()
        for count in (FEW_STEPS, STEPS) if name in ("eager", "exact") else (FEW_STEPS,):
            # Reading a loss waits for the GPU, as a timed step does. So the way is chosen in the loop that is timed.
            losses += [step().cpu() for _ in range(count - len(losses))]
            outcome = [*losses, *(weight.detach() for weight in trained)]
            if name == "eager":
                want[count] = [t.clone() for t in outcome]
        differing = differing_share(outcome, want[len(losses)])
        peak, calls = settled(lambda: peak_bytes(step))
        paths.update(call.path for call in calls if call.op in ("graph", "chain", "loss"))
        steps[name] = step
        return {"loss": float(losses[0]), "peak_mb": peak / 1e6, "differing": differing}

    measured = each_of(names_for(run), first_steps)
    measured["ms"] = passes_ms(steps)
    steps.clear()
    want.clear()
    models.release()
    return {"case": run.name, "path": "+".join(sorted(paths))} | measured


def prepare(run: Run, name: str, device: str, optimizing: Any = torch.optim.AdamW) -> tuple[Work, list[Tensor]]:
    """A function that takes one step and returns its loss, and the weights. Each contender starts from the same."""
    dtype = torch.bfloat16 if run.has_lora else torch.float32
    model, inputs = run.build(dtype, device).train(), run.inputs(dtype, device)
    if run.has_labels:
        inputs = {"input_ids": inputs["input_ids"], "labels": inputs["input_ids"]}
    model = _with_lora(model, device) if run.has_lora else model.requires_grad_()
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    around = _with_liger(model) if name == "liger" else contextlib.nullcontext()
    model, optimizer = as_contender(run, model, name), optimizing(trained, lr=1e-5)

    def step() -> Tensor:
        with repeatable_attention(), around:
            with torch.autocast(device, torch.bfloat16):
                result = model(**inputs)[0]
                loss: Tensor = result if run.has_labels else result.float().square().mean()
            torch.autograd.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step, trained


def _with_lora(model: Any, device: str) -> Any:
    peft, new = importlib.import_module("peft"), Maker(device)
    targets = [name for name, layer in model.named_modules() if type(layer) is nn.Linear and name != "lm_head"]
    peft.inject_adapter_in_model(peft.LoraConfig(r=_RANK, lora_alpha=_RANK, target_modules=targets), model)
    for weight in model.parameters():
        if weight.requires_grad:  # half of them start as zeros, which would keep the adapters out of the first loss
            weight.data = 0.01 * new(*weight.shape).float()
    (getattr(model, "enable_gradient_checkpointing", None) or model.gradient_checkpointing_enable)()
    return model


def _with_liger(model: Any) -> Any:
    """Liger also changes the globals of the model's file. They hold only inside the context that this returns."""
    names = vars(sys.modules[type(model).__module__])
    with mock.patch.dict(names):
        importlib.import_module("liger_kernel.transformers").apply_liger_kernel_to_qwen3(model=model)
        changed = dict(names)
    return mock.patch.dict(names, changed)


@contextlib.contextmanager
def repeatable_attention() -> Iterator[None]:
    """Flash attention where it can run, with a backward that gives the same bits each time."""
    settings: Any = torch.utils.deterministic
    before = torch.are_deterministic_algorithms_enabled(), settings.fill_uninitialized_memory
    torch.use_deterministic_algorithms(True)
    settings.fill_uninitialized_memory = False
    try:
        with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]):
            yield
    finally:
        torch.use_deterministic_algorithms(before[0])
        settings.fill_uninitialized_memory = before[1]
