"""A stand-in for CUDA graphs on the CPU, which is as strict as they are.

It notes each torch op and Triton launch with its very tensors and numbers, and replays just those.
So whatever Python decided is frozen, and an input that moved is read from its old place.
"""

import sys
from contextlib import ExitStack
from unittest.mock import patch

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from treadle.backends.torch import devices, graphs

aten = torch.ops.aten
# On a GPU these copy to or from the host. On the CPU some of them never reach the dispatcher.
HOST_METHODS = {"tolist", "numpy", "item", "cpu", "tensor", "as_tensor", "__array__"}
INDEXING = {aten.index.Tensor, aten.index_put_.default, aten.index_put.default}


class UnfitError(AssertionError):
    """A graph could not capture this."""


class _NoHost(TorchFunctionMode):
    def __init__(self, tape):
        super().__init__()
        self.tape = tape

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func.__name__ in HOST_METHODS and not self.tape.is_in_kernel:
            raise UnfitError(f"{func.__name__} involves the host")
        return func(*args, **kwargs or {})


class Tape(TorchDispatchMode):
    def __init__(self, work):
        super().__init__()
        self.entries, self.is_in_kernel, self.replays = [], False, 0
        with ExitStack() as stack:
            if interpreter := sys.modules.get("triton.runtime.interpreter"):
                stack.enter_context(self._noting_launches(interpreter.GridExecutor))
            stack.enter_context(_NoHost(self))
            stack.enter_context(self)
            work()

    def replay(self):
        self.replays += 1
        for func, args, kwargs, buffers in self.entries:
            for buffer, result in zip(buffers, tree_leaves(func(*args, **kwargs)), strict=False):
                assert buffer.shape == result.shape, func
                buffer.copy_(result)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if self.is_in_kernel:
            return func(*args, **kwargs)
        if func in INDEXING:
            if any(index is not None and index.dtype == torch.bool for index in args[1]):
                raise UnfitError("a mask as an index gives a shape that depends on data")
        elif {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output} & set(func.tags):
            raise UnfitError(f"{func} reads data back")
        if func is aten.lift_fresh.default:
            raise UnfitError("a tensor comes from the host")
        result = func(*args, **kwargs)
        if not func.is_view:
            buffers = [each for each in tree_leaves(result) if each is not None]
            self.entries.append((func, args, kwargs, [] if func._schema.is_mutable else buffers))
        return result

    def _noting_launches(self, executor):
        launch = executor.__call__

        def noted(*args, **kwargs):
            self.entries.append((launch, args, kwargs, []))
            self.is_in_kernel = True
            try:
                return launch(*args, **kwargs)
            finally:
                self.is_in_kernel = False

        return patch.object(executor, "__call__", noted)


def use_tapes(monkeypatch):
    """Makes the CPU a device with graphs. Gives the list to which each is added."""
    tapes = []

    class Recorder:
        def rehearse(self, work):
            tapes.append(Tape(work))

        def record(self, work):
            return tapes[-1].replay

    monkeypatch.setattr(graphs, "CudaRecorder", Recorder)
    monkeypatch.setattr(devices, "has_graphs", lambda device: True)
    return tapes
