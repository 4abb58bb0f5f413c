"""Typical code around a norm, and the calls of `fusenorm::chain` that the compiler's passes make of it."""

import contextlib
from unittest import mock

import compiling
import offline
import torch
import torch.nn.functional as F

from fusenorm.compiler.passes import allow_list
from fusenorm.ops.chain import functions
from fusenorm.runtime import device


def rows(new, length, width):
    return new(2, length, width), new(2, length, width), new(2, 1, 3 * width)


def heads(new, length, count, size):
    angles = [new(length, 1, size, dtype=torch.float32) for _ in range(2)]
    return new(2, length, count, size), new(size), *angles


def modulated(x, branch, table):
    gate, scale, shift = table.chunk(3, -1)
    h = x + gate * branch
    return F.layer_norm(h, h.shape[-1:]) * (1 + scale) + shift, h


def to_int8(*inputs):
    y, h = modulated(*inputs)
    scale = y.abs().amax(-1, keepdim=True).float().clamp(min=1e-5) / 128
    return (y / scale).round().clamp(-128, 127).to(torch.int8), scale, h


def to_fp8(*inputs):
    y, h = modulated(*inputs)
    scale = y.abs().amax(-1, keepdim=True).float().clamp(min=1e-5) / 448
    return (y.float() / scale).to(torch.float8_e4m3fn), scale, h


def rotated(x, weight, cos, sin):
    y = F.rms_norm(x, x.shape[-1:], weight, 1e-6)
    a, b = y.unflatten(-1, (-1, 2)).unbind(-1)
    return (y.float() * cos + torch.stack([-b, a], -1).flatten(3).float() * sin).to(x.dtype)


def rotated_halves(x, weight, cos, sin):
    """With a norm that is written out, and into a concatenation of tokens."""
    y = weight * (x.float() * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)
    a, b = y.chunk(2, -1)
    return torch.cat([x, (y * cos + torch.cat([-b, a], -1) * sin).to(x.dtype)], 1)


def attention_weights(x, bias, table):
    return F.softmax(x * 0.125 + bias, -1, dtype=torch.float32).to(x.dtype)


def log_probabilities(x, bias, table):
    return F.log_softmax(x * table[..., :1] + bias, -1)


def norms_gradient(x, gradient, table):
    mean, rstd = x[..., :1].float(), x[..., 1:2].float()
    wide, weight, wanted = (gradient.float(), x.float()), table[0, 0, : x.shape[-1]].float(), [True, False, False]
    return torch.ops.aten.native_layer_norm_backward(*wide, x.shape[-1:], mean, rstd, weight, None, wanted)[0].to(
        x.dtype
    )


def scores_gradient(x, gradient, table):
    return torch.ops.aten._softmax_backward_data(gradient.expand_as(x) * 2, x, -1, x.dtype) * 0.125


def maps(new, width, side):
    return new(2, width, side, side), new(width), new(width)


def permuted(x, weight, bias):
    return F.layer_norm(x.permute(0, 2, 3, 1), weight.shape, weight, bias)


def comparable(t):
    return t.view(torch.int8) if t.dtype == torch.float8_e4m3fn else t


def calls_in(function, *inputs, arch=90):
    """The arguments of each chain. On CPU tensors, they are those that a GPU of this capability would get."""
    found = []

    def noting(operation, options, operands):
        found.append({"text": options[1], "operands": list(operands)})
        return functions._allocate(options[1], operands)

    def has_fp8(_):
        with mock.patch("torch.cuda.get_device_capability", lambda _: divmod(arch, 10)):
            return device.has_fp8(torch.device("cuda"))

    with contextlib.ExitStack() as stack:
        if inputs[0].is_cpu:
            stack.enter_context(offline.kernels_on_cpu())
            stack.enter_context(mock.patch.object(allow_list, "has_fp8", has_fp8))
        stack.enter_context(mock.patch.object(functions, "graph_call", noting))
        stack.enter_context(compiling.back_end())
        torch.compile(function, backend=compiling._without_inductor, fullgraph=True, dynamic=False)(*inputs)
    return found
