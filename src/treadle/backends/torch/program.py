"""Walks a trace's instructions."""

from collections import defaultdict

import torch

from treadle.backends.cpu.smoothing import smooth_keys
from treadle.backends.torch.caches import Caches
from treadle.backends.torch.compiling import choose_kernels
from treadle.backends.torch.devices import DTYPES
from treadle.backends.torch.inputs import Frame
from treadle.backends.torch.lowering import Collectives, Lowering
from treadle.backends.torch.settings import Settings
from treadle.backends.torch.weights import Uploader
from treadle.graph import Trace, Value
from treadle.weights import Progress

Values = dict[Value, torch.Tensor]


class Program:
    def __init__(
        self,
        trace: Trace,
        caches: Caches,
        settings: Settings,
        progress: Progress | None = None,
        collectives: Collectives | None = None,
    ) -> None:
        weights = Uploader(trace, torch.device(settings.device), DTYPES[settings.dtype], progress)
        smoothing = smooth_keys(trace, settings.kv_types)
        lowering = Lowering(
            trace, choose_kernels(settings), weights, caches, collectives, smoothing
        )
        instructions = list(lowering.instructions())
        self.result = trace.result
        last_use = {
            v: i for i, each in enumerate(instructions) for v in (*each.inputs, *each.outputs)
        }
        spent = defaultdict(list)
        for value in last_use.keys() - {self.result}:
            spent[last_use[value]].append(value)
        self._instructions = [(*each, spent[i]) for i, each in enumerate(instructions)]

    def __len__(self) -> int:
        return len(self._instructions)

    def __call__(self, frame: Frame) -> torch.Tensor:
        values: Values = {}
        self.advance(frame, values, slice(None))
        return values[self.result].float()

    def advance(self, frame: Frame, values: Values, part: slice) -> None:
        """Runs some of the instructions. A value is freed as soon as nothing more will read it."""
        for call, inputs, outputs, spent in self._instructions[part]:
            results = call(frame, *[values[value] for value in inputs])
            if isinstance(results, torch.Tensor):
                values[outputs[0]] = results
            else:
                values.update(zip(outputs, results, strict=True))
            for value in spent:
                del values[value]
