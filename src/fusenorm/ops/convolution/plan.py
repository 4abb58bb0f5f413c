"""Which variant each signature takes."""

from __future__ import annotations

from typing import Any

import torch

from ...runtime.cache import remember
from ...runtime.trace import Call
from ...runtime.waiting import may_stall, stall
from .operands import Convolution, Pads
from .trial import Choice, challenge, choose

AS_EAGER = Call("convolution", "torch", "no channels-last variant has matched eager bit for bit at this size")

_choices: dict[Any, Choice] = {}


def choice_for(device: torch.device, convolution: Convolution, pads: Pads, settings: tuple[Any, ...]) -> Choice | None:
    """`pads` are zeros of the input that need not be written out, and `settings` are `cudnn_settings()`."""
    key = device, convolution, pads, settings
    if (choice := _choices.get(key)) is None and may_stall():
        with stall():
            choice = choose(device, convolution, pads)
        if choice is not None:
            remember(_choices, key, choice)
    while choice is not None and choice.rivals and (settled := challenge(device, convolution, pads, choice)):
        choice = remember(_choices, key, settled)
    return choice
