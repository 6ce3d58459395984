"""What stands in for a GPU where there is none."""

import contextlib
import dataclasses
import functools
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.runtime import interpreter, jit
from triton.runtime.jit import JITFunction

from model_engine.backends.gpu.device import GpuMemory
from model_engine.backends.gpu.engine import GIB


@contextlib.contextmanager
def interpreting():
    """Run kernels under Triton's interpreter.

    TRITON_INTERPRET would have to be set before anything imports Triton, and could not be unset.
    """
    interpreted = functools.cache(lambda function: interpreter.InterpretedFunction(function))

    def launch(kernel, *args, **options):
        # Triton's own helpers reach the language through another module than kernels do.
        language = interpreter._patch_lang(tl.sum.fn)
        try:
            with np.errstate(all="ignore"):
                interpreted(kernel.fn).run(*args, **options)
        finally:
            language.restore()

    def call(helper, *args, **options):
        return interpreted(helper.fn).rewrite()(*args, **options)

    def patch_tensor(tensor, scope, original=interpreter._patch_lang_tensor):
        original(tensor, scope)
        # Its scalars have one dimension, which `int` refuses from NumPy 2.4 on.
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(JITFunction, "run", launch)
        patch.setattr(JITFunction, "__call__", call)
        patch.setattr(interpreter, "_patch_lang_tensor", patch_tensor)
        # Triton would test every integer sum for overflow, and then discard the result.
        builder = interpreter.interpreter_builder
        options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)
        patch.setattr(builder, "options", options)
        yield


@contextlib.contextmanager
def counting_loads():
    """Yields a list that gains, for each interpreted load, the number of elements that it reads."""
    counts = []
    original = interpreter.InterpreterBuilder.create_masked_load

    def load(builder, pointers, mask, *args, **options):
        counts.append(int(np.broadcast_to(mask.data, pointers.data.shape).sum()))
        return original(builder, pointers, mask, *args, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(interpreter.InterpreterBuilder, "create_masked_load", load)
        yield counts


@contextlib.contextmanager
def summing_in_order():
    """Make `tl.dot` sum every row in the same order. A GPU does, but NumPy's BLAS does not."""

    def dot(builder, a, b, total, *_):
        left, right = (np.ascontiguousarray(x.data, total.data.dtype) for x in (a, b))
        sums = np.einsum("ik,kj->ij", left, right) + total.data
        return interpreter.TensorHandle(sums, total.dtype.scalar)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(interpreter.InterpreterBuilder, "create_dot", dot)
        yield


@contextlib.contextmanager
def compiling(capability):
    """Take Triton's own launch path, up to the call into the driver. Yields kernels by name."""
    kernels = {}
    driver = SimpleNamespace(
        get_current_device=lambda: f"sm_{capability}",
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )

    def launch(kernel, *args, warmup, run=JITFunction.run, **options):
        name = kernel.__name__
        if name in kernels:  # An earlier launch may have compiled another variant.
            kernels[f"{name} {len(kernels)}"] = kernels[name]
        kernels[name] = run(kernel, *args, warmup=True, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jit, "driver", SimpleNamespace(active=driver))
        patch.setattr(JITFunction, "run", launch)
        yield kernels


class HostGpu:
    """A `CudaDevice` on the CPU. As on a GPU, a fetch holds garbage until it is waited for."""

    name, capability, capacity, processors = "a stand-in", (9, 0), 80 * GIB, 1

    def __init__(self, free=80 * GIB, peak=0):
        self._memory = GpuMemory(free, held=peak, peak=peak)
        self._copies = []
        self.allowed = None

    def select(self):
        pass

    def start_triton(self):
        pass

    def empty_cache(self):
        pass

    def limit_memory(self, allowed):
        self.allowed = allowed

    def memory(self):
        return self._memory

    def send(self, source, destination):
        destination.copy_(source)

    def fetch(self, tensor):
        self._copies.append((torch.full_like(tensor, -7), tensor.clone()))
        return self._copies[-1][0]

    def mark(self):
        copies, self._copies = self._copies, []

        @torch.inference_mode()
        def wait():
            for destination, source in copies:
                destination.copy_(source)

        return wait

    def capture(self, work):
        return work

    def release_graphs(self):
        pass


class MetaGpu(HostGpu):
    """A `CudaDevice` for torch's meta device, whose tensors take no memory and cannot be read."""

    def fetch(self, tensor):
        return torch.zeros_like(tensor, device="cpu")
