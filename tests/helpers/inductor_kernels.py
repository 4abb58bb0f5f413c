"""The kernels that Inductor writes for fusenorm's entries, compiled for a GPU that is not there."""

import ast
import functools
import math
import re
from unittest import mock

import offline
import torch
import torch.nn.functional as F
import triton
from machine_code import erased_roundings
from torch._inductor import config
from torch._inductor.graph import GraphLowering
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from fusenorm.compiler import inductor
from fusenorm.compiler.lowerings import floats
from fusenorm.compiler.passes import allow_list
from fusenorm.eager.elementwise import FUNCTIONS
from fusenorm.ops.chain.kernel import define


def products_and_sums(x, wide, half):
    """Each way in which an entry's last step is a product, followed by an add, in fp32 and in 16 bits."""
    ends = [
        wide * x,
        wide**2,
        wide**3,
        -wide,
        F.silu(wide),
        F.gelu(wide),
        F.gelu(wide, approximate="tanh"),
        wide.tanh(),
        *(FUNCTIONS[name].eager(wide) for name in ("exp", "log", "mish", "softplus", "hardswish")),
        F.leaky_relu(wide),
        F.elu(wide),
        F.batch_norm(x, *wide[:4]),
    ]
    return sum(ends, wide) - wide * 0.3, x * x + x - x / 3, half * half + half, torch.addcmul(wide, x, half)


def module_for(function, *inputs):
    """What Inductor's Triton back end writes for CPU tensors, with all that fusenorm gives it on a GPU."""
    modules = []

    def keep(graph):
        modules.append(graph.codegen()[0].value)
        raise InterruptedError

    with (
        offline.kernels_on_cpu(),
        config.patch(cpu_backend="triton", fx_graph_cache=False),
        config.patch(dict.fromkeys({"realize_cpu_opcount_threshold"} & config.get_config_copy().keys(), 90)),
        mock.patch.object(GraphLowering, "compile_to_module", keep),
        mock.patch.object(floats, "_Plain", floats._Cuda),
        mock.patch.object(floats, "elementwise_on_cpu", functools.partial(allow_list.entry_of, converting=True)),
        mock.patch.object(allow_list, "_CHECKING_BOUNDS", ()),
        mock.patch("torch.utils._triton.triton_hash_with_backend", str),
        torch.no_grad(),
    ):
        try:
            torch.compile(function, backend=lambda *graph: inductor.compiled(*graph), dynamic=False, fullgraph=True)(
                *inputs
            )
        except torch._dynamo.exc.TorchDynamoException:
            if not modules:
                raise
    (module,) = modules
    return module


def launch_sizes(module):
    """The elements of each of its launches."""
    sizes = re.findall(r"\.run\(.*?((?:\b\d+, )+)stream=", module)
    return [math.prod(ast.literal_eval(each)) for each in sizes]


@functools.cache
def written():
    inputs = [torch.zeros(64, 1024, dtype=dtype) for dtype in (torch.bfloat16, torch.float32, torch.float16)]
    return module_for(products_and_sums, *inputs)


def erased(arch):
    """With Inductor's own options, which let the compiler fuse."""
    *_, types = re.findall(r"'signature': (\{.*?\})", written())  # an earlier kernel has only the batch norm's factors
    *_, (source, name) = re.findall(r"(@triton\.jit\ndef (\w+).*\n(?:    .*\n)+)", written())
    assert source.count("mul.rn.f32") > 10
    types = ast.literal_eval(types)
    aligned = {(i,): [["tt.divisibility", 16]] for i in range(len(types) - 1)}
    kernel = ASTSource(define(name, source.replace("tl_math.", "tl.")), types, {"XBLOCK": 1024}, aligned)
    compiled = triton.compile(kernel, GPUTarget("cuda", arch, 32), {"num_warps": 4, "enable_fp_fusion": True})
    return erased_roundings(compiled.asm["ptx"], compiled.asm["cubin"])
