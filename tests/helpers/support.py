"""What most tests share: random tensors on the device under test, and the comparison with the reference."""

import contextlib

import torch
from torch.overrides import TorchFunctionMode
from written_orders import CudaArithmetic

import fusenorm
from fusenorm import Norm, reference
from fusenorm.bench import contracts

GPU = torch.cuda.is_available()
DEVICE = "cuda" if GPU else "cpu"
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
DTYPES = [BF16, FP16, FP32]
KINDS = ["layer", "rms", "rms_unfused"]
WIDTHS = [64, 72, 128, 576, 1152, 1536, 2240, 3072, 5120, 5376, 7168, 16384]
TOKENS = 1031 if GPU else 3  # the interpreter takes tens of milliseconds per row

CudaArithmetic._fusenorm_passive = True  # it stands for PyTorch's own kernels, so fusenorm's stay on


def rand(*shape, dtype=BF16):
    return (torch.randn(shape, device=DEVICE) + 0.3).to(dtype)


def tensor(values, dtype=FP32):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def affine(kind, width, dtype=BF16, **options):
    """A norm with a weight, and with a bias if its kind takes one."""
    return Norm(kind, rand(width, dtype=dtype), None if kind == "rms" else rand(width, dtype=dtype), **options)


class Always(dict):
    """For `tuning.trying`: one launch shape for every kernel."""

    def __init__(self, rows, warps):
        self.shape = rows, warps

    def get(self, kernel, default):
        return self.shape


class Idle(TorchFunctionMode):
    """A user's mode that changes nothing, which fusenorm cannot know."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        return func(*args, **kwargs or {})


def as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


def is_operation(call):
    """Whether a traced call is one of fusenorm's operations, and not a module that fell back."""
    return call.op == "activation" or hasattr(fusenorm, call.op.removesuffix("_backward"))


def cuda_arithmetic():
    """On a CPU, give PyTorch the summation orders that it has on a GPU."""
    return contextlib.nullcontext() if GPU else CudaArithmetic()


def assert_same_bits(got, want):
    """Stricter than torch.equal: the sign of zero counts. Any NaN matches any other."""
    assert (got.shape, got.dtype) == (want.shape, want.dtype)
    differ = ((got != want) | (got.signbit() != want.signbit())) & ~(got.isnan() & want.isnan())
    assert not differ.any(), f"{int(differ.sum())} of {differ.numel()} differ, first at {differ.nonzero()[0].tolist()}"


def check(op, *args, path="kernel", **kwargs):
    """Run an operation, and assert its path and that its results are the reference's. Returns them."""
    outputs = [kwargs.get(name) for name in ("out", "residual_out")]
    inputs = {name: value for name, value in kwargs.items() if name not in ("out", "residual_out")}
    with cuda_arithmetic():
        want = getattr(reference, op)(*args, **inputs)
        want = [t.clone() for t in (want if isinstance(want, tuple) else [want])]
        with fusenorm.trace() as calls:
            got = getattr(fusenorm, op)(*args, **kwargs)
    assert [(call.op, call.path) for call in calls] == [(op, path)], calls
    assert bool(calls[0].reason) == (path != "kernel")
    for result, expected, out in zip(got if isinstance(got, tuple) else [got], want, outputs, strict=False):
        assert_same_bits(result, expected)
        assert out is None or result is out
    return got


def check_contract(function, *args, path="kernel", launches=1, **kwargs):
    """Run a function of `fusenorm.compat`, and assert its path and that its results are its contract's."""
    names = function.__code__.co_varnames[: len(args)]
    arguments = dict(zip(names, args, strict=True)) | kwargs
    scratch = {"x": arguments["x"].clone()} if "x" in arguments else {}  # some write to it
    with cuda_arithmetic():
        want = getattr(contracts, function.__name__)(**arguments | scratch)
        with fusenorm.trace() as calls:
            got = function(*args, **kwargs)
    assert [call.path for call in calls] == [path] * launches, calls
    for result, expected in zip(*(t if isinstance(t, tuple) else (t,) for t in (got, want)), strict=True):
        assert_same_bits(result, expected)
    return got


@contextlib.contextmanager
def memory_for(more):
    """PyTorch may take only this many bytes beyond what it holds."""
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + more) / torch.cuda.mem_get_info()[1])
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
