"""Estimates the KL divergence that each tensor would cause in each type.

A few rows are quantised to every type, which gives the types' losses and some real errors. A probe
then puts such errors into all of a tensor's rows, and runs the rest of the model. KL grows with the
square of small errors, so the other types' follows from their losses.
"""

import math
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from treadle.backends.cpu.program import prepare_matrices
from treadle.backends.cpu.stages import Arrays, CpuStage
from treadle.checkpoints.transforms import gather_rows
from treadle.conversion.allocation import candidates
from treadle.conversion.compensation import compensate
from treadle.conversion.encoding import CHUNK_WEIGHTS, Export, check_range
from treadle.conversion.float_model import FloatModel, feeds, role_and_layer
from treadle.conversion.moments import Floats, uncorrelated
from treadle.graph import Trace, ops
from treadle.weights import Tensor, to_bf16

# Tensors of one role share a probe with those of neighbouring layers, which bounds the work.
_BANDS = 8
_TRIAL_ROWS = 32
_PROBED_TYPES = "IQ4_XS", "IQ4_NL"  # every tensor can take one of them
_LEAST_KL = 1e-9  # so that spare bytes go even to a tensor that the text did not reach
_Probe = tuple[str, int]  # a role and a band


class _Trial(NamedTuple):
    """What rounding did to some rows, as if each had a mean square of 1."""

    losses: NDArray[np.float64]  # for each candidate type, as a share of the probed type's
    errors: Floats  # [rows, columns], in the probed type


def measure_costs(
    model: FloatModel,
    exports: Sequence[Export],
    windows: Sequence[NDArray[np.int32]],
    pool: Executor,
    advance: Callable[[float], None],
) -> dict[str, NDArray[np.float64]]:
    """For each tensor that is rounded, the KL with each of its `candidates`."""
    rounded = {export.name: export for export in exports if export.is_rounded}
    probes, slices = _probes(list(rounded)), _slices(model.trace)
    losses: dict[str, list[NDArray[np.float64]]] = defaultdict(list)
    # What has reached this stage, for each window: in the model as it is, and under each probe.
    clean: list[Arrays] = [{} for _ in windows]
    streams: dict[_Probe, list[Arrays]] = {}
    divergences: dict[_Probe, float] = {}
    for stage, matrices in model.in_turn(advance):
        changed: dict[_Probe, list[Tensor]] = defaultdict(list)
        for matrix in dict.fromkeys(stage.matrices()):
            if matrix.name in rounded:
                changed[probes[matrix.name]].append(matrix)
        streams = dict.fromkeys(changed, clean) | streams
        plain = CpuStage(model.cpu, stage, matrices, len(windows[0]))
        clean = _advanced(plain, windows, clean)
        for probe, stream in streams.items():
            run = plain
            if probe in changed:
                own = dict(matrices)
                for matrix in changed[probe]:
                    trial = _try_types(matrix, rounded[matrix.name], slices.get(matrix, 0), pool)
                    losses[matrix.name].append(trial.losses)
                    noisy = _with_errors(matrix, trial.errors, slices.get(matrix, 0))
                    table = Trace((ops.Embed((), (), noisy),), {})
                    own[matrix] = prepare_matrices(model.cpu, table, True, None)[noisy]
                run = CpuStage(model.cpu, stage, own, len(windows[0]))
            if stage is model.stages[-1]:
                pairs = zip(windows, stream, clean, strict=True)
                each = [_kl(to[stage.result], run(w[None], x)[stage.result]) for w, x, to in pairs]
                divergences[probe] = max(float(np.mean(each)), _LEAST_KL)
            else:
                streams[probe] = _advanced(run, windows, stream)
    sharing = Counter(probes[name] for name in losses)
    costs = {
        name: np.mean(each, 0) * divergences[probes[name]] / sharing[probes[name]]
        for name, each in losses.items()
    }
    # A tensor that the text does not pass through, as in a prediction layer, counts as a usual one.
    scales = [each[0] / _by_bits(rounded[name])[0] for name, each in costs.items()]
    usual = np.median(scales or 1)
    return {name: usual * _by_bits(export) for name, export in rounded.items()} | costs


def _by_bits(export: Export) -> NDArray[np.float64]:
    """In proportion to each candidate's squared error, which each further bit divides by four."""
    bits = np.array([8 * kind.block_bytes / kind.block_size for kind in candidates(export)])
    errors: NDArray[np.float64] = math.prod(export.shape) * 0.25**bits
    return errors


def _advanced(
    run: CpuStage, windows: Sequence[NDArray[np.int32]], stream: list[Arrays]
) -> list[Arrays]:
    return [run(window[None], inputs) for window, inputs in zip(windows, stream, strict=True)]


def _probes(names: list[str]) -> dict[str, _Probe]:
    """Bands are narrow at both ends of the model, where neighbouring layers differ most."""
    places = {name: role_and_layer(name) for name in names}
    depth = 1 + max((layer or 0 for _, layer in places.values()), default=0)
    edges = np.round(depth * (1 - np.cos(np.linspace(0, np.pi, _BANDS + 1))) / 2)
    return {
        name: (role, int(np.searchsorted(edges, layer or 0, "right")))
        for name, (role, layer) in places.items()
    }


def _slices(trace: Trace) -> Mapping[Tensor, int]:
    """The number of each matrix among its op's experts or heads."""
    return {matrix: feed.number for matrix, feed in feeds(trace)}


def _try_types(matrix: Tensor, export: Export, index: int, pool: Executor) -> _Trial:
    stored = export.factors[index % len(export.factors)] if export.factors else None
    factors = stored() if stored else uncorrelated(np.ones(matrix.shape[1]))
    count = min(_TRIAL_ROWS, matrix.shape[0])
    rows = gather_rows(matrix, np.arange(count) * matrix.shape[0] // count).floats()
    check_range(rows, matrix.name, export.type)
    sizes = _sizes(rows)
    sizes[sizes == 0] = 1
    kinds = candidates(export)
    results = list(pool.map(partial(compensate, rows, factors=factors), kinds))
    losses = np.array([(each.losses / sizes**2).sum(dtype=float) for each in results]) + 1e-30
    probed = next(i for i, kind in enumerate(kinds) if kind.name in _PROBED_TYPES)
    errors = (results[probed].errors / sizes).T.take(np.argsort(factors.order), axis=1)
    return _Trial(losses / losses[probed], errors)


def _with_errors(matrix: Tensor, errors: Floats, index: int) -> Tensor:
    """Gives each row one of the errors, at the row's own scale, and with either sign."""
    random = np.random.default_rng([zlib.crc32(matrix.name.encode()), index])
    errors = np.concatenate([errors, -errors])
    choices = random.integers(len(errors), size=matrix.shape[0])
    result, step = np.empty(matrix.shape, np.uint16), max(1, CHUNK_WEIGHTS // matrix.shape[1])
    whole = replace(matrix, read=matrix.read().view)  # so that it is rearranged only once
    for start in range(0, len(result), step):
        rows = whole.rows(start, min(start + step, len(result))).floats()
        rows += errors[choices[start : start + step]] * _sizes(rows)[:, None]
        result[start : start + step] = to_bf16(rows)
    matrix.release()
    return replace(matrix, read=result.view(np.uint8).ravel)


def _sizes(rows: Floats) -> Floats:
    sizes: Floats = np.sqrt(np.square(rows).mean(1))
    return sizes


def _kl(reference: Floats, logits: Floats) -> float:
    """The mean over positions. With d the change in the logits, KL is log E[exp d] - E[d].

    The first position is left out: it is by far the most fragile, and only a prompt of one token
    is continued from it.
    """
    total = 0.0
    for before, after in zip(reference[1:], logits[1:], strict=True):
        chances, change = np.exp(before - before.max(), dtype=float), (after - before).astype(float)
        chances /= chances.sum()
        change -= change.max()
        total += np.log(chances @ np.exp(change)) - chances @ change
    return total / max(len(reference) - 1, 1)
