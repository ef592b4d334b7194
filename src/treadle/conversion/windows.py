"""The tokens to measure on: from the user's text or, without one, from the model itself."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from treadle.backends.cpu.program import prepare_matrices
from treadle.backends.cpu.stages import CpuStage, stage_of
from treadle.conversion.float_model import FloatModel
from treadle.errors import InputError
from treadle.options.loading import KvTypes
from treadle.text.tokenizer.base import Tokenizer

MIN_TOKENS, MAX_TOKENS = 1024, 32768
WRITTEN_TOKENS = 8192  # by the model, when there is no text
_WINDOW, _PROBE_WINDOW, _WRITTEN_WINDOW = 512, 128, 256
_PROBE_SHARE, _MOST_PROBE_WINDOWS = 32, 4  # one token in so many is for probes
_LONGEST_TEXT, _PASSAGES = 1 << 20, 256  # characters that are tokenised, and in how many parts
_WRITERS = 16  # sequences that are written at once


class Windows(NamedTuple):
    """Sequences of tokens. Probes get their own: errors cancel best on what they were fitted to."""

    calibration: list[NDArray[np.int32]]
    probes: list[NDArray[np.int32]]


def text_tokens(text: str, path: Path, tokenizer: Tokenizer) -> NDArray[np.int32]:
    """A text's tokens. A long one gives passages from all through it."""
    count = -(-len(text) * _PASSAGES // _LONGEST_TEXT) if len(text) > _LONGEST_TEXT else 1
    size = -(-len(text) // count)
    passages = [text[i * size : (i + 1) * size] for i in _spread(count, _PASSAGES)]
    ids = [i for each in passages for i in tokenizer.encode(each, add_special_tokens=False)]
    if len(ids) < MIN_TOKENS:
        raise InputError(
            f"{path} has {len(ids):,} tokens, too few to calibrate on: it needs at least "
            f"{MIN_TOKENS:,}, and {WRITTEN_TOKENS:,} or more are better"
        )
    return np.array(ids, np.int32)


def cut_windows(ids: NDArray[np.int32], start: list[int], context: int, probing: bool) -> Windows:
    """Cuts tokens into sequences that each begin with `start`."""

    def cut(tokens: NDArray[np.int32], size: int) -> list[NDArray[np.int32]]:
        step = max(min(size, context) - len(start), 1)
        return np.split(tokens, range(step, len(tokens), step))

    def begun(parts: list[NDArray[np.int32]]) -> list[NDArray[np.int32]]:
        return [np.append(np.array(start, np.int32), part) for part in parts]

    probes = []
    if probing:
        parts = cut(ids, _PROBE_WINDOW)
        count = np.clip(round(len(ids) / _PROBE_SHARE / _PROBE_WINDOW), 1, _MOST_PROBE_WINDOWS)
        taken = _spread(len(parts) - 1, count)  # the last may be short
        probes = [parts[i] for i in taken]
        ids = np.concatenate([part for i, part in enumerate(parts) if i not in taken])
    parts = cut(ids, _WINDOW)
    kept = [parts[i] for i in _spread(len(parts), MAX_TOKENS // len(parts[0]))]
    return Windows(begun(kept), begun(probes))


def written_windows(
    model: FloatModel, start: list[int], context: int, count: int, advance: Callable[[float], None]
) -> Windows:
    """About `count` tokens that the model draws, and some for probes. First ones are at random."""
    trace, length = (
        stage_of((), model.trace.ops, [model.trace.result]),
        min(_WRITTEN_WINDOW, context),
    )
    matrices = prepare_matrices(model.cpu, trace, True, None)
    run = CpuStage(model.cpu, trace, matrices, length, _WRITERS, KvTypes("bf16", "bf16"))
    random, rounds = np.random.default_rng(0), -(-count // (_WRITERS * length))

    def write(sequences: int, length: int) -> list[NDArray[np.int32]]:
        tokens = random.integers(trace.result.width, size=(sequences, length), dtype=np.int32)
        tokens[:, : len(start)] = start
        for at in range(length - 1):
            logits = run(tokens[:, at : at + 1], {}, at)[trace.result]
            advance(1 / (length * (rounds + 1)))
            if at >= len(start):
                totals = np.exp(logits - logits.max(1, keepdims=True)).cumsum(1, dtype=float)
                tokens[:, at + 1] = (totals < random.random((sequences, 1)) * totals[:, -1:]).sum(1)
        return list(tokens)

    probes = write(2, min(_PROBE_WINDOW, length))
    windows = [window for _ in range(rounds) for window in write(_WRITERS, length)]
    for matrix in matrices:
        matrix.release()
    return Windows(windows, probes)


def _spread(total: int, count: int) -> list[int]:
    """At most `count` numbers below `total`, evenly apart."""
    count = min(count, total)
    return [(2 * i + 1) * total // (2 * count) for i in range(count)]
