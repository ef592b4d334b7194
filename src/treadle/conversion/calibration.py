"""Runs text through the float model, and measures the inputs of each of its matrices."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from treadle.backends.cpu.program import prepare_matrices
from treadle.backends.cpu.stages import Arrays, CpuStage, stage_of
from treadle.conversion.encoding import Export, StoredFactors
from treadle.conversion.float_model import Feed, FloatModel, Matrices, feeds
from treadle.conversion.moments import Floats, from_inputs
from treadle.conversion.scratch import RowFile, put_away, scratch_file
from treadle.errors import ModelError
from treadle.graph import Trace, Value, ops
from treadle.weights import Tensor

# A head that is also the embedding table needs small errors in its weights, too.
_TIED_DAMPING = 0.1


def calibrate(
    model: FloatModel,
    exports: Sequence[Export],
    windows: Sequence[NDArray[np.int32]],
    store: BinaryIO,
    folder: Path,
    pool: Executor,
    advance: Callable[[float], None],
) -> dict[str, list[StoredFactors]]:
    """The factors of each tensor that multiplies something: one for each expert or head in it.

    They are kept in `store`. A layer's inputs wait in `folder`.
    """
    wanted = _feeds_by_name(model.trace, exports)
    tables = {op.table.name for op in model.trace.ops if isinstance(op, ops.Embed)}
    measured: dict[Feed, StoredFactors] = {}
    carried = [Arrays() for _ in windows]
    for stage, matrices in model.in_turn(advance):
        here = {feed: each for each, feed in feeds(stage) if feed in wanted.get(each.name, ())}
        watched = {v for feed in here for v in (feed.op.inputs if feed.op else [feed.value])}
        passed_on = [] if stage is model.stages[-1] else list(stage.outputs.values())
        with ExitStack() as stack:
            seen = {v: RowFile(stack.enter_context(scratch_file(folder)), v.width) for v in watched}
            trace = stage_of((), stage.ops, [*watched, *passed_on])
            run = CpuStage(model.cpu, trace, matrices, len(windows[0]))
            for index, window in enumerate(windows):
                results = run(window[None], carried[index])
                carried[index] = {value: results[value] for value in passed_on}
                for value, file in seen.items():
                    file.append(results[value])
            del run, results
            for feed, matrix in here.items():
                inputs = partial(_inputs, model, matrices, feed, matrix, seen)
                damping = _TIED_DAMPING * (matrix.name in tables)
                measured[feed] = put_away(
                    store, from_inputs(inputs, matrix.shape[1], pool, damping)
                )
    return {name: [measured[feed] for feed in each] for name, each in wanted.items()}


def _feeds_by_name(trace: Trace, exports: Sequence[Export]) -> dict[str, list[Feed]]:
    """A feed for each matrix that a tensor stacks, or else the first that it has."""
    found: dict[str, dict[Feed, None]] = {}
    for matrix, feed in feeds(trace):
        found.setdefault(matrix.name, {})[feed] = None
    return {
        export.name: list(own)[: len(own) if export.shape[:-2] == (len(own),) else 1]
        for export in exports
        if export.is_rounded and (own := found.get(export.name))
    }


def _inputs(
    model: FloatModel, matrices: Matrices, feed: Feed, matrix: Tensor, seen: Mapping[Value, RowFile]
) -> Iterator[Floats]:
    """The rows that a matrix multiplied."""
    width, file = matrix.shape[1], seen[feed.value]
    if isinstance(feed.op, ops.Mixture):
        chunks = _routed(model, matrices, feed, feed.op, seen)
    else:
        chunks = file.chunks(columns=slice(feed.number * width, (feed.number + 1) * width))
    for rows in chunks:
        if not np.isfinite(rows).all():
            raise ModelError(f"the inputs of tensor {matrix.name} overflow on the calibration text")
        yield rows


def _routed(
    model: FloatModel,
    matrices: Matrices,
    feed: Feed,
    op: ops.Mixture,
    seen: Mapping[Value, RowFile],
) -> Iterator[Floats]:
    """The rows that went to an expert, or its hidden features, times the router's weights."""
    chosen, weights = np.hsplit(np.concatenate(list(seen[op.inputs[1]].chunks())), 2)
    rows, places = np.nonzero(chosen == feed.number)
    weights = weights[rows, places, None]
    for chunk in seen[feed.value].chunks(rows):
        own, weights = weights[: len(chunk)], weights[len(chunk) :]
        yield (_hidden(model, matrices, op, feed.number, chunk) if feed.is_hidden else chunk) * own


def _hidden(
    model: FloatModel, matrices: Matrices, op: ops.Mixture, index: int, x: Floats
) -> Floats:
    """An expert's hidden features, which are its output if its last matrix is the identity."""
    identity = Tensor.of(np.eye(op.hidden_width, dtype=np.float32))
    expert = op.experts[index]._replace(down=identity, down_bias=None)
    value, routes = op.inputs[0], replace(op.inputs[1], width=2)
    hidden = replace(value, width=op.hidden_width)
    alone = replace(op, inputs=(value, routes), outputs=(hidden,), experts=(expert,))
    trace = stage_of(alone.inputs, [alone], alone.outputs)
    own = prepare_matrices(model.cpu, trace, True, None) | dict(matrices)
    inputs = {value: x, routes: np.array([0, 1], np.float32)}  # expert 0, with a weight of 1
    return CpuStage(model.cpu, trace, own, len(x))(np.zeros((1, len(x)), np.int32), inputs)[hidden]
