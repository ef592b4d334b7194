"""`treadle bench`: how fast a model runs on this machine. The benchmarks share its workloads."""

import time
from collections import defaultdict
from statistics import median
from typing import Annotated, NamedTuple

import numpy as np

import treadle
from treadle.backends.cpu import CpuBackend, reading_times
from treadle.cli.flags import JsonLines, LoadFlags, Source
from treadle.cli.terminal import json_line, say
from treadle.graph import ops
from treadle.options import Option
from treadle.scheduling import Batch
from treadle.system import machine

_LONG_PROMPT = 512  # tokens. A shorter one only sets the stage for decoding


class Workload(NamedTuple):
    """Requests of one size, which all run at once."""

    streams: int
    prompt_tokens: int
    decode_steps: int  # after the first token, which the prefill gives

    def speeds(self, prefill_seconds: float, decode_seconds: float) -> dict[str, float]:
        """Tokens per second, by the name of each measure that this workload gives."""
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


PREFILL, DECODE = Workload(1, 512, 0), Workload(1, 16, 48)
STANDARD_WORKLOADS = [
    PREFILL,
    DECODE,
    Workload(4, 16, 24),
    Workload(16, 16, 16),
    Workload(1, 4096, 32),
]


def bench(
    loading: LoadFlags,
    source: Source = treadle.DEFAULT_MODEL,
    rounds: Annotated[int, Option("The median of this many is shown.", low=1)] = 3,
    depth: Annotated[int, Option("The long prompt's tokens; 0 skips it.", low=0)] = 4096,
    profile: Annotated[bool, Option("Show the time of each op instead.")] = False,
    as_json: JsonLines = False,
) -> None:
    """Measure prefill and decode, beside the ceiling that memory sets.

    Sampling is included. The prefix cache and speculation are off.
    """
    if 0 < depth < PREFILL.prompt_tokens:
        raise treadle.InputError(f"--depth is 0 or at least {PREFILL.prompt_tokens}")
    *workloads, deep = STANDARD_WORKLOADS
    if depth:
        workloads.append(deep._replace(prompt_tokens=depth))
    with loading.load(source, prefix_cache=False, cache_dir=None, speculate=None) as model:
        model.warmup()
        for work in workloads:
            if work.prompt_tokens + work.decode_steps >= model.config.context:
                say(f"The context is too short for a prompt of {work.prompt_tokens:,} tokens.")
            elif profile:
                _show_profile(model, work, as_json)
            else:
                _show_speeds(model, work, rounds, as_json)
        if not profile and model.stats().backend == "native":
            _show_ceiling(model, as_json)


def _show_speeds(model: treadle.Model, work: Workload, rounds: int, as_json: bool) -> None:
    speeds = defaultdict(list)
    for _ in range(rounds):
        for name, speed in work.speeds(*time_workload(model, work)).items():
            speeds[name].append(speed)
    for name, each in speeds.items():
        record = {"event": "speed", "work": name, "tokens_per_second": median(each)}
        line = f"{name:<24}{median(each):>10,.1f} tokens/s  ({min(each):,.1f} to {max(each):,.1f})"
        print(json_line(record) if as_json else line, flush=True)


def _show_ceiling(model: treadle.Model, as_json: bool) -> None:
    bandwidth = memory_bandwidth(model.stats().threads)
    size = _bytes_per_step(model)
    record = {"event": "ceiling", "bytes_per_second": bandwidth, "bytes_per_token": size}
    line = (
        f"{'Ceiling for 1 stream':<24}{bandwidth / size:>10,.1f} tokens/s  "
        f"({size / 1e6:,.0f} MB of weights at {bandwidth / 1e9:.1f} GB/s)"
    )
    print(json_line(record | {"tokens_per_second": bandwidth / size}) if as_json else line)


def _show_profile(model: treadle.Model, work: Workload, as_json: bool) -> None:
    name = [*work.speeds(1, 1)][-1]
    spent = _profile(model, work)
    total = sum(seconds for _, seconds in spent)
    if as_json:
        print(json_line({"event": "profile", "work": name, "seconds": dict(spent)}))
        return
    print(f"\n{name}: {total * 1e3:,.2f} ms{' a step' if work.decode_steps else ''}")
    for op, seconds in spent:
        print(f"  {op:<36}{seconds * 1e3:>10,.3f} ms{seconds / total:>8.1%}", flush=True)


def time_workload(model: treadle.Model, work: Workload) -> tuple[float, float]:
    """Seconds of prefill, until every stream has a token, and of decode. Both include sampling."""
    prompts = work.prompts(model.config.vocab_size)
    started = time.perf_counter()
    replies = model.generate_batch(
        prompts, max_new_tokens=work.decode_steps + 1, temperature=0.8, seed=0, ignore_eos=True
    )
    seconds = time.perf_counter() - started
    for reply in replies:
        if reply.error or reply.cached_tokens or len(reply.token_ids) <= work.decode_steps:
            raise treadle.TreadleError(reply.error or "a reply was cached or cut short")
    decode = min(reply.timings.total - reply.timings.time_to_first_token for reply in replies)
    return seconds - decode, decode


def memory_bandwidth(threads: int) -> float:
    """Bytes per second, when these threads read an array that no cache can hold."""
    size = min(2**30, machine.available_memory() // 2) // 2**20 * 2**20
    return size / min(map(median, reading_times(threads, size, rounds=7)))


def _bytes_per_step(model: treadle.Model) -> float:
    """The weights that one token must read. Bandwidth over this is the ceiling for one stream."""
    return sum(_bytes_read(op) for op in model.trace.ops)


def _profile(model: treadle.Model, work: Workload) -> list[tuple[str, float]]:
    """Seconds by kind of op, longest first: for the prefill or, if it decodes, for one step."""
    backend = model.runner.backend
    if not isinstance(backend, CpuBackend):
        raise treadle.InputError("only the native CPU back end can be profiled")
    names = ["Python", "Sampling", *map(_describe, backend.trace.ops)]

    def clocks() -> list[float]:
        native = [backend.sampling_seconds, *backend.op_seconds()]
        return [time.perf_counter() - sum(native), *native]

    before = clocks()

    def restart_at_first_decode(batch: Batch) -> None:
        nonlocal before
        if batch.kind == "decode":
            model.runner.before_forward = None
            before = clocks()

    model.runner.before_forward = restart_at_first_decode
    try:
        time_workload(model, work)
    finally:
        model.runner.before_forward = None
    spent: defaultdict[str, float] = defaultdict(float)
    for name, start, end in zip(names, before, clocks(), strict=True):
        spent[name] += (end - start) / max(work.decode_steps, 1)
    return sorted(spent.items(), key=lambda item: -item[1])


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
