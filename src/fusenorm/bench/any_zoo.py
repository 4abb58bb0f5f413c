"""The benchmark's cases for `fusenorm.compile`: real widths and token counts, of models that have no rewrite."""

from __future__ import annotations

import importlib
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from ..recognition.blocks import repeated_blocks
from .example import Example
from .inputs import Inputs, Sizes
from .plain_dit import Fp8Linear
from .vae_zoo import DECODES
from .zoo import LANGUAGE


@dataclass(frozen=True)
class InFp8(Example):
    """The linear layers of its blocks are `Fp8Linear`."""

    def build(self, dtype: torch.dtype, device: str) -> Any:
        model = super().build(dtype, device)
        for parent in [module for block in repeated_blocks(model).values() for module in block.modules()]:
            for name, child in parent.named_children():
                if isinstance(child, nn.Linear):
                    setattr(parent, name, Fp8Linear(child))
        return model


@dataclass(frozen=True)
class WithStaticCache(Example):
    """A pass is the prompt and then `new_tokens` greedy steps. It gives the logits of each."""

    def inputs(self, dtype: torch.dtype, device: str) -> Inputs:
        cache = importlib.import_module("transformers").StaticCache(self._whole_config(), self.sizes.text + 64)
        return {"input_ids": super().inputs(dtype, device)["input_ids"], "past_key_values": cache}

    def run(self, model: Any, inputs: Inputs) -> tuple[Tensor, ...]:
        tokens, cache, logits = inputs["input_ids"], inputs["past_key_values"], []
        with torch.no_grad():
            cache.reset()
            for _ in range(1 + self.new_tokens):
                logits.append(model(input_ids=tokens, past_key_values=cache).logits[:, -1:])
                tokens = logits[-1].argmax(-1)
        return tuple(logits)


_1024 = Sizes(grid=(1, 64, 64))
_CHROMA = "diffusers.ChromaTransformer2DModel", {"num_layers": 2, "num_single_layers": 4}, _1024
PLAIN_DIT = Example(
    "A plain DiT, 4 blocks", "fusenorm.bench.plain_dit.PlainDiT", {"num_layers": 4}, _1024, exact="exact"
)
ANY_MODEL = [
    Example(
        "SD 3.5, 5 blocks",
        "diffusers.SD3Transformer2DModel",
        {"num_layers": 5, "num_attention_heads": 38, "caption_projection_dim": 2432}
        | {"pos_embed_max_size": 192, "qk_norm": "rms_norm"},
        replace(_1024, batch=2, text=333),
        exact="exact",
    ),
    Example("Chroma, 2 + 4 blocks", *_CHROMA, exact="exact"),
    InFp8("Chroma in fp8, 2 + 4 blocks", *_CHROMA, exact="exact"),
    Example(
        "CogVideoX, 3 blocks",
        "diffusers.CogVideoXTransformer3DModel",
        {"num_layers": 3, "num_attention_heads": 48, "use_rotary_positional_embeddings": True},
        Sizes(grid=(13, 30, 45), text=226),
        exact="exact",
    ),
    PLAIN_DIT,
    replace(next(case for case in DECODES if case.name.startswith("Flux decode")), compiled=False, exact="backend"),
]
HOST_BOUND = [
    # `patch` has next to nothing to gain here, and must cost next to nothing.
    Example("GPT-2, 1 x 64", "transformers.GPT2Model", {}, Sizes(text=64), exact="exact"),
    Example("ViT, batch 8", "transformers.ViTModel", {}, Sizes(8), exact="exact"),
    Example(
        "DDPM for CIFAR-10, batch 16",
        "diffusers.UNet2DModel",
        {"block_out_channels": (128, 256, 256, 256), "attention_head_dim": None}
        | {"down_block_types": ("DownBlock2D", "AttnDownBlock2D", "DownBlock2D", "DownBlock2D")}
        | {"up_block_types": ("UpBlock2D", "UpBlock2D", "AttnUpBlock2D", "UpBlock2D")},
        Sizes(16, (1, 32, 32)),
        compiled=False,
        exact="exact",
    ),
    WithStaticCache(
        "Llama 8B, 8 blocks, 32 steps with a static cache",
        LANGUAGE[0].cls,
        LANGUAGE[0].config | {"num_hidden_layers": 8},
        Sizes(text=8),
        new_tokens=32,
        exact="exact",
    ),
]
