"""Looks for weak spots: every weight type, other architectures, AWQ, depth, and Transformers.

python -m benchmarks.breadth [types | models | families | awq | depth | transformers ...]
"""

import argparse
import time
from functools import partial
from statistics import median

import treadle
from benchmarks.contenders import LlamaCpp, Transformers, Treadle, give_peers_huge_pages
from benchmarks.models import model_file
from benchmarks.rounds import alternate, hardware, heading, ratios, row, spread
from treadle.cli.bench import DECODE, PREFILL, STANDARD_WORKLOADS, Workload
from treadle.system.machine import default_threads
from treadle.weights import WEIGHT_TYPES

THREADS = default_threads()


def compared(ours, theirs, work, rounds):
    """Two cells: the speeds, and their ratio."""
    [speeds] = alternate({"ours": ours, "theirs": theirs}, work, rounds).values()
    medians = " / ".join(f"{median(each):,.0f}" for each in speeds.values())
    return medians, spread(ratios(speeds["ours"], speeds["theirs"]))


def compare(label, ours, theirs, rounds):
    cells = [cell for work in (PREFILL, DECODE) for cell in compared(ours, theirs, work, rounds)]
    print(row(label, *cells), flush=True)


def against_llama_cpp(label, name, rounds):
    path = model_file(name)
    compare(label, Treadle(path, THREADS), LlamaCpp(path, THREADS), rounds)


class ShortPrefill(Workload):
    def speeds(self, prefill_seconds, decode_seconds):
        return {"Prefill": self.prompt_tokens / prefill_seconds}


def types(rounds, names):
    """There are many, so this has a shorter prompt and, unless some are named, three rounds."""
    works = ShortPrefill(1, 256, 0), Workload(1, 16, 24)
    settings = {work: best_setting(model_file("slice-q4_k"), work) for work in works}
    print(row("By type, with prefills of 256", "", "", "", ""))
    for name, kind in WEIGHT_TYPES.items():
        if kind.gguf_id is None or (names and name not in names):
            continue
        path = model_file(f"slice-{name.lower()}")
        ours, theirs, cells = Treadle(path, THREADS), LlamaCpp(path, THREADS), []
        for work in works:
            theirs.settings = (settings[work],)
            cells += compared(ours, theirs, work, rounds if names else min(rounds, 3))
        print(row(name, *cells), flush=True)


def best_setting(path, work):
    """llama.cpp's setting is one of attention, so it holds for every type of weights."""
    peer = LlamaCpp(path, THREADS)
    return min(peer.settings, key=lambda each: min(sum(peer.run(work, each)) for _ in range(3)))


def models(rounds):
    for name in ("smol-q8_0", "qwen3.5-q4_k_m", "moe-q4_k_m"):
        against_llama_cpp(name, name, rounds)


def families(rounds):
    for name in ("gemma3", "gemma4", "lfm2", "granite4"):
        against_llama_cpp(name, f"{name}-q4_k_m", rounds)
    against_llama_cpp("gpt_oss", "gpt_oss-mxfp4_moe", rounds)


def awq(rounds):
    ours = Treadle(model_file("1b-awq"), THREADS)
    for name in ("1b-q4_k_m", "1b-q4_k_m_f16"):
        compare(f"AWQ / our {name}", ours, Treadle(model_file(name), THREADS), rounds)


def depth(rounds):
    """A prefill takes minutes, in which a machine drifts. So here each context is filled once."""
    path, work = model_file("1b-q4_k_m"), STANDARD_WORKLOADS[-1]
    ours, theirs = Treadle(path, THREADS), LlamaCpp(path, THREADS)
    decoders = [ours.decoder(work), *(theirs.decoder(work, each) for each in theirs.settings)]

    def speed(decode):
        time.sleep(0.05)  # lets the other engine's threads fall asleep
        return work.decode_steps / decode()

    own, *others = zip(*([*map(speed, decoders)] for _ in range(3 * rounds)), strict=True)
    best = max(others, key=median)
    speeds = f"{median(own):.1f} / {median(best):.1f}"
    print(row(f"At depth {work.prompt_tokens:,}", "", "", speeds, spread(ratios(own, best))))


def transformers(rounds):
    theirs = Transformers(treadle.DEFAULT_MODEL, THREADS)
    compare("SmolLM2 BF16 / Transformers", Treadle(treadle.DEFAULT_MODEL, THREADS), theirs, rounds)
    ours, work = Treadle(model_file("smol-q8_0"), THREADS), Workload(16, 128, 63)
    theirs.run_batch(work)
    speedups = [theirs.run_batch(work) / sum(ours.run(work)) for _ in range(rounds)]
    print(f"\nQ8_0 against generate_batch, 16 requests of 128 + 64 tokens: {spread(speedups)}")


def main():
    parts = {part.__name__: part for part in (types, models, families, awq, depth, transformers)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=parts)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--types", nargs="+", choices=WEIGHT_TYPES, metavar="TYPE")
    args = parser.parse_args()
    parts["types"] = partial(types, names=args.types)
    print(hardware(THREADS))
    print(heading("Tokens per second", "Prefill, 512", "Ratio", "Decode, 1 stream", "Ratio"))
    for name in args.parts:
        parts[name](args.rounds)


if __name__ == "__main__":
    give_peers_huge_pages()
    main()
