"""What the prefix cache saves on SmolLM2 Q8_0, and what scheduling costs.

python -m benchmarks.reuse [ROUNDS]
"""

import sys
import tempfile
import time
from pydoc_data.topics import topics
from statistics import median

import treadle
from benchmarks.models import model_file


def show(label, values, unit):
    spread = f"{min(values):.2f} to {max(values):.2f}"
    print(f"| {label} | {median(values):.2f}{unit} | {spread} |", flush=True)


def first_tokens(path, rounds):
    """A 2,000-token prefix, and a different ten-token question each time."""
    ids = treadle.load_tokenizer(path).encode(topics["types"])
    questions = (ids[:2000] + ids[at : at + 10] for at in range(3000, 9000, 50))

    def wait(model):
        return model.generate(next(questions), max_new_tokens=1).timings.time_to_first_token

    warm, restarted = [], []
    for _ in range(rounds):
        with treadle.load(path) as model:
            cold = wait(model)
            warm.append(cold / wait(model))
        with tempfile.TemporaryDirectory() as folder:
            with treadle.load(path, cache_dir=folder) as model:
                wait(model)
            with treadle.load(path, cache_dir=folder) as model:
                restarted.append(cold / wait(model))
    show("First token with a cached 2,000-token prefix", warm, " times sooner")
    show("The same after a restart", restarted, " times sooner")


def scheduling(rounds):
    means = []
    for _ in range(rounds):
        scheduler = treadle.Scheduler(pages=20_000, prefix_cache=True)
        for request in range(256):
            scheduler.submit(request, range(1000 * request, 1000 * request + 500))
        tokens, seconds = dict.fromkeys(range(256), 1), []
        while len(seconds) < 160:
            start = time.perf_counter()
            batch = scheduler.schedule()
            scheduler.complete_batch(batch, tokens)
            if batch.kind == "decode":
                seconds.append(time.perf_counter() - start)
        means.append(1000 * sum(seconds) / len(seconds))
    show("Scheduling and completing a step of 256 sequences", means, " ms")


def main():
    path, rounds = model_file("smol-q8_0"), int(sys.argv[1]) if sys.argv[1:] else 5
    print("| Measure | Median | Range |\n|---|---|---|")
    first_tokens(path, rounds)
    scheduling(rounds)


if __name__ == "__main__":
    main()
