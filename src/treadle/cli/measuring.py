"""Times a loaded model, for `treadle bench` and the benchmarks. None of this is public."""

import time
from collections import defaultdict
from statistics import median
from typing import Any, NamedTuple

import numpy as np

from treadle.backends.cpu import CpuBackend, reading_times
from treadle.engine.model import Model
from treadle.errors import InputError, TreadleError
from treadle.graph import Trace, ops
from treadle.scheduling import Batch
from treadle.system import machine

_LONG_PROMPT = 512  # tokens. A shorter one only sets the stage for decoding


class Work(NamedTuple):
    streams: int
    prompt_tokens: int
    decode_steps: int  # after the first token, which the prefill gives

    def speeds(self, prefill_seconds: float, decode_seconds: float) -> dict[str, float]:
        """Tokens per second, by the name of each measure that this work gives."""
        speeds = {}
        name = f"Decode, {self.streams} stream{'s' * (self.streams > 1)}"
        if self.prompt_tokens >= _LONG_PROMPT:
            name = f"Decode at depth {self.prompt_tokens:,}"
            prefill = self.streams * self.prompt_tokens / prefill_seconds
            speeds[f"Prefill, {self.prompt_tokens:,} tokens"] = prefill
        if self.decode_steps:
            speeds[name] = self.streams * self.decode_steps / decode_seconds
        return speeds

    def prompts(self, vocabulary: int) -> list[list[int]]:
        """Random tokens, from the middle of the vocabulary: special ones are at its ends."""
        shape = self.streams, self.prompt_tokens
        ids = np.random.default_rng(0).integers(vocabulary // 4, vocabulary * 3 // 4, shape)
        prompts: list[list[int]] = ids.tolist()
        return prompts


PREFILL, DECODE = Work(1, 512, 0), Work(1, 16, 48)
STANDARD_WORK = [PREFILL, DECODE, Work(4, 16, 24), Work(16, 16, 16), Work(1, 4096, 32)]


def time_work(model: Model, work: Work) -> tuple[float, float]:
    """The seconds until every stream has a token, and after that, with sampling and text."""
    prompts = work.prompts(model.config.vocab_size)
    started = time.perf_counter()
    replies = model.generate_batch(
        prompts, max_new_tokens=work.decode_steps + 1, temperature=0.8, seed=0, ignore_eos=True
    )
    seconds = time.perf_counter() - started
    for reply in replies:
        if reply.error or reply.cached_tokens or len(reply.token_ids) <= work.decode_steps:
            raise TreadleError(reply.error or "a reply was cached or cut short")
    decode = min(reply.timings.total - reply.timings.time_to_first_token for reply in replies)
    return seconds - decode, decode


def memory_bandwidth(threads: int) -> float:
    """Bytes per second, when these threads read an array that no cache can hold."""
    size = min(2**30, machine.available_memory() // 2) // 2**20 * 2**20
    return size / min(map(median, reading_times(threads, size, rounds=7)))


def bytes_per_step(model: Model) -> float:
    """The weights that one token must read. Bandwidth over this is the ceiling for one stream."""
    return sum(_bytes_read(op) for op in _trace(model).ops)


def profile(model: Model, work: Work) -> list[tuple[str, float]]:
    """Seconds by kind of op, longest first: for the prefill or, if it decodes, for one step."""
    backend = model._core.engine.stepper.backend
    if not isinstance(backend, CpuBackend):
        raise InputError("only the native CPU back end can be profiled")
    names = ["Python", "Sampling", *map(_describe, _trace(model).ops)]

    def clocks() -> list[float]:
        native = [backend.sampling_seconds, *backend.op_seconds()]
        return [time.perf_counter() - sum(native), *native]

    before = clocks()

    def forward(batch: Batch, *others: Any) -> bool:
        nonlocal before
        if batch.kind == "decode":  # the first such step starts the clocks anew
            del backend.forward
            before = clocks()
        return CpuBackend.forward(backend, batch, *others)

    vars(backend)["forward"] = forward
    try:
        time_work(model, work)
    finally:
        vars(backend).pop("forward", None)
    spent: defaultdict[str, float] = defaultdict(float)
    for name, start, end in zip(names, before, clocks(), strict=True):
        spent[name] += (end - start) / max(work.decode_steps, 1)
    return sorted(spent.items(), key=lambda item: -item[1])


def _trace(model: Model) -> Trace:
    return model._core.traced.trace


def _bytes_read(op: ops.Op) -> float:
    if isinstance(op, ops.Embed):
        return 0
    size = sum(matrix.nbytes for matrix in op.matrices())
    if isinstance(op, ops.Mixture):  # a route is an expert's number and its weight
        return size * (op.inputs[1].width // 2) / len(op.experts)
    return size


def _describe(op: ops.Op) -> str:
    if not isinstance(op, ops.Linear):
        return type(op).__name__
    types = "+".join(dict.fromkeys(matrix.type.name for matrix in op.matrices()))
    rows = sum(matrix.shape[0] for matrix in op.matrices())
    return f"Linear {op.inputs[0].width} to {rows}, {types}"
