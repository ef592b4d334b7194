"""The model in BF16, laid out as the converted file will be, and ready to run a layer at a time."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from treadle import _native
from treadle.architectures.loading import open_checkpoint
from treadle.backends.cpu.processor import open_processor
from treadle.backends.cpu.program import prepare_matrices
from treadle.backends.cpu.stages import split_stages
from treadle.checkpoints import ModelFiles
from treadle.errors import InputError
from treadle.graph import LOGITS, Trace, Value, ops
from treadle.weights import Tensor

Matrices = Mapping[Tensor, _native.Matrix]
_LAYER = re.compile(r"(?<=\.)[0-9]+(?=\.)")


class Feed(NamedTuple):
    """Where a matrix's inputs come from."""

    value: Value
    op: ops.HeadLinear | ops.Mixture | None = None  # if it is one of this op's heads or experts
    number: int = 0  # which of them
    is_hidden: bool = False  # it takes the expert's hidden features, and not the value itself


@dataclass(frozen=True)
class FloatModel:
    """A trace and its stages. Matrices have the names of the file's tensors that hold them."""

    cpu: _native.Cpu
    trace: Trace
    stages: list[Trace]

    @staticmethod
    def open(files: ModelFiles, threads: int) -> "FloatModel":
        trace = open_checkpoint(files).trace()
        if LOGITS not in trace.outputs:
            raise InputError(
                f"calibration, bits and size are for models that generate, which {files.name} "
                "does not: give a recipe (--type)"
            )
        stages = split_stages(trace, lambda matrix: role_and_layer(matrix.name)[1])
        return FloatModel(open_processor(threads), trace, stages)

    def in_turn(self, advance: Callable[[float], None]) -> Iterator[tuple[Trace, Matrices]]:
        """Each stage, with its matrices in memory until the next. Reports each one's share."""
        sizes = [sum(matrix.nbytes for matrix in stage.matrices()) for stage in self.stages]
        for stage, size in zip(self.stages, sizes, strict=True):
            matrices = prepare_matrices(self.cpu, stage, False, None)
            yield stage, matrices
            matrices.clear()
            advance(size / sum(sizes))


def role_and_layer(name: str) -> tuple[str, int | None]:
    """A tensor's name without its layer's number, and that number."""
    found = _LAYER.search(name)
    return _LAYER.sub("", name, 1), int(found[0]) if found else None


def feeds(trace: Trace) -> Iterator[tuple[Tensor, Feed]]:
    """Each matrix that multiplies something. A table that is only looked up in has no inputs."""
    for op in trace.ops:
        if isinstance(op, ops.Linear):
            yield from ((matrix, Feed(op.inputs[0])) for matrix in op.matrices())
        elif isinstance(op, ops.HeadLinear):
            yield from ((head, Feed(op.inputs[0], op, i)) for i, head in enumerate(op.heads))
        elif isinstance(op, ops.Mixture):
            for index, (gate, up, down, *_) in enumerate(op.experts):
                feed = Feed(op.inputs[0], op, index)
                yield from ((matrix, feed) for matrix in (gate, up) if matrix)
                yield down, feed._replace(is_hidden=True)
