"""Wan models with random weights and example inputs, for the benchmark, the demo and the tests."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

_TINY = {"num_attention_heads": 3, "attention_head_dim": 32, "in_channels": 4, "out_channels": 4}
_TINY |= {"text_dim": 20, "freq_dim": 16, "ffn_dim": 160, "rope_max_seq_len": 64}


@dataclass(frozen=True)
class Wan:
    name: str
    blocks: int
    config: dict[str, Any] = field(hash=False)
    latent: tuple[int, ...] = (1, 16, 21, 60, 104)  # 832 x 480 with 81 frames, which is 32,760 tokens
    text_tokens: int = 512
    per_token: bool = False  # TI2V's timestep

    def build(self, dtype: torch.dtype, device: str) -> Any:
        """The model, with the dtypes that `from_pretrained` gives: buffers and a few modules stay fp32."""
        from diffusers import WanTransformer3DModel

        with torch.random.fork_rng([torch.cuda.current_device()] if device == "cuda" else []), torch.device(device):
            torch.manual_seed(0)
            model: nn.Module = WanTransformer3DModel(num_layers=self.blocks, **self.config)
            for name, parameter in model.named_parameters():
                if parameter.ndim == 1:  # weights of one and biases of zero would hide a wrong rounding
                    parameter.data += 0.1 * torch.randn_like(parameter)
                kept = {"time_embedder", "scale_shift_table", "norm1", "norm2", "norm3"} & set(name.split("."))
                parameter.data = parameter.data.to(torch.float32 if kept else dtype)
        return model.eval().requires_grad_(False)

    def inputs(self, dtype: torch.dtype, device: str) -> dict[str, Tensor]:
        generator = torch.Generator().manual_seed(0)

        def rand(*shape: int) -> Tensor:
            return torch.randn(shape, generator=generator).to(device, dtype)

        batch, _, frames, height, width = self.latent
        timestep = torch.linspace(900, 400, batch, device=device)
        if self.per_token:  # the first frame is the clean image that the video starts from
            per_frame = (height // 2) * (width // 2)
            timestep = timestep[:, None].repeat(1, frames * per_frame)
            timestep[:, :per_frame] = 0
        text = rand(batch, self.text_tokens, self.config.get("text_dim", 4096))
        inputs = {"hidden_states": rand(*self.latent), "timestep": timestep, "encoder_hidden_states": text}
        if self.config.get("image_dim"):
            inputs["encoder_hidden_states_image"] = rand(batch, 5, self.config["image_dim"])
        return inputs


WAN_1_3B = Wan("Wan 1.3B", 30, {"num_attention_heads": 12, "ffn_dim": 8960})
WAN_14B = Wan("Wan 14B", 40, {"num_attention_heads": 40, "ffn_dim": 13824})
WAN_TI2V_5B = Wan(
    "Wan TI2V 5B",
    30,
    {"num_attention_heads": 24, "ffn_dim": 14336, "in_channels": 48, "out_channels": 48},
    latent=(1, 48, 31, 44, 80),  # 1280 x 704 with 121 frames, which is 27,280 tokens
    per_token=True,
)
TINY = Wan("a tiny Wan", 2, _TINY, latent=(2, 4, 2, 4, 6), text_tokens=7)
TINY_TI2V = replace(TINY, per_token=True)
TINY_I2V = replace(TINY, config=_TINY | {"image_dim": 12, "added_kv_proj_dim": 96}, text_tokens=512)
