"""Ways in which a later Triton might differ. Each is a context manager that alters the installed one."""

import contextlib
from unittest import mock

import triton
from triton.backends.nvidia.driver import CudaLauncher
from triton.compiler import ASTSource, CompiledKernel


def nothing():
    return contextlib.nullcontext()


@contextlib.contextmanager
def _reordering(reorder, restore):
    """The public launcher passes `run` the reordered arguments, and `run` expects them."""
    run = CompiledKernel.run.fget

    def public(self, grid):
        self._init_handles()

        def runner(*args, stream=None):
            stream = triton.runtime.driver.active.get_current_stream(0) if stream is None else stream
            self.run(*reorder([*grid, stream, self.function, self.packed_metadata, None, None, None, *args]))

        return runner

    reordered = property(lambda self: lambda *args: run(self)(*restore(list(args))))
    with mock.patch.multiple(CompiledKernel, __getitem__=public, run=reordered):
        yield


def stream_and_function_swapped():
    """Both are integers, so no launcher would complain."""

    def swap(args):
        return [*args[:3], args[4], args[3], *args[5:]]

    return _reordering(swap, swap)


def another_argument():
    return _reordering(lambda args: [*args[:9], 0, *args[9:]], lambda args: args[:9] + args[10:])


def hooks_required():
    call = CudaLauncher.__call__

    def strict(self, *args):
        if args[7] is None:
            raise TypeError("'NoneType' object is not callable")
        call(self, *args)

    return mock.patch.object(CudaLauncher, "__call__", strict)


def source_frozen():
    def set_once(self, name, value):
        if name == "src" and "src" in vars(self):
            raise AttributeError("property 'src' has no setter")
        vars(self)[name] = value

    return mock.patch.object(CompiledKernel, "__setattr__", set_once)


def tensors_required():
    return mock.patch.object(CudaLauncher, "__call__", side_effect=TypeError("a pointer must have data_ptr"))


def source_takes_other_arguments():
    return mock.patch.object(ASTSource, "__init__", lambda self, fn, specialization: None)


def fusion_option_renamed():
    """The back end drops the old name, and fuses."""
    build, fused = triton.compile, {"enable_fp_fusion": True}
    return mock.patch.object(triton, "compile", lambda source, target, options: build(source, target, options | fused))
