"""`treadle bench`: how fast a model runs on this machine. The benchmarks share its workloads."""

import time
from collections import defaultdict
from collections.abc import Callable
from math import prod
from statistics import median
from typing import Annotated, NamedTuple

import numpy as np

import treadle
from treadle.backends.cpu import CpuBackend
from treadle.backends.cpu.peaks import int8_peak, memory_bandwidth
from treadle.cli.flags import JsonLines, LoadFlags, Source
from treadle.cli.terminal import json_line, say
from treadle.graph import ops
from treadle.options import Option
from treadle.scheduling import Batch
from treadle.weights import Tensor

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
    """Measure prefill and decode, beside the ceilings that memory and arithmetic set.

    Sampling is included. The prefix cache and speculation are off.
    """
    if 0 < depth < PREFILL.prompt_tokens:
        raise treadle.InputError(f"--depth is 0 or at least {PREFILL.prompt_tokens}")
    loading.refuse_adapters()
    *workloads, deep = STANDARD_WORKLOADS
    if depth:
        workloads.append(deep._replace(prompt_tokens=depth))
    with loading.load(source, prefix_cache=False, cache_dir=None, speculate=None) as model:
        model.warmup()
        ceilings = Ceilings(model) if model.stats().backend == "native" and not profile else None
        for work in workloads:
            if work.prompt_tokens + work.decode_steps >= model.config.context:
                say(f"The context is too short for a prompt of {work.prompt_tokens:,} tokens.")
            elif profile:
                _show_profile(model, work, as_json)
            else:
                speeds = _show_speeds(model, work, rounds, as_json)
                if ceilings and work.streams == 1 and work.decode_steps:
                    ceilings.note_decoding(max(speeds))
        if ceilings:
            ceilings.probe()
            _show_ceilings(ceilings, as_json)


class Ceilings:
    """The most that a model's threads have been seen to read and to multiply in a second.

    A machine's speed drifts, so each probe can raise them, and so can decoding itself.
    """

    def __init__(self, model: treadle.Model) -> None:
        self._threads = model.stats().threads
        self.bytes_per_token = sum(_per_token(op, lambda m: m.nbytes) for op in model.trace.ops)
        # A prompt's tokens skip what only the logits need.
        layers = [op for op in model.trace.ops if op.outputs[0].rows is ops.Rows.TOKENS]
        self.products_per_token = sum(_per_token(op, lambda m: prod(m.shape)) for op in layers)
        self.bandwidth, self.int8_peak = (0.0, ""), 0.0  # the former with its way of reading
        self.probe()

    def probe(self) -> None:
        # On as many bytes as the model has, so that caches help both alike.
        found = memory_bandwidth(self._threads, int(self.bytes_per_token))
        self.bandwidth = max(self.bandwidth, found)
        self.int8_peak = max(self.int8_peak, int8_peak(self._threads))

    def note_decoding(self, tokens_per_second: float) -> None:
        self.bandwidth = max(self.bandwidth, (tokens_per_second * self.bytes_per_token, "decoding"))


def _show_speeds(model: treadle.Model, work: Workload, rounds: int, as_json: bool) -> list[float]:
    """Gives each round's speed in the workload's last measure."""
    speeds = defaultdict(list)
    for _ in range(rounds):
        for name, speed in work.speeds(*time_workload(model, work)).items():
            speeds[name].append(speed)
    for name, each in speeds.items():
        record = {"event": "speed", "work": name, "tokens_per_second": median(each)}
        line = f"{name:<24}{median(each):>10,.1f} tokens/s  ({min(each):,.1f} to {max(each):,.1f})"
        print(json_line(record) if as_json else line, flush=True)
    return each


def _show_ceilings(ceilings: Ceilings, as_json: bool) -> None:
    (bandwidth, way), size = ceilings.bandwidth, ceilings.bytes_per_token
    peak, products = ceilings.int8_peak, ceilings.products_per_token
    if as_json:
        record = {
            "event": "ceiling",
            "bytes_per_second": bandwidth,
            "bytes_per_token": size,
            "tokens_per_second": bandwidth / size,
            "read_by": way,
            "int8_products_per_second": peak,
            "products_per_prompt_token": products,
        }
        print(json_line(record))
        return
    print(
        f"{'Int8 peak for prefill':<24}{peak / products:>10,.1f} tokens/s  "
        f"({products / 1e6:,.0f} M products at {peak / 1e9:,.0f} G/s)\n"
        f"{'Ceiling for 1 stream':<24}{bandwidth / size:>10,.1f} tokens/s  "
        f"({size / 1e6:,.0f} MB of weights at {bandwidth / 1e9:.1f} GB/s, read by {way})"
    )


def _show_profile(model: treadle.Model, work: Workload, as_json: bool) -> None:
    name = [*work.speeds(1, 1)][-1]
    spent, waits = profile_workload(model, work)
    total = sum(seconds for _, seconds in spent)
    if as_json:
        record = {"event": "profile", "work": name, "seconds": dict(spent), "waits": waits}
        print(json_line(record))
        return
    each = " a step" if work.decode_steps else ""
    print(f"\n{name}: {total * 1e3:,.2f} ms and {waits:,.0f} waits{each}")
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


def profile_workload(model: treadle.Model, work: Workload) -> tuple[list[tuple[str, float]], float]:
    """Seconds by kind of op, longest first, and the times that threads wait for one another.

    Both are for the prefill or, if the workload decodes, for one step.
    """
    backend = model.runner.backend
    if not isinstance(backend, CpuBackend):
        raise treadle.InputError("only the native CPU back end can be profiled")
    names = ["Python", "Sampling", *map(_describe, backend.trace.ops)]

    def clocks() -> list[float]:
        native = [backend.sampling_seconds, *backend.op_seconds()]
        return [time.perf_counter() - sum(native), *native]

    before, waits_before = clocks(), backend.waits()

    def restart_at_first_decode(batch: Batch) -> None:
        nonlocal before, waits_before
        if batch.kind == "decode":
            model.runner.before_forward = None
            before, waits_before = clocks(), backend.waits()

    model.runner.before_forward = restart_at_first_decode
    try:
        time_workload(model, work)
    finally:
        model.runner.before_forward = None
    spent: defaultdict[str, float] = defaultdict(float)
    steps = max(work.decode_steps, 1)
    for name, start, end in zip(names, before, clocks(), strict=True):
        if end != start:  # a row op's time goes to the op that it is folded into
            spent[name] += (end - start) / steps
    return sorted(spent.items(), key=lambda item: -item[1]), (
        backend.waits() - waits_before
    ) / steps


def _per_token(op: ops.Op, measure: Callable[[Tensor], int]) -> float:
    """The sum of a measure over the matrices by which an op multiplies one token."""
    if isinstance(op, ops.Embed):
        return 0
    size = sum(map(measure, op.matrices()))
    if isinstance(op, ops.Mixture):  # a route is an expert's number and its weight
        return size * (op.inputs[1].width // 2) / len(op.experts)
    return size


def _describe(op: ops.Op) -> str:
    if not isinstance(op, ops.Linear):
        return type(op).__name__
    types = "+".join(dict.fromkeys(matrix.type.name for matrix in op.matrices()))
    rows = sum(matrix.shape[0] for matrix in op.matrices())
    return f"Linear {op.inputs[0].width} to {rows}, {types}"
