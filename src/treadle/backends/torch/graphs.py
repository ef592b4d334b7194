"""Replays a step's kernels with one launch."""

import gc
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property

import torch

from treadle.backends.torch.inputs import StepShape

Work = Callable[[], None]
_capturing = threading.Lock()  # torch allows a process one capture at a time


class CudaRecorder:
    """Captures graphs. They share one pool, which is safe as none leaves a result there."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]

    def rehearse(self, work: Work) -> None:
        """Does the work where it will be captured, so that compiling and setting up are over."""
        main = torch.cuda.current_stream()
        self._stream.wait_stream(main)
        try:
            with torch.cuda.stream(self._stream):
                work()
        finally:
            main.wait_stream(self._stream)

    def record(self, work: Work) -> Work:
        """Captures the work without doing it. Other threads may go on using the device."""
        graph = torch.cuda.CUDAGraph()
        capture = torch.cuda.graph(
            graph, pool=self._pool, stream=self._stream, capture_error_mode="thread_local"
        )
        # A capture that fails does not restore the thread's stream by itself.
        with _capturing, _without_collection(), torch.cuda.stream(self._stream), capture:
            work()
        return graph.replay


@contextmanager
def _without_collection() -> Iterator[None]:
    """Pauses the garbage collector, since freeing another model's graph would spoil a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class CudaGraphs:
    """A back end's CUDA graphs: one for each shape, captured when it first runs."""

    def __init__(self) -> None:
        self.replays: dict[StepShape, Work] = {}
        self._is_off = False

    @cached_property
    def _recorder(self) -> CudaRecorder:
        return CudaRecorder()

    def run(self, shape: StepShape, work: Work) -> None:
        """Does the work once. For one shape, it must always launch the same on the same memory."""
        if replay := self.replays.get(shape):
            replay()
        elif self._is_off:
            work()
        else:
            self._recorder.rehearse(work)
            try:
                self.replays[shape] = self._recorder.record(work)
            except RuntimeError as error:  # the step itself is done, and right
                # Freeing any graph frees the cuBLAS workspace that the others still point to.
                self.release()
                warnings.warn(
                    "a CUDA graph could not be captured, so steps go on without any, and slower; "
                    f"decode_graphs=False and prefill_graphs=False stop the attempt: {error}",
                    stacklevel=2,
                )
            if self._is_off:  # released during the capture
                self.release()

    def release(self) -> None:
        """Frees every graph, and captures no more. Any thread may call this."""
        self._is_off, self.replays = True, {}
