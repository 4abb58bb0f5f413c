"""The table in docs/models.md says what `patch` does."""

import inspect
import re
from pathlib import Path

import diffusers
import pytest
import torch

from fusenorm.bench.zoo import DIFFUSION
from fusenorm.patching import families
from fusenorm.patching.registry import rewrite_of

_ROWS = [line.split("|")[2:4] for line in (Path(__file__).parents[2] / "docs/models.md").read_text().splitlines()]
TABLE = {cls: row[1] for row in _ROWS if len(row) == 2 for cls in re.findall(r"`(\w+)`", row[0])}
FORWARDS = {rewrite.forward for rewrite in families.REWRITES}
CONVOLUTIONAL = {rewrite.forward for rewrite in (*families.autoencoders.REWRITES, *families.unet_resnet.REWRITES)}


def rewritten(module):
    """What the table calls this module, or None if no family rewrites it."""
    rewrite = rewrite_of(module)
    if rewrite is None or rewrite.forward not in FORWARDS or not rewrite.recognises(module) or rewrite.obstacle(module):
        return None
    if rewrite.forward in CONVOLUTIONAL:
        return "convolutions"
    return "attention" if rewrite.processor else f"`{type(module).__name__}`"


@pytest.mark.parametrize("name", TABLE)
def test_each_row(name):
    cls = getattr(diffusers, name)
    short = dict.fromkeys(("num_layers", "num_single_layers", "n_layers"), 1) | {"vace_layers": [0]}
    with torch.device("meta"):
        model = cls(**{key: value for key, value in short.items() if key in inspect.signature(cls.__init__).parameters})
    assert set(map(rewritten, model.modules())) - {None} == set(TABLE[name].strip().split(", "))


def test_every_model_of_the_benchmark_has_a_row():
    assert {example.cls.removeprefix("diffusers.") for example in DIFFUSION} <= set(TABLE)
