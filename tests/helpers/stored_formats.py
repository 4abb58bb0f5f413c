"""Write a sample of each format that users keep: `python stored_formats.py FOLDER`. `test_stored.py` opens them.

The samples in tests/stored stand for users' files, so they are never written again. A new format gets new samples.
Write those on a CPU, and with an old PyTorch, which cannot read what a newer one exports.
"""

import os
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import offline
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import fusenorm
from fusenorm import Norm
from fusenorm.compat import flaggems, wangp
from fusenorm.norm import ModuleRMSNorm, NarrowedNorm, RoundedNorm
from fusenorm.runtime import tuning

D = 16
TUNED_DEVICE, TUNED_WARPS = "NVIDIA H100 80GB HBM3, Triton 3.6.0", 16


def stock_modules():
    """One for each thing that `patch` installs, and each class of fusenorm's that a model can hold."""
    from diffusers.models.normalization import AdaLayerNormContinuous

    with torch.no_grad():
        hooked = nn.utils.weight_norm(nn.Linear(D, D))
    layers = hooked, nn.LayerNorm(D), nn.RMSNorm(D), fusenorm.nn.LayerNorm(D), fusenorm.nn.RMSNorm(D)
    parametrization = fusenorm.nn.weight_norm(nn.Linear(D, D)).parametrizations.weight[0]
    modules = {"layers": nn.Sequential(*layers), "adaln": AdaLayerNormContinuous(D, D), "weight": parametrization}
    return nn.ModuleDict(modules).requires_grad_(False)


def norms(weight):
    return [
        Norm("layer", weight, weight, 1e-5),
        ModuleRMSNorm("rms", weight),
        RoundedNorm("rms_unfused", weight, upcast=True, unit_offset=True),
        NarrowedNorm("rms_unfused", weight),
    ]


def rotate_by_axes(x, table):
    cache = SimpleNamespace(num_attention_heads=2, pad_size=0, rope_axes=[0])
    return wangp.split_rope(x, cache, SimpleNamespace(grid_sizes=[x.shape[1]], axis_cos=[table], axis_sin=[table]))


class Operations(nn.Module):
    """It calls each forward operation that has an operator, and with `writes`, the operator that takes destinations."""

    def forward(self, x, table, weight, index, writes=True):
        tables, angles = table[None], table[:, None, : D // 4].detach()
        y, h = fusenorm.add_norm_modulate(x, x, Norm("layer", weight), gate=weight, scale=(weight, x), shift=weight)
        y = fusenorm.norm_modulate(y, Norm("rms_unfused"), scale=tables, index=index, scale_offset=0.5)
        q = fusenorm.norm_rope(h.unflatten(2, (2, -1)), angles, angles, interleaved=True, norm=Norm("rms"))
        results = [y, q, fusenorm.weight_norm(table, table[:, :1])]
        if writes:
            results += fusenorm.add_norm_modulate(x, y, Norm("rms"), residual_out=h.clone())
            results += [rotate_by_axes(x.clone(), table[:, : D // 2])]
        return results


def operands(device):
    shapes = (1, 3, D), (3, D), (D,)
    return [*(torch.randn(shape, device=device) for shape in shapes), torch.tensor([[2, 0, 2]], device=device)]


class Recorder(TorchDispatchMode):
    """Keeps each call of an operator of fusenorm's: its name, its text, its tensors, and what it returns and writes."""

    _fusenorm_passive = True  # the kernels stay on

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace != "fusenorm":
            return func(*args, **kwargs or {})
        text, *lists = args
        before = [[t.detach().clone() for t in tensors] for tensors in lists]
        returned = func(*args)
        after = [t.detach().clone() for t in results_of(returned, lists)]
        self.calls.append((func.__name__.partition(".")[0], text, before, after))
        return returned


def results_of(returned, lists):
    return returned if len(lists) == 1 else [returned, *lists[1]]


def tuned_launches():
    """The launches of calls that reach each kind of kernel in the tuning file."""
    new = partial(torch.empty, dtype=torch.bfloat16)
    x, q, v, angles = new(1, 32, 128), new(1, 32, 2, 64), new(32, 256), new(32, 1, 32)
    rope = partial(fusenorm.norm_rope, q, angles, angles)
    calls = [
        *(partial(fusenorm.norm_modulate, x, Norm(kind)) for kind in ("layer", "rms", "rms_unfused")),
        partial(fusenorm.gated_add, x.float(), x),
        partial(fusenorm.add_norm_modulate, new(1, 128, 32).mT, x, Norm("layer")),
        partial(rope, interleaved=False, norm=Norm("rms")),
        partial(rope, interleaved=True, norm=Norm("rms"), across_heads=True),
        partial(rotate_by_axes, x, new(32, 64)),
        partial(fusenorm.weight_norm, v, new(32)),
        partial(fusenorm.weight_norm, new(8192, 32), new(32), 1),
        partial(flaggems.weight_norm_interface_backward, v, v, new(32), new(32).float(), 0),
    ]
    return [launch for call in calls for launch in offline.launches_of(call)]


class FeatureMaps(nn.Module):
    """The operations on feature maps, and a patched norm."""

    def __init__(self):
        super().__init__()
        self.norm = nn.RMSNorm(D).requires_grad_(False)

    def forward(self, x, weight):
        return fusenorm.group_norm(x, 2, weight, weight), fusenorm.channel_norm(x, "l2", weight), self.norm(x)


def feature_maps(device):
    return torch.randn(1, 8, 4, D, device=device), torch.randn(8, device=device)


def blocks():
    return nn.Sequential(*[nn.Sequential(nn.LayerNorm(D), nn.Linear(D, D)) for _ in range(2)]).requires_grad_(False)


def write_compiled(folder):
    """A model that was compiled and has run, and a program with the operations on feature maps."""
    fusenorm.compile(model := blocks(), strict=True)
    model(torch.randn(3, D))
    torch.save(model, folder / "pickle-1-compiled.pt")
    fusenorm.patch(model := FeatureMaps(), strict=True)
    export(model, feature_maps("cpu"), folder / "exported-1-feature-maps.pt2")


def write_replayed(folder):
    """A compiled model whose outer module has a site too."""
    fusenorm.compile(model := blocks(), strict=True)
    model(torch.randn(3, D))
    torch.save(model, folder / "pickle-1-outer-sites.pt")


def export(model, inputs, path):
    program = torch.export.export(model, tuple(inputs))
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it holds this file's path
    torch.export.save(program, path)


def main(folder):
    torch.manual_seed(0)
    fusenorm.patch(modules := stock_modules(), strict=True)
    torch.save({"modules": modules, "norms": norms(torch.randn(D))}, folder / "pickle-1.pt")

    export(Operations(), operands("cpu"), folder / "exported-1.pt2")
    write_compiled(folder)
    write_replayed(folder)

    *floats, index = operands("cpu")
    with mock.patch.dict(os.environ, TRITON_INTERPRET="0"), Recorder() as recorder:
        Operations()(*floats, index)
        with mock.patch("torch.compiler._is_compiling_flag", True):  # or a CPU's gradients would be PyTorch's own
            results = Operations()(*[t.requires_grad_() for t in floats], index, writes=False)
        torch.autograd.grad(results, floats, [torch.randn_like(t) for t in results])
    torch.save(list({call[1]: call for call in recorder.calls}.values()), folder / "operator-calls-1.pt")

    with tuning.trying({}) as rules:
        tuned_launches()
    with mock.patch.object(tuning, "path", lambda: folder / "tuning-1-kernels.json"):
        tuning.save(TUNED_DEVICE, {kernel: rule._replace(warps=TUNED_WARPS) for kernel, rule in rules.items()})
    (folder / "tuning-1-kernels.json.lock").unlink(missing_ok=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
