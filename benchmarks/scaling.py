"""Checks and times the native back end at each number of threads. See benchmarks/machine.py."""

import time
from functools import cache
from statistics import median

from tokenizers.pre_tokenizers import ByteLevel

import treadle
from benchmarks import models
from benchmarks.rounds import heading, processor_name, row
from tests.support.kernels import random_weights
from treadle.cli.bench import DECODE, PREFILL, Ceilings, Workload, profile_workload, time_workload
from treadle.system import machine, topology

REAL = {}, [PREFILL, DECODE, Workload(16, 16, 16)], 3  # a model's sizes, workloads and rounds
TINY = {"layers": 1, "vocabulary": 512}, [Workload(1, 4, 2), Workload(2, 4, 2)], 1


def thread_counts(default, logical):
    """Powers of two, the default, one fewer (which is not placed), and every logical CPU."""
    powers = {2**power for power in range(default.bit_length())}
    return sorted({*powers, max(default - 1, 1), default, logical})


@cache
def random_blocks(columns, type_name):
    return random_weights(type_name, 101, columns)[0].reshape(101, -1)


def add_made_up_words(writer, size):
    tokens = [*sorted(ByteLevel.alphabet()), "ab"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens + [f"Ġword{index}" for index in range(len(tokens), size)])
    writer.add_token_merges(["a b"])
    writer.add_eos_token_id(2)


def results_of(model, work):
    """Logprobs of a batch's prefill and decode steps, which no number of threads may change."""
    prompts = work.prompts(model.config.vocab_size)
    options = {"max_new_tokens": 3, "temperature": 0, "ignore_eos": True, "logprobs": 5}
    logprobs = [reply.logprobs for reply in model.generate_batch(prompts, **options)]
    return logprobs, model.logits(prompts[0]).tobytes()


def run(folder, seconds, tiny):
    """Prints a table, and gives the names of the rows whose results were wrong."""
    deadline, (sizes, workloads, rounds) = time.monotonic() + seconds, TINY if tiny else REAL
    path, cores, default = folder / "m.gguf", topology.physical_cores(), machine.default_threads()
    models.write_llama(path, "Q4_K", **sizes, rows_of=random_blocks, add_words=add_made_up_words)
    logical, nodes = sum(len(core.cpus) for core in cores), len({core.node for core in cores})
    print(f"{processor_name()}: {len(cores)} cores, {logical} logical CPUs, {nodes} NUMA nodes")
    print(f"Tokens a second, and against one thread, on {path.stat().st_size / 1e6:,.0f} MB\n")
    names = [[*work.speeds(1, 1)][-1] for work in workloads]
    print(heading("Threads", "Placed", "Same bits", *names, "Waits a step", "GB/s", "Int8 G/s"))
    first, wrong = None, []
    for threads in thread_counts(default, logical if default == len(cores) else default):
        if time.monotonic() > deadline:
            print(row(str(threads), "skipped: raise --seconds"))
            continue
        with treadle.load(path, threads=threads, prefix_cache=False, speculate=None) as model:
            results, ceilings = results_of(model, workloads[-1]), Ceilings(model)
            speeds = [
                median(work.speeds(*time_workload(model, work))[name] for _ in range(rounds))
                for work, name in zip(workloads, names, strict=True)
            ]
            waits = [profile_workload(model, work)[1] for work in workloads if work.decode_steps]
        first = first or (results, speeds)
        is_same, is_placed = results == first[0], topology.place_threads(threads, cores)
        wrong += [] if is_same else [f"{threads} threads differ from one"]
        cells = [str(threads), "yes" if is_placed else "no", "yes" if is_same else "NO"]
        cells += [f"{a:,.1f} ({a / b:.1f}x)" for a, b in zip(speeds, first[1], strict=True)]
        cells += [" / ".join(f"{each:.0f}" for each in waits)]
        cells += [f"{ceilings.bandwidth[0] / 1e9:.0f}", f"{ceilings.int8_peak / 1e9:,.0f}"]
        print(row(*cells), flush=True)
    return wrong
