"""Times Treadle in turn with llama.cpp, on the same file and threads.

python -m benchmarks.speed [MODEL ...]    such as 1b-q4_k_m or smol-q8_0
"""

import argparse
import time
from statistics import median

import llama_cpp
import numpy as np

from benchmarks.contenders import LlamaCpp, Treadle, random_prompts
from benchmarks.models import model_file
from treadle import _native
from treadle.backends.cpu import instruction_set
from treadle.backends.cpu.memory import reserve
from treadle.machine import default_threads

WORK = {  # streams, prompt tokens, new tokens
    "Prefill, 512 tokens": (1, 512, 1),
    "Decode, 1 stream": (1, 16, 65),
    "Decode, 16 streams": (16, 16, 33),
}


def memory_bandwidth(threads):
    """Bytes per second when reading 1 GiB. Decoding one stream cannot beat it."""
    cpu, values = _native.Cpu(instruction_set(), threads), reserve((2**28,), np.float32, dense=True)
    values[:] = 1
    seconds = []
    for _ in range(7):
        start = time.perf_counter()
        cpu.read(values)
        seconds.append(time.perf_counter() - start)
    return values.nbytes / median(seconds)


def speed(contender, prompts, new_tokens, *settings):
    time.sleep(0.2)  # lets the other engine's threads fall asleep
    prefill, decode = contender.run(prompts, new_tokens, *settings)
    if new_tokens == 1:
        return sum(map(len, prompts)) / prefill
    return len(prompts) * (new_tokens - 1) / decode


def compare(name, threads, rounds, mmap):
    path = model_file(name)
    ours, theirs = Treadle(path, threads, mmap=mmap), LlamaCpp(path, threads)
    print(f"\n{name}, {path.stat().st_size / 1e6:,.0f} MB, tokens per second\n")
    print("| Work | Treadle | llama.cpp | Ratio | Range |\n" + "|---" * 5 + "|")
    for label, (streams, length, new_tokens) in WORK.items():
        prompts = random_prompts(streams, length, ours.model.config.vocab_size)
        ours.run(prompts, 1)
        our_speeds, their_speeds = [], {False: [], True: []}  # by flash attention
        for _ in range(rounds):
            our_speeds.append(speed(ours, prompts, new_tokens))
            for flash, speeds in their_speeds.items():
                speeds.append(speed(theirs, prompts, new_tokens, flash))
        best = max(their_speeds.values(), key=median)
        ratios = [a / b for a, b in zip(our_speeds, best, strict=True)]
        spread = f"{median(ratios):.2f} | {min(ratios):.2f} to {max(ratios):.2f}"
        print(f"| {label} | {median(our_speeds):.1f} | {median(best):.1f} | {spread} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["1b-q4_k_m", "smol-q8_0"])
    parser.add_argument("--threads", type=int, default=default_threads())
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--mmap", action="store_true", help="run Treadle from the mapped file")
    args = parser.parse_args()
    print(f"Treadle: {instruction_set()}, {args.threads} threads")
    print(
        f"llama-cpp-python {llama_cpp.__version__}: {llama_cpp.llama_print_system_info().decode()}"
    )
    print(f"Memory bandwidth: {memory_bandwidth(args.threads) / 1e9:.1f} GB/s")
    for name in args.models:
        compare(name, args.threads, args.rounds, args.mmap)


if __name__ == "__main__":
    main()
