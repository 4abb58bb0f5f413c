"""PyTorch's CUDA arithmetic, written down from docs/numerics.md in NumPy. It shares no code with the kernels."""

import functools

import numpy as np
import torch
import torch.nn.functional as F
from interpreter import fma
from torch.overrides import TorchFunctionMode

from fusenorm.ops.group import trial
from fusenorm.patching.deferred.tensor import Deferred

f32 = np.float32
# The forms that the imitated PyTorch has. GroupNorm's is `trial.ASSUMED`.
LAYER_NORM = "weighted"
FUSED_PRODUCT = "a*sin"


def power_below(n):
    return 1 << n.bit_length() - 1


def halve(v, axis):
    while v.shape[axis] > 1:
        v = np.add(*np.split(v, 2, axis))
    return v


def padded(x, multiple):
    return np.pad(x, ((0, 0), (0, -x.shape[1] % multiple)))


def mean(q):
    """`q.mean(-1)` of [rows, width]."""
    return row_sums(q) * (f32(len(q)) / f32(q.size))


def row_sums(q):
    rows, n = q.shape
    span = min(power_below(n // 4 if n >= 128 else n), 512)
    height = min(power_below(rows), 512 // min(span, 32))
    width = min(span, 512 // height)
    if -(-n // width) < min(16 * height, 256):
        height = 1
    lanes = width * height
    q = padded(q, 4 * lanes)
    q = q.reshape(rows, -1, lanes, 4) if n >= 128 else q.reshape(rows, -1, 4, lanes).swapaxes(2, 3)
    chains = np.add.accumulate(q, 1)[:, -1]
    totals = np.add.accumulate(chains, 2)[..., -1].reshape(rows, height, width)
    return halve(halve(totals, 2), 1).reshape(rows)


def visits(x):
    """What the 128 lanes of the fused norms see, in order: (values, which lanes have one)."""
    values, live = (padded(a, 512).reshape(len(x), -1, 128, 4) for a in (x, np.ones(x.shape, bool)))
    return [(values[:, j, :, k], live[:, j, :, k]) for j in range(values.shape[1]) for k in range(4)]


def rms_sum(x):
    total = np.zeros((len(x), 128), f32)
    for v, _ in visits(x):
        total = fma(v, v, total)
    return halve(halve(total.reshape(-1, 4, 32), 2), 1).reshape(-1)


def layer_sums(x, form=None):
    """The mean, and the sum of squares about it."""
    mu, m2, count = np.zeros((3, len(x), 128), f32)
    for v, live in visits(x):
        new = fma(v - mu, 1 / (count + 1), mu)
        m2, mu, count = np.where(live, fma(v - mu, v - new, m2), m2), np.where(live, new, mu), count + live
    state = [a.reshape(-1, 4, 32) for a in (mu, m2, count)]
    for axis in (2, 2, 2, 2, 2, 1, 1):
        (ma, mb), (sa, sb), (na, nb) = (np.split(a, 2, axis) for a in state)
        r, d = 1 / np.maximum(na + nb, 1), ma - mb
        weighted = (form or LAYER_NORM) == "weighted"
        mu = fma(nb * r, mb, na * r * ma) if weighted else np.where(nb != 0, fma(d, na * r, mb), ma)
        state = [mu, fma(na * r, nb * (d * d), sa + sb), na + nb]
    return state[0].reshape(-1), state[1].reshape(-1)


def merged(a, b):
    """Two lanes of GroupNorm, each as (mean, sum of squares about it, count)."""
    (ma, sa, na), (mb, sb, nb) = a, b
    d, w = mb - ma, nb / np.maximum(na + nb, 1)
    return [np.where(nb > 0, fma(d, w, ma), ma), np.where(nb > 0, fma(d * d * na, w, sa + sb), sa), na + nb]


def group_moments(x, vector=1, serial=False):
    """The mean of each row, and its variance."""
    rows, n = x.shape
    lanes = 64 if serial else 512 if n >= 512 else 32
    values, live = (
        padded(a, lanes * vector).reshape(rows, -1, lanes, vector).swapaxes(2, 3).reshape(rows, -1, lanes)
        for a in (x, np.ones(x.shape, bool))
    )
    mu, m2, count = np.zeros((3, rows, lanes), f32)
    for v, alive in zip(values.swapaxes(0, 1), live.swapaxes(0, 1), strict=True):
        new = mu + (v - mu) / (count + 1)
        m2, mu, count = np.where(alive, fma(v - mu, v - new, m2), m2), np.where(alive, new, mu), count + alive
    if serial:
        state = functools.reduce(merged, zip(mu.T, m2.T, count.T, strict=True))
    else:
        state = [a.reshape(rows, -1, 32) for a in (mu, m2, count)]
        for axis in (2,) * 5 + (1,) * 4 * (lanes > 32):
            state = merged(*zip(*(np.split(a, 2, axis) for a in state), strict=True))
    return state[0].reshape(rows), state[1].reshape(rows) / f32(n)


def channel_sums(t, squares=False):
    """The sum over dimension 1 of a tensor, or of its squares by fma, in the order that its strides give."""
    channels, stride = t.shape[1], t.stride(1)
    others = []  # [size, stride], from the last dimension on
    for n, step in reversed([(n, t.stride(d)) for d, n in enumerate(t.shape) if d != 1 and n > 1]):
        if others and step == others[-1][0] * others[-1][1]:
            others[-1][0] *= n
        else:
            others.append([n, step])
    rows = array(t.movedim(1, -1)).reshape(-1, channels)
    vector = 0
    if not others or stride < others[0][1]:
        vector = 16 // t.itemsize if stride == 1 and channels >= 128 else 0
        a = min(power_below(channels // (vector or 1)), 512)
        height = min(power_below(len(rows)), 512 // min(a, 32))
        width = min(a, 512 // height)
    else:
        divided = [t.data_ptr() // t.itemsize, others[0][0], stride, *(step for _, step in others[1:])]
        v = next(v for v in (4, 2, 1) if v == 1 or (others[0][1] == 1 and not any(n % v for n in divided)))
        a = min(power_below(len(rows) // v), 512 // v)
        width, height = 1, min(power_below(channels), 512 // v // min(a, 32))
    height = height if -(-channels // width) >= min(16 * height, 256) else 1
    lanes = width * height
    q = padded(rows, (vector or 4) * lanes)
    q = q.reshape(len(q), -1, lanes, vector) if vector else q.reshape(len(q), -1, 4, lanes).swapaxes(2, 3)
    chains = np.zeros_like(q[:, 0])
    for step in q.swapaxes(0, 1):
        chains = fma(step, step, chains) if squares else chains + step
    totals = np.add.accumulate(chains, 2)[..., -1].reshape(-1, height, width)
    return halve(halve(totals, 2), 1).reshape(t.shape[0], 1, *t.shape[2:])


def array(t):
    return None if t is None else t.detach().float().numpy()


def tensor(a, like):
    return torch.from_numpy(np.ascontiguousarray(a)).to(like.dtype).reshape(like.shape)


def layer_norm(x, shape, weight=None, bias=None, eps=1e-5):
    if len(shape) > 1:
        flat = (t if t is None else t.flatten() for t in (weight, bias))
        return layer_norm(x.flatten(-len(shape)), [np.prod(shape)], *flat, eps).view_as(x)
    rows, w, b = array(x).reshape(-1, shape[0]), array(weight), array(bias)
    mu, m2 = layer_sums(rows)
    z = (1 / np.sqrt(m2 / f32(shape[0]) + f32(eps)))[:, None] * (rows - mu[:, None])
    z = z if w is None and b is None else z + b if w is None else w * z if b is None else fma(w, z, b)
    return tensor(z, x)


def rms_norm(x, shape, weight=None, eps=None):
    if len(shape) > 1:
        return rms_norm(
            x.flatten(-len(shape)), [np.prod(shape)], weight if weight is None else weight.flatten(), eps
        ).view_as(x)
    rows, eps = array(x).reshape(-1, shape[0]), torch.finfo(torch.float32).eps if eps is None else eps
    mixed = weight is not None and weight.dtype != x.dtype
    variance = mean(rows * rows) if mixed else rms_sum(rows) / f32(shape[0])
    z = (1 / np.sqrt(variance + f32(eps)))[:, None] * rows
    return tensor(z if weight is None else array(weight) * z, x)


def group_norm(x, groups, weight=None, bias=None, eps=1e-5, form=None, rsqrt=None):
    """The result has the layout that this form gives it."""
    rounded, fused, follows_layout = form or trial.ASSUMED
    layout = torch._prims_common.suggest_memory_format(x) if follows_layout else torch.contiguous_format
    x, channels = x.contiguous(memory_format=layout), x.shape[1] // groups
    rows = array(x).reshape(len(x) * groups, channels, -1)
    n, by_pixels = rows[0].size, follows_layout and x.ndim in (4, 5) and x.movedim(1, -1).is_contiguous()
    if by_pixels:
        serial = channels <= 2 and groups >= 4 and n >= 512
        mu, variance = group_moments(rows.swapaxes(1, 2).reshape(-1, n), serial=serial)
    else:
        vectors = follows_layout and not (n * x.itemsize % 16 or x.data_ptr() % 16)
        mu, variance = group_moments(rows.reshape(-1, n), 16 // x.itemsize if vectors else 1)
    rstd = (rsqrt or (lambda a: 1 / np.sqrt(a)))(variance + array(torch.tensor(eps, dtype=x.dtype)))
    if rounded:
        mu, rstd = (array(torch.from_numpy(a).to(x.dtype)) for a in (mu, rstd))
    mu, rstd, rows = (
        mu.reshape(-1, groups, 1, 1),
        rstd.reshape(-1, groups, 1, 1),
        array(x).reshape(len(x), groups, x.shape[1] // groups, -1),
    )
    if weight is None and bias is None and not by_pixels:
        return tensor((rows - mu) * rstd, x)
    a = rstd if weight is None else rstd * array(weight).reshape(groups, -1, 1)
    beta = f32(0) if bias is None else array(bias).reshape(groups, -1, 1)
    return tensor(fma(a, rows, fma(-a, mu, beta) if fused else beta - a * mu), x).contiguous(memory_format=layout)


def group_norm_beside(x, groups, *parameters, form):
    """`group_norm` of tensors on any device, with that device's rsqrt."""
    host = torch.empty(x.untyped_storage().nbytes() // x.itemsize, dtype=x.dtype)
    host = host.as_strided(x.shape, x.stride(), x.storage_offset()).copy_(x)
    rsqrt = None if x.is_cpu else lambda a: torch.from_numpy(a).to(x.device).rsqrt().cpu().numpy()
    return group_norm(host, groups, *(t.cpu() for t in parameters), form=form, rsqrt=rsqrt).to(x.device)


def complex_product(z, turn):
    a, b, cos, sin = (array(part) for t in (z, turn) for part in (t.resolve_conj().real, t.resolve_conj().imag))
    imaginary = fma(a, sin, b * cos) if FUSED_PRODUCT == "a*sin" else fma(b, cos, a * sin)
    return torch.complex(torch.from_numpy(fma(a, cos, -(b * sin))), torch.from_numpy(imaginary))


def native_layer_norm(results, x, shape, weight, bias, eps):
    """`results` are the CPU's, which give the layouts."""
    mu, m2 = layer_sums(array(x).reshape(-1, x.shape[-1]))
    rstd = 1 / np.sqrt(m2 / f32(x.shape[-1]) + f32(eps))
    return results[0].copy_(layer_norm(x, shape, weight, bias, eps)), tensor(mu, results[1]), tensor(rstd, results[2])


def convolution(function, x, weight, bias=None, *options, **named):
    """Like cuDNN's in two ways: the layout does not matter, and the bias is added to the rounded result."""
    y = function(x.double().contiguous(), weight.double().contiguous(), None, *options, **named).to(x.dtype)
    return y if bias is None else y + bias.view(-1, *[1] * (y.ndim - 2))


def weight_sums(a, b, dim):
    """For each norm, the sum of a * b. Both are [norms, length]."""
    lanes = 64 if dim else 256
    total = np.zeros((len(a), lanes), f32)
    for left, right in zip(*(np.split(padded(t, lanes), -(-a.shape[1] // lanes), 1) for t in (a, b)), strict=True):
        total = fma(left, right, total)
    return halve(total, 1)


def by_norm(t, dim):
    return array(t).reshape(-1, t.shape[-1]).T if dim else array(t).reshape(len(t), -1)


def weight_norm(v, g, dim):
    rows = by_norm(v, dim)
    norms = np.sqrt(weight_sums(rows, rows, dim))
    w = array(g).reshape(-1, 1) * rows * (1 / norms)
    return tensor(w.T if dim else w, v), tensor(norms, g.float())


def weight_norm_backward(w_grad, v, g, norms, dim):
    dw, rows, r = by_norm(w_grad, dim), by_norm(v, dim), 1 / array(norms).reshape(-1, 1)
    p = weight_sums(dw, rows, dim)
    dv = array(g).reshape(-1, 1) * fma(dw, r, -(r * r * r * rows * p))
    return tensor(dv.T if dim else dv, v), tensor(p * r, g)


class CudaArithmetic(TorchFunctionMode):
    """Within it, the operations whose bits differ between CPU and CUDA give CUDA's on a CPU, but for rsqrt."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if Deferred in types:  # it comes back with real tensors
            return NotImplemented
        if func is torch._weight_norm_interface and args[0].dtype != torch.float64:
            return weight_norm(*args)
        if func is torch.ops.aten._weight_norm_interface_backward and args[0].dtype != torch.float64:
            return weight_norm_backward(*args)
        result = func(*args, **(kwargs or {}))
        if func is torch.native_layer_norm:
            return native_layer_norm(result, *args, **kwargs or {})
        if not isinstance(result, torch.Tensor) or not result.is_cpu or not result.numel() or result.requires_grad:
            return result
        if result.dtype in (torch.float64, torch.complex128):
            return result
        name = func.__name__
        if func in (F.layer_norm, F.rms_norm):
            return result.copy_(globals()[name](*args, **kwargs))
        if name == "mean" and args[0].ndim == 5 and args[1:2] == (-1,) and args[0].stride(-1) != 1:
            x = args[0].movedim(-1, 1)
            return result.copy_(self.of_feature_maps(func, x[:, :1], (x, 1, True), {}).reshape(result.shape))
        if name == "mean" and args[0].numel() and (args[1:] == (-1,) or (kwargs or {}).get("dim") == -1):
            return tensor(mean(array(args[0]).reshape(-1, args[0].shape[-1])), result)
        if (emulated := self.of_feature_maps(func, result, args, kwargs or {})) is not None:
            return result.copy_(emulated)
        if name == "_weight_norm" and args[2] in (0, args[0].ndim - 1):
            return weight_norm(*args)[0]
        if name == "rsqrt" or (name == "pow" and args[1:] == (-0.5,)):
            return tensor(1 / np.sqrt(array(args[0])), result)
        if name == "addcmul":
            return tensor(fma(array(args[1]), array(args[2]), array(args[0])), result)
        if name == "mul" and result.is_complex():
            return complex_product(*args)
        return result

    def of_feature_maps(self, func, result, args, kwargs):
        x, dims = (args or [None])[0], (*args[1:], *kwargs.values())
        if func is F.group_norm and x[0, 0].numel() > 1 and all(t.dtype == x.dtype for t in dims if torch.is_tensor(t)):
            return group_norm(*args, **kwargs)
        if func in (F.conv2d, F.conv3d):
            return convolution(func, *args, **kwargs) if x.dtype == args[1].dtype == result.dtype else None
        if func is F.silu and not kwargs.get("inplace"):
            return tensor(array(x) / (1 + np.exp(-array(x))), x)
        if func is F.normalize and dims[:2] == (2, 1):
            return x / torch.from_numpy(np.sqrt(channel_sums(x, True))).to(x.dtype).clamp_min(dims[2])
        if func is torch.linalg.vector_norm and dims[:2] == (2, 1):
            return tensor(np.sqrt(channel_sums(x, True)), result)
        if func.__name__ == "mean" and dims == (1, True) and all(x.stride()):
            return tensor(channel_sums(x) * (f32(result.numel()) / f32(x.numel())), result)
        if func.__name__ == "sqrt":
            return tensor(np.sqrt(array(x)), result)
        return None
