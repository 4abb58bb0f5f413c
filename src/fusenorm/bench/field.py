"""Models as people run them, at real width with random weights, each with the best set-up that PyTorch has for it."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from .case import tensors_in
from .example import Example
from .inputs import Inputs, Sizes
from .vae_zoo import UNETS
from .zoo import FLUX, WAN_1_3B


def _graphed(model: Any) -> None:
    model.compile(dynamic=False, mode="reduce-overhead")


def _whole(model: Any) -> None:
    model.compile(dynamic=False)


def _by_blocks(model: Any) -> None:
    model.compile_repeated_blocks(dynamic=False)


def _tuned_by_blocks(model: Any) -> None:
    model.compile_repeated_blocks(dynamic=False, options={"coordinate_descent_tuning": True})


def _channels_last(model: Any) -> None:
    _graphed(model.to(memory_format=torch.channels_last))


def _decoder(model: Any) -> None:
    _whole(model.decoder)


def _static_cache(model: Any) -> None:
    """`generate` then compiles its steps, with CUDA graphs."""
    model.generation_config.cache_implementation = "static"


@dataclass(frozen=True)
class InTheField(Example):
    best: Callable[[Any], None] = _graphed
    stored_as: Callable[[Any], None] | None = None  # quantises it
    given: Mapping[str, tuple[int, ...]] | None = field(default=None, hash=False)  # the shapes of its inputs

    def build(self, dtype: torch.dtype, device: str) -> Any:
        model = super().build(dtype, device)
        if self.cls.startswith("timm."):
            model.to(dtype)  # its buffers too
        if self.stored_as is not None:
            self.stored_as(model)
        return model

    def inputs(self, dtype: torch.dtype, device: str) -> Inputs:
        if self.given is None:
            return {name: x for name, x in super().inputs(dtype, device).items() if name != "attention_mask"}
        seeded = torch.Generator().manual_seed(0)
        return {name: torch.randn(shape, generator=seeded).to(device, dtype) for name, shape in self.given.items()}

    def run(self, model: Any, inputs: Inputs) -> tuple[Tensor, ...]:
        """Copies, since PyTorch's CUDA graphs overwrite their results."""
        return tuple(t.clone() for t in tensors_in(super().run(model, inputs)))

    def compiled_by_pytorch(self, model: Any) -> None:
        self.best(model)


def _is_in_a_block(layer: nn.Module, name: str) -> bool:
    return "transformer_blocks" in name and type(layer) is nn.Linear


def _in_fp8(model: Any) -> None:
    """torchao would turn on Inductor's tuning for the whole process, and so for later cases too."""
    ao = importlib.import_module("torchao.quantization")
    config = ao.Float8DynamicActivationFloat8WeightConfig(granularity=ao.PerRow(), set_inductor_config=False)
    ao.quantize_(model, config, _is_in_a_block)


def _in_q4_k(model: Any) -> None:
    """A block of 256 weights has 144 bytes. They are random, but for its two scales."""
    kind = importlib.import_module("gguf").GGMLQuantizationType.Q4_K
    utils, seeded = importlib.import_module("diffusers.quantizers.gguf.utils"), torch.Generator().manual_seed(0)
    for name, old in [(name, layer) for name, layer in model.named_modules() if _is_in_a_block(layer, name)]:
        blocks = torch.randint(
            256, (old.out_features, old.in_features // 256, 144), dtype=torch.uint8, generator=seeded
        )
        blocks[..., :4] = torch.tensor([4e-5, 3e-4], dtype=torch.float16).view(torch.uint8)
        new = utils.GGUFLinear(old.in_features, old.out_features, True, old.weight.dtype, "meta")
        new.weight, new.bias = utils.GGUFParameter(blocks.flatten(1).to(old.weight.device), quant_type=kind), old.bias
        model.set_submodule(name, new)


def _case(name: str, cls: str, config: dict[str, Any], sizes: Sizes | None = None, **rest: Any) -> InTheField:
    return InTheField(f"In the field: {name}", cls, config, sizes or Sizes(), exact="exact", **rest)


_SDXL, _SD15 = UNETS
_FLUX = FLUX.cls, {"num_layers": 2, "num_single_layers": 4}, FLUX.sizes
_T5 = {"d_model": 4096, "d_kv": 64, "d_ff": 10240, "num_layers": 4, "num_heads": 64, "feed_forward_proj": "gated-gelu"}
_MOE = {"num_hidden_layers": 2, "vocab_size": 2000, "head_dim": 128, "use_cache": False}
QWEN3 = {
    "hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 8, "num_attention_heads": 16,
    "num_key_value_heads": 8, "head_dim": 128, "tie_word_embeddings": True,
}  # fmt: skip
FIELD = [
    _case("SD 1.5", _SD15.cls, _SD15.config, _SD15.sizes),
    _case("SDXL", _SDXL.cls, _SDXL.config, _SDXL.sizes),
    _case("BERT", "transformers.BertModel", {}, Sizes(8, text=128)),
    _case("T5-XXL's encoder, 4 blocks", "transformers.T5EncoderModel", _T5, Sizes(text=512)),
    _case("Qwen3-MoE, 2 blocks", "transformers.Qwen3MoeModel", _MOE, Sizes(4, text=1024), best=_whole),
    _case(
        "Qwen3 0.6B, 8 blocks, 32 tokens",
        "transformers.Qwen3ForCausalLM",
        QWEN3,
        Sizes(text=16),
        new_tokens=32,
        best=_static_cache,
    ),
    _case(
        "ResNet-50",
        "timm.create_model",
        {"model_name": "resnet50"},
        given={"x": (64, 3, 224, 224)},
        best=_channels_last,
        needs=("timm",),
    ),
    _case(
        "Oobleck's decoder",
        "diffusers.AutoencoderOobleck",
        {},
        method="decode",
        given={"z": (1, 64, 256)},
        best=_decoder,
    ),
    _case("Flux in GGUF, 2 + 4 blocks", *_FLUX, stored_as=_in_q4_k, best=_by_blocks, needs=("gguf",)),
    _case("Flux in torchao's fp8, 2 + 4 blocks", *_FLUX, stored_as=_in_fp8, best=_tuned_by_blocks, needs=("torchao",)),
]
# A model that is cut overstates the work between its blocks. For images, SDXL above is whole.
WHOLE = [
    InTheField(
        "Wan 1.3B, all 30 blocks",
        WAN_1_3B.cls,
        WAN_1_3B.config | {"num_layers": 30},
        WAN_1_3B.sizes,
        exact="exact",
        best=_by_blocks,
    ),
    InTheField(
        "Qwen3 0.6B, all 28 blocks, 16 tokens",
        "transformers.Qwen3ForCausalLM",
        QWEN3 | {"num_hidden_layers": 28},
        Sizes(text=16),
        new_tokens=16,
        exact="exact",
        best=_static_cache,
    ),
]
