"""Times the sampler over a 128k vocabulary, as a share of a 16-stream step of the 1B model.

python -m benchmarks.sampling

Random weights give nearly flat distributions, which are the most work for every filter.
"""

import time
from statistics import median

import treadle
from benchmarks.models import model_file
from treadle.backends.cpu import CpuBackend
from treadle.cli.bench import Workload

SETTINGS = {
    "Greedy": {"temperature": 0},
    "Temperature": {},
    "Top-p 0.9": {"top_p": 0.9},
    "Top-k 40, top-p 0.95, min-p 0.05": {"top_k": 40, "top_p": 0.95, "min_p": 0.05},
    "Top-p 0.9, penalties and a bias": {
        "top_p": 0.9,
        "repetition_penalty": 1.1,
        "frequency_penalty": 0.2,
        "logit_bias": {5: -1.0},
    },
}


def record_times(name):
    method, seconds = getattr(CpuBackend, name), []

    def timed(*args):
        start = time.perf_counter()
        result = method(*args)
        seconds.append(time.perf_counter() - start)
        return result

    setattr(CpuBackend, name, timed)
    return seconds


def main():
    model = treadle.load(model_file("1b-q4_k_m"))
    prompts = Workload(16, 16, 64).prompts(model.config.vocab_size)
    forwards, samplings = record_times("forward"), record_times("sample")
    print("| Options | Sampling, ms | Share of the step |\n|---|---|---|")
    for label, options in SETTINGS.items():
        forwards.clear()
        samplings.clear()
        model.generate_batch(prompts, max_new_tokens=65, ignore_eos=True, **options)
        share = median(s / (s + f) for s, f in zip(samplings, forwards, strict=True))
        print(f"| {label} | {median(samplings) * 1000:.2f} | {share:.1%} |", flush=True)


if __name__ == "__main__":
    main()
