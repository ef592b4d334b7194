"""Runs a trace that starts from arrays and not from tokens, such as a vision tower."""

from collections.abc import Generator, Sequence
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray

from treadle.backends.torch.caches import Caches
from treadle.backends.torch.devices import DTYPES, working_on
from treadle.backends.torch.inputs import Inputs
from treadle.backends.torch.program import Program
from treadle.backends.torch.settings import Settings
from treadle.backends.torch.shapes import Shape
from treadle.backends.torch.transfers import upload
from treadle.graph import Trace, fuse, ops
from treadle.scheduling import Limits, Row

_SLICE = 16  # instructions: about two layers


class TorchFunction:
    """The rows of a call are one sequence. Only one call may be under way at a time."""

    def __init__(self, trace: Trace, max_rows: int, settings: Settings) -> None:
        trace = fuse(trace)
        self._device, self._dtype = torch.device(settings.device), DTYPES[settings.dtype]
        remedy = "lower max_image_tokens or kv_cache_share"
        self._working = partial(working_on, self._device, "the vision tower", remedy)
        self._arguments = [op.outputs[0] for op in trace.ops if isinstance(op, ops.Input)]
        limits = Limits(max_active=1, max_batch_tokens=max_rows, page_size=max_rows, pages=1)
        with self._working():
            self._program = Program(trace, Caches(trace, limits, settings), settings)
            self._inputs = Inputs(limits, self._device, persistent=False)

    def slices(
        self, inputs: Sequence[NDArray[np.floating]], positions: NDArray[np.integer] | None = None
    ) -> Generator[NDArray[np.float32] | None]:
        """Yields None while there is more to do, and then the result."""
        rows = len(inputs[0])
        with self._working():
            shape = Shape(rows, 1, 0, rows, decode=False, is_fixed=False)
            frame = self._inputs.load([Row(0, [0] * rows, 0, (0,), 0)], {}, shape)
            frame = frame._replace(logit_rows=None)
            if positions is not None:
                frame.positions.copy_(upload(positions.astype(np.int32), self._device))
            values = {
                value: upload(np.asarray(x, np.float32), self._device).to(self._dtype)
                for value, x in zip(self._arguments, inputs, strict=True)
            }
        for first in range(0, len(self._program), _SLICE):
            with self._working():
                self._program.advance(frame, values, slice(first, first + _SLICE))
            yield None
        with self._working():
            result = values[self._program.result].float().cpu().numpy()
        yield result
