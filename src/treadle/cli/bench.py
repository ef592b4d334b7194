"""`treadle bench`: how fast a model runs on this machine."""

from collections import defaultdict
from dataclasses import replace
from statistics import median
from typing import Annotated

import treadle
from treadle.cli import measuring
from treadle.cli.declaring import Flag
from treadle.cli.flags import JsonLines, LoadFlags, Source
from treadle.cli.records import json_line
from treadle.cli.terminal import say


def bench(
    loading: LoadFlags,
    source: Source = treadle.DEFAULT_MODEL,
    rounds: Annotated[int, Flag("The median of this many is shown.", least=1)] = 3,
    depth: Annotated[int, Flag("The long prompt's tokens; 0 skips it.", least=0)] = 4096,
    profile: Annotated[bool, Flag("Show the time of each op instead.")] = False,
    as_json: JsonLines = False,
) -> None:
    """Measure prefill and decode, beside the ceiling that memory sets.

    Sampling is included. The prefix cache and speculation are off.
    """
    if 0 < depth < measuring.PREFILL.prompt_tokens:
        raise treadle.InputError(f"--depth is 0 or at least {measuring.PREFILL.prompt_tokens}")
    *works, deep = measuring.STANDARD_WORK
    if depth:
        works.append(deep._replace(prompt_tokens=depth))
    with replace(loading, prefix_cache=False, cache_dir=None, speculate=None).load(source) as model:
        model.warmup()
        for work in works:
            if work.prompt_tokens + work.decode_steps >= model.config.context:
                say(f"The context is too short for a prompt of {work.prompt_tokens:,} tokens.")
            elif profile:
                _show_profile(model, work, as_json)
            else:
                _show_speeds(model, work, rounds, as_json)
        if not profile and model.stats().backend == "native":
            _show_ceiling(model, as_json)


def _show_speeds(model: treadle.Model, work: measuring.Work, rounds: int, as_json: bool) -> None:
    speeds = defaultdict(list)
    for _ in range(rounds):
        for name, speed in work.speeds(*measuring.time_work(model, work)).items():
            speeds[name].append(speed)
    for name, each in speeds.items():
        record = {"event": "speed", "work": name, "tokens_per_second": median(each)}
        line = f"{name:<24}{median(each):>10,.1f} tokens/s  ({min(each):,.1f} to {max(each):,.1f})"
        print(json_line(record) if as_json else line, flush=True)


def _show_ceiling(model: treadle.Model, as_json: bool) -> None:
    bandwidth = measuring.memory_bandwidth(model.stats().threads)
    size = measuring.bytes_per_step(model)
    record = {"event": "ceiling", "bytes_per_second": bandwidth, "bytes_per_token": size}
    line = (
        f"{'Ceiling for 1 stream':<24}{bandwidth / size:>10,.1f} tokens/s  "
        f"({size / 1e6:,.0f} MB of weights at {bandwidth / 1e9:.1f} GB/s)"
    )
    print(json_line(record | {"tokens_per_second": bandwidth / size}) if as_json else line)


def _show_profile(model: treadle.Model, work: measuring.Work, as_json: bool) -> None:
    name = [*work.speeds(1, 1)][-1]
    spent = measuring.profile(model, work)
    total = sum(seconds for _, seconds in spent)
    if as_json:
        print(json_line({"event": "profile", "work": name, "seconds": dict(spent)}))
        return
    print(f"\n{name}: {total * 1e3:,.2f} ms{' a step' if work.decode_steps else ''}")
    for op, seconds in spent:
        print(f"  {op:<36}{seconds * 1e3:>10,.3f} ms{seconds / total:>8.1%}", flush=True)
