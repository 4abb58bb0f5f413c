"""The CUDA arithmetic of the operators that only a compiled graph fuses, from docs/numerics.md, in NumPy."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from interpreter import fma
from written_orders import array, f32, halve, padded, tensor, visits

aten = torch.ops.aten
FUNCTIONS = {
    "exp": np.exp, "exp2": np.exp2, "expm1": np.expm1, "log": np.log, "log2": np.log2, "log10": np.log10,
    "log1p": np.log1p, "sin": np.sin, "cos": np.cos, "floor": np.floor, "ceil": np.ceil, "tanh": np.tanh,
}  # fmt: skip


def softmax_sums(terms):
    rows, n = terms.shape
    lanes = min(1 << (n - 1).bit_length(), 32) if n <= 2048 else 1024
    totals = np.add.accumulate(padded(terms, lanes).reshape(rows, -1, lanes), 1)[:, -1] + f32(0)
    return halve(halve(totals.reshape(rows, -1, min(lanes, 32)), 2), 1).reshape(-1, 1)


def softmax(x, is_log):
    shifted = (x - x.max(-1, keepdims=True)).reshape(-1, x.shape[-1])
    total = softmax_sums(np.exp(shifted))
    return shifted - np.log(total) if is_log else np.exp(shifted) / total


def softmax_backward(gradient, y):
    products, y = (array(t).reshape(-1, y.shape[-1]) for t in (gradient * y, y))
    return fma(-y, softmax_sums(products), products)


def wide_log_softmax(x):
    """Of fp32 rows that lie one after the other, from an aligned address on."""
    shifted, totals = x - x.max(-1, keepdims=True), np.zeros((len(x), 1024), f32)
    for row, (parts, total) in enumerate(zip(np.exp(shifted), totals, strict=True)):
        if shift := row * x.shape[1] % 4:
            total[shift:], parts = parts[: 1024 - shift], parts[1024 - shift :]
        whole = len(parts) // 4096 * 4096
        steps = [*parts[:whole].reshape(-1, 1024, 4).swapaxes(1, 2).reshape(-1, 1024)]
        for step in (*steps, *padded(parts[None, whole:], 1024).reshape(-1, 1024)):
            total += step
    return shifted - np.log(halve(halve(totals.reshape(-1, 32, 32), 2), 1).reshape(-1, 1))


def norm_backward(gradient, x, mean, rstd, weight):
    """With no mean, it is RMSNorm's."""
    n, weight = f32(x.shape[-1]), f32(1) if weight is None else array(weight)
    gradient, x, rstd = (array(t).reshape(-1, t.shape[-1]) for t in (gradient, x, rstd))
    x = x if mean is None else x - array(mean).reshape(-1, 1)

    def summed(terms, scale):
        total = np.zeros((len(x), 128), f32)
        for term, _ in visits(terms):
            total = fma(scale, term, total)
        return halve(halve(total.reshape(-1, 4, 32), 2), 1).reshape(-1, 1)

    total = fma(gradient, n * weight, -(x * rstd * summed(gradient * weight * x, rstd)))
    return (total if mean is None else total - summed(gradient * weight, 1)) * (1 / n * rstd)


def column_sums(x, processors=1):
    """Of [groups, rows, width], on a GPU with so many multiprocessors."""
    groups, rows, width = x.shape
    across, down = (min(1 << n.bit_length() - 1, 128) for n in (groups * width // 4, rows))
    lanes = min(down, 128 // min(across, 32))
    span, each = min(across, 128 // lanes), -(-rows // lanes)
    grid, wanted, blocks = -(-groups * width // 4 // span), processors * 2048 // (span * lanes), 1
    if rows < min(16 * lanes, 256):
        lanes = 1
    elif each >= 256 and grid <= wanted:
        blocks = max(min(-(-wanted // grid), -(-each // 16)), -(-each // 256))

    def in_turn(terms, count):
        whole = np.pad(terms, ((0, 0), (count, -terms.shape[1] % count), (0, 0)))
        return np.add.accumulate(whole.reshape(groups, -1, count, width), 1)[:, -1]

    totals = in_turn(in_turn(x, 4 * blocks * lanes), blocks * lanes).reshape(groups, blocks, lanes, width)
    sums = halve(totals, 2).reshape(groups, blocks, width)
    return halve(in_turn(sums, lanes), 1)


def _summed_rows(x, dims):
    """x as [groups, rows, width], if `column_sums` holds for these dimensions."""
    dims = sorted(d % x.ndim for d in dims)
    groups, rows, width = (
        math.prod(x.shape[part]) for part in np.s_[: dims[0], dims[0] : dims[-1] + 1, dims[-1] + 1 :]
    )
    is_known = len(dims) == dims[-1] + 1 - dims[0] and x.is_contiguous() and width >= 32 and not width % 4
    return array(x).reshape(groups, rows, width) if is_known else None


def batch_norm(x, weight, bias, mean, variance, eps):
    weight, bias, mean, variance = (
        f32(absent) if t is None else array(t).reshape(-1, *[1] * (x.ndim - 2))
        for t, absent in ((weight, 1), (bias, 0), (mean, 0), (variance, 0))
    )
    return fma(weight * (array(x) - mean), 1 / np.sqrt(variance + f32(eps)), bias)


def short_sum(x, dim):
    totals = np.zeros((4, *np.delete(x.shape, dim)), f32)
    for i, term in enumerate(np.moveaxis(x, dim, 0)):
        totals[i % 4] += term
    return np.add.accumulate(totals)[-1]


def average_pool(x, kernel, stride=(), padding=0):
    windows = F.unfold(x.float().flatten(0, -3)[:, None], kernel, 1, padding, stride or kernel)
    return (f32(0) + np.add.accumulate(array(windows), 1)[:, -1]) / f32(windows.shape[1])


def interpolated(x, size, corners, factors, is_cubic):
    for axis in range(x.ndim - 1, 1, -1):
        n, new, factor = x.shape[axis], size[axis - 2], [*factors, None, None, None][axis - 2]
        at = np.arange(new, dtype=f32)
        if corners:
            at = at * (f32(n - 1) / f32(max(new - 1, 1)))
        else:
            at = fma(at + f32(0.5), f32(1 / factor) if factor else f32(n) / f32(new), -0.5)
        at = at if is_cubic else np.maximum(at, 0)
        t, first = at - np.floor(at), np.floor(at).astype(int) - is_cubic
        weights = [1 - t, t]
        if is_cubic:
            near = [fma(u, u * fma(u, 1.25, -2.25), 1) for u in (t, 1 - t)]
            far = [fma(u, fma(u, fma(u, -0.75, 3.75), -6), 3) for u in (t + 1, (1 - t) + 1)]
            weights = [far[0], *near, far[1]]
        taps = [np.moveaxis(x, axis, -1)[..., np.clip(first + i, 0, n - 1)] for i in range(len(weights))]
        total = taps[1] * weights[1]
        for i in (0, *range(2, len(weights))):
            total = fma(taps[i], weights[i], total)
        x = np.moveaxis(total, -1, axis)
    return x


def _values(func, x, *args, **kwargs):
    name = func.overloadpacket.__name__
    if name in FUNCTIONS:
        return FUNCTIONS[name](array(x))
    if name in ("_softmax", "_log_softmax") and args[0] in (-1, x.ndim - 1) and x.ndim:
        return softmax(array(x), name == "_log_softmax")
    if name == "_softmax_backward_data" and args[1] in (-1, x.ndim - 1) and x.ndim:
        return softmax_backward(x, args[0])
    if name == "native_layer_norm_backward" and args[-1][0] and len(args[1]) == 1 and x.shape[-1] % 4 == 0:
        return norm_backward(x, args[0], *args[2:5])
    if name == "_safe_softmax":
        return np.where(np.isneginf(array(x)).all(-1, keepdims=True), f32(0), softmax(array(x), False).reshape(x.shape))
    if name == "_native_batch_norm_legit_no_training" or (name in ("native_batch_norm", "batch_norm") and not args[4]):
        return batch_norm(x, *args[:4], args[-2 if name == "batch_norm" else -1])
    if name == "native_batch_norm" and args[2] is None:
        return batch_norm(x, *args[:2], *torch.batch_norm_update_stats(x, None, None, 0.0), args[-1])
    if (
        func is aten.sum.dim_IntList
        and x.ndim
        and args[0]
        and not kwargs
        and (terms := _summed_rows(x, args[0])) is not None
    ):
        return column_sums(terms)
    if func is aten.sum.dim_IntList and len(args[0] or ()) == 1 and x.ndim and x.shape[args[0][0]] <= 16:
        return short_sum(array(x), args[0][0]) if x.stride(args[0][0]) > 1 and not kwargs else None
    if name == "avg_pool2d" and len(args) <= 3:
        return average_pool(x, *args)
    if name.startswith("upsample_") and "nearest" not in name and func._overloadname == "default":
        is_copy = tuple(args[0]) == x.shape[2:]
        return None if is_copy else interpolated(array(x), args[0], args[1], args[2:], "cubic" in name)
    return None


def result_of(func, result, *args, **kwargs):
    """`result` with the values that a GPU gives. None for an operator that is not here."""
    own = result[0] if isinstance(result, tuple) else result
    with np.errstate(all="ignore"):
        if (values := _values(func, *args, **kwargs)) is None:
            return None
    own.copy_(tensor(np.ascontiguousarray(values), own))
    return result
