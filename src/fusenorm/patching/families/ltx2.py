"""LTX-2. A video and an audio stream each attend to themselves, to their prompt, and to each other."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...reference import Modulation
from ..feed_forwards import steps_of
from ..heads import DEFAULTS, Rope, attend, projected, rotated
from ..rewrite import Rewrite
from ..streams import Normed, add, add_and_normalise, normed, with_table
from .ltx import interleaved, per_head

UPSTREAM = "diffusers.models.transformers.transformer_ltx2"
BLOCK = f"{UPSTREAM}.LTX2VideoTransformerBlock"


class _Stream:
    """The video or the audio stream. Each branch's add is deferred, so that it fuses with the next norm."""

    def __init__(self, block: Any, prefix: str, h: Tensor, temb: Tensor) -> None:
        self._block, self._prefix, self.h = block, prefix, h
        self._tables = with_table(self._own("scale_shift_table"), temb)
        self.waiting: tuple[Tensor, Modulation | None] | None = None

    def attend_to_itself(self, angles: Any, mask: Tensor | None, **options: Any) -> None:
        shift, scale, gate = self._tables[:3]
        y = self._input("norm1", scale, shift)
        options |= {"encoder_hidden_states": None, "query_rotary_emb": angles, "attention_mask": mask}
        self.waiting = self._own("attn1")(hidden_states=y, **options), gate

    def attend_to_prompt(self, prompt: Tensor, mask: Tensor | None, temb: Tensor | None, modulated: bool) -> None:
        shift, scale, gate = self._tables[6:9] if modulated else (None, None, None)
        y = self._input("norm2", scale, shift)
        if self._block.cross_attn_adaln:
            table = self._own("prompt_scale_shift_table")
            shift, scale = table.to(y.device, self.h.dtype) if temb is None else with_table(table, temb)
            prompt = Normed(prompt).modulated(scale, shift)
        y = self._own("attn2")(y, encoder_hidden_states=prompt, query_rotary_emb=None, attention_mask=mask)
        self.waiting = y, gate

    def settled(self) -> Tensor:
        if self.waiting is not None:
            self.h, self.waiting = add(self.h, *self.waiting), None
        return self.h

    def feed_forward(self) -> Tensor:
        shift, scale, gate = self._tables[3:6]
        y = self._input("norm3", scale, shift)
        for step in steps_of(self._own("ff")):
            y = step(y)
        return add(self.h, y, gate)

    def _input(self, norm: str, scale: Modulation | None, shift: Modulation | None) -> Tensor:
        if self.waiting is None:
            return normed(self.h, self._own(norm)).modulated(scale, shift)
        (y, self.h), self.waiting = add_and_normalise(self.h, *self.waiting, self._own(norm), scale, shift), None
        return y

    def _own(self, name: str) -> Any:
        return getattr(self._block, self._prefix + name)


def block(
    self: Any, hidden_states: Tensor, audio_hidden_states: Tensor,
    encoder_hidden_states: Tensor, audio_encoder_hidden_states: Tensor, temb: Tensor, temb_audio: Tensor,
    temb_ca_scale_shift: Tensor, temb_ca_audio_scale_shift: Tensor, temb_ca_gate: Tensor, temb_ca_audio_gate: Tensor,
    temb_prompt: Any = None, temb_prompt_audio: Any = None, video_rotary_emb: Any = None, audio_rotary_emb: Any = None,
    ca_video_rotary_emb: Any = None, ca_audio_rotary_emb: Any = None,
    encoder_attention_mask: Any = None, audio_encoder_attention_mask: Any = None,
    self_attention_mask: Any = None, audio_self_attention_mask: Any = None,
    a2v_cross_attention_mask: Any = None, v2a_cross_attention_mask: Any = None,
    use_a2v_cross_attention: bool = True, use_v2a_cross_attention: bool = True,
    perturbation_mask: Any = None, all_perturbed: Any = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    video, audio = _Stream(self, "", hidden_states, temb), _Stream(self, "audio_", audio_hidden_states, temb_audio)
    perturbation = (
        {"perturbation_mask": perturbation_mask, "all_perturbed": all_perturbed} if self.perturbed_attn else {}
    )
    video.attend_to_itself(video_rotary_emb, self_attention_mask, **perturbation)
    audio.attend_to_itself(audio_rotary_emb, audio_self_attention_mask, **perturbation)
    video.attend_to_prompt(encoder_hidden_states, encoder_attention_mask, temb_prompt, self.video_cross_attn_adaln)
    audio.attend_to_prompt(
        audio_encoder_hidden_states, audio_encoder_attention_mask, temb_prompt_audio, self.audio_cross_attn_adaln
    )
    if use_a2v_cross_attention or use_v2a_cross_attention:
        # Each norm feeds a modulation for each direction: rows 0 and 1 of its table, and rows 2 and 3.
        v = normed(video.settled(), self.audio_to_video_norm)
        a = normed(audio.settled(), self.video_to_audio_norm)
        v_table, a_table = self.video_a2v_cross_attn_scale_shift_table, self.audio_a2v_cross_attn_scale_shift_table
        v_rows, a_rows = (
            with_table(v_table[:4], temb_ca_scale_shift),
            with_table(a_table[:4], temb_ca_audio_scale_shift),
        )
        if use_a2v_cross_attention:
            y = self.audio_to_video_attn(
                v.modulated(v_rows[0], v_rows[1]), encoder_hidden_states=a.modulated(a_rows[0], a_rows[1]),
                query_rotary_emb=ca_video_rotary_emb, key_rotary_emb=ca_audio_rotary_emb,
                attention_mask=a2v_cross_attention_mask,
            )  # fmt: skip
            video.waiting = y, with_table(v_table[4:], temb_ca_gate)[0]
        if use_v2a_cross_attention:
            y = self.video_to_audio_attn(
                a.modulated(a_rows[2], a_rows[3]), encoder_hidden_states=v.modulated(v_rows[2], v_rows[3]),
                query_rotary_emb=ca_audio_rotary_emb, key_rotary_emb=ca_video_rotary_emb,
                attention_mask=v2a_cross_attention_mask,
            )  # fmt: skip
            audio.waiting = y, with_table(a_table[4:], temb_ca_audio_gate)[0]
        del v, a
    return video.feed_forward(), audio.feed_forward()


def attention(
    self: Any, hidden_states: Tensor, encoder_hidden_states: Tensor | None = None, attention_mask: Tensor | None = None,
    query_rotary_emb: Any = None, key_rotary_emb: Any = None,
) -> Tensor:  # fmt: skip
    context = hidden_states if encoder_hidden_states is None else encoder_hidden_states
    logits = None if self.to_gate_logits is None else self.to_gate_logits(hidden_states)
    q, k, v = self.to_q(hidden_states), self.to_k(context), self.to_v(context)
    q = _heads(self, q, self.norm_q, query_rotary_emb)
    k = _heads(self, k, self.norm_k, query_rotary_emb, key_rotary_emb)
    y = _attend(self, q, k, v, attention_mask)
    del q, k, v
    return _gated(self, y, logits)


def perturbed_attention(
    self: Any, hidden_states: Tensor, encoder_hidden_states: Tensor | None = None, attention_mask: Tensor | None = None,
    query_rotary_emb: Any = None, key_rotary_emb: Any = None,
    *, perturbation_mask: Any = None, all_perturbed: Any = None,
) -> Tensor:  # fmt: skip
    """Where the perturbation mask is 0, the values stand in for the attention's result."""
    context = hidden_states if encoder_hidden_states is None else encoder_hidden_states
    logits = None if self.to_gate_logits is None else self.to_gate_logits(hidden_states)
    v = self.to_v(context)
    if all_perturbed or (all_perturbed is None and perturbation_mask is not None and not perturbation_mask.any()):
        return _gated(self, v, logits)
    q, k = self.to_q(hidden_states), self.to_k(context)
    q = _heads(self, q, self.norm_q, query_rotary_emb)
    k = _heads(self, k, self.norm_k, query_rotary_emb, key_rotary_emb)
    y = _attend(self, q, k, v, attention_mask)
    del q, k
    y = y if perturbation_mask is None else torch.lerp(v, y, perturbation_mask)
    del v
    return _gated(self, y, logits)


def _heads(self: Any, x: Tensor, norm: Any, angles: Sequence[Tensor] | None, own: Any = None) -> Tensor:
    """The keys are rotated only if the queries are, and by their own tables if they have any."""
    rope, heads = None, self.heads
    if angles is not None and self.rope_type == "interleaved":
        rope = interleaved(own or angles, heads)
    elif angles is not None and self.rope_type == "split":
        cos, sin = (t.transpose(1, 2) if t.ndim == 4 else t.unsqueeze(-2) for t in own or angles)
        rope, heads = Rope(cos, sin, interleaved=False, arithmetic="addcmul", widened=True), cos.shape[-2]
    return torch.unflatten(rotated(normed(x, norm), rope, heads).flatten(2), 2, (self.heads, -1))


def _attend(self: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
    return attend(self, q, k, v.unflatten(2, (self.heads, -1)), per_head(self, mask, v), **DEFAULTS)


def _gated(self: Any, y: Tensor, logits: Tensor | None) -> Tensor:
    if logits is not None:
        y = (y.unflatten(2, (self.heads, -1)) * (2.0 * logits.sigmoid())[..., None]).flatten(2)
    return projected(self, y)


_ROPES = (f"{UPSTREAM}.apply_interleaved_rotary_emb", f"{UPSTREAM}.apply_split_rotary_emb")
REWRITES = (
    Rewrite(BLOCK, block, (f"{BLOCK}.get_mod_params",)),
    Rewrite(f"{UPSTREAM}.LTX2Attention", attention, _ROPES, f"{UPSTREAM}.LTX2AudioVideoAttnProcessor"),
    Rewrite(f"{UPSTREAM}.LTX2Attention", perturbed_attention, _ROPES, f"{UPSTREAM}.LTX2PerturbedAttnProcessor"),
)
