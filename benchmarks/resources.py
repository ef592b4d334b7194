"""Start-up time, memory, idling, sharing cores, and growth with the context. Linux only.

python -m benchmarks.resources [start | memory | idle | sharing | growth ...]
"""

import argparse
import compileall
import mmap
import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path
from statistics import median

import treadle
from benchmarks.models import model_file
from benchmarks.rounds import heading, ratios, row, spread
from treadle.system.machine import default_threads

MODELS = ["smol-q8_0", "1b-q4_k_m"]
# Each prints a line at its first token.
OURS = """
import sys, treadle
print(treadle.load(sys.argv[1]).generate("A loom is", max_new_tokens=1).token_ids, flush=True)
"""
THEIRS = f"""
import sys, llama_cpp
threads = {default_threads()}
model = llama_cpp.Llama(sys.argv[1], n_threads=threads, n_threads_batch=threads, verbose=False)
print(model("A loom is", max_tokens=1), flush=True)
"""
PEAK = """
import sys, treadle
model = treadle.load(sys.argv[1])
model.generate(list(range(100, 1124)), max_new_tokens=64, ignore_eos=True)
stats = model.stats()
peak = open("/proc/self/status").read().split("VmHWM:")[1].split()[0]
print(int(peak) * 1024, stats.pool_mib * 2**20 * stats.peak_pages / stats.pool_pages)
"""
# Decodes for three seconds each time that it reads a line, and prints its speed.
DECODER = """
import sys, time, treadle
model = treadle.load(sys.argv[1], prefix_cache=False)
for _ in sys.stdin:
    start, tokens = time.perf_counter(), 0
    while time.perf_counter() - start < 3:
        tokens += len(model.generate("A", max_new_tokens=16, ignore_eos=True).token_ids)
    print(tokens / (time.perf_counter() - start), flush=True)
"""


def launch(script, name):
    line = [sys.executable, "-c", script, model_file(name)]
    return subprocess.Popen(line, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def first_line(script, name):
    """The line, and the seconds from the start of the process."""
    started = time.perf_counter()
    with launch(script, name) as process:
        line = process.stdout.readline()
        assert line
        return line, time.perf_counter() - started


def start(args):
    for package in ("treadle", "llama_cpp"):  # as an installer would have
        compileall.compile_dir(Path(find_spec(package).origin).parent, quiet=1)
    print(heading("Seconds to the first token", "Treadle", "llama-cpp-python", "Their time / ours"))
    for name in args.models:
        times = [
            [first_line(s, name)[1] for s in (OURS, THEIRS)] for _ in range(2 * args.rounds + 1)
        ]
        ours, theirs = zip(*times[1:], strict=True)
        print(
            row(name, f"{median(ours):.2f}", f"{median(theirs):.2f}", spread(ratios(theirs, ours)))
        )


def memory(args):
    print(heading("MB, for 1,024 + 64 tokens", "Peak", "File", "KV in use", "Peak less those two"))
    for name in args.models:
        peak, kv = map(float, first_line(PEAK, name)[0].split())
        size = model_file(name).stat().st_size
        print(row(name, *(f"{each / 1e6:,.0f}" for each in (peak, size, kv, peak - size - kv))))


def idle(args):
    with treadle.load(model_file("smol-q8_0")) as model:
        model.generate("A loom is")
        time.sleep(0.1)
        before = time.process_time()
        time.sleep(5)
        print(f"CPU time in 5 idle seconds: {(time.process_time() - before) * 1e3:.1f} ms")


def sharing(args):
    def speeds(*engines):
        for engine in engines:
            print(file=engine.stdin, flush=True)
        return [float(engine.stdout.readline()) for engine in engines]

    with launch(DECODER, "smol-q8_0") as first, launch(DECODER, "smol-q8_0") as second:
        speeds(first, second)
        shares = [min(speeds(first, second)) / speeds(first)[0] for _ in range(args.rounds)]
    print(f"The slower of two engines on the same cores, as a share of one alone: {spread(shares)}")


def growth(args):
    """On four of the 1B's layers."""

    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE

    print(heading("Context", "Decode step, ms", "Memory added, MB", "KV in use, MB"))
    with treadle.load(model_file("slice-q4_k"), context=33_000) as model:
        model.warmup()
        before = resident()
        for depth in (16, 4096, 8192, 16_384, 32_768):
            prompt = [100 + i % 9000 for i in range(depth)]  # each continues the one before
            replies = [
                model.generate(prompt, max_new_tokens=33, ignore_eos=True, seed=0)
                for _ in range(args.rounds)
            ]
            step = 1e3 / median(reply.timings.tokens_per_second for reply in replies)
            stats, added = model.stats(), resident() - before
            kv = stats.pool_mib * 2**20 * stats.peak_pages / stats.pool_pages
            print(
                row(f"{depth:,}", f"{step:.1f}", f"{added / 1e6:.0f}", f"{kv / 1e6:.0f}"),
                flush=True,
            )


def main():
    parts = {part.__name__: part for part in (start, memory, idle, sharing, growth)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=parts)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--models", nargs="+", default=MODELS, help="for start and memory")
    args = parser.parse_args()
    for name in args.parts:
        parts[name](args)
        print()


if __name__ == "__main__":
    main()
