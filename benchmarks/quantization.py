"""Treadle's quantisers and recipes beside llama.cpp's, on real models.

python -m benchmarks.quantization recipes [RECIPE ...]   size and KL divergence, on SmolLM2
python -m benchmarks.quantization speed [RECIPE ...]     prefill and decode, on SmolLM2
python -m benchmarks.quantization types                  error and speed, on gpt2 and SmolLM2
"""

import argparse
import tempfile
import time
import timeit
from pathlib import Path
from pydoc_data.topics import topics
from statistics import median

import gguf
import llama_cpp
import numpy as np
import torch
from huggingface_hub import hf_hub_download, snapshot_download
from safetensors import safe_open
from transformers import AutoModelForCausalLM, AutoTokenizer

import treadle
from benchmarks.rounds import hardware, heading, row
from tests.support.peer import peer_quantize, peer_quantize_matrix
from tests.support.references import restore_weights
from treadle._quantize import quantize
from treadle.cli.bench import DECODE, PREFILL, time_workload
from treadle.conversion import RECIPES, convert

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Chapters of Python's language reference that are mostly prose. Each gives its first 512 tokens.
CHAPTERS = (
    "objects",
    "naming",
    "exceptions",
    "import",
    "debugger",
    "types",
    "numeric-types",
    "try",
)
WINDOW = 512
TYPES = ("Q8_0", "Q6_K", "Q5_1", "Q5_0", "Q5_K", "Q4_0", "IQ4_NL", "Q4_K", "Q3_K", "Q2_K")


class Judge:
    """Runs a file's weights in float32, so that only their rounding shows."""

    def __init__(self, folder, text):
        tokenizer = AutoTokenizer.from_pretrained(folder)
        if text:
            ids = tokenizer(text.read_text(encoding="utf-8"), verbose=False).input_ids
            windows = [ids[at : at + WINDOW] for at in range(0, len(ids), WINDOW)][: len(CHAPTERS)]
        else:
            windows = [tokenizer(topics[n], verbose=False).input_ids[:WINDOW] for n in CHAPTERS]
        self.windows = [torch.tensor([window]) for window in windows]
        self.tokens = sum(map(len, windows))
        self.model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        self.original = [self.logprobs(window) for window in self.windows]

    def logprobs(self, window):
        return self.model(window).logits[0].log_softmax(-1)

    def divergence(self, path):
        restore_weights(self.model, path)
        pairs = zip(self.original, map(self.logprobs, self.windows), strict=True)
        total = sum(float((p.exp() * (p - q)).sum()) for p, q in pairs)
        return max(total, 0) / self.tokens  # rounding can leave it just below zero


def compare_recipes(folder, recipes, text):
    judge = Judge(folder, text)
    print(f"{MODEL}, {judge.tokens:,} tokens, llama-cpp-python {llama_cpp.__version__}\n")
    print("| Recipe | MB | llama.cpp's MB | KL | llama.cpp's KL | Ratio |\n" + "|---" * 6 + "|")
    with tempfile.TemporaryDirectory() as scratch:
        exact = convert(folder, Path(scratch, "exact.gguf"), "bf16")  # the source's own type
        for recipe in recipes:
            ours = convert(folder, Path(scratch, "ours.gguf"), recipe)
            theirs = peer_quantize(exact, Path(scratch, "theirs.gguf"), recipe)
            sizes = " | ".join(f"{path.stat().st_size / 1e6:.2f}" for path in (ours, theirs))
            our_kl, their_kl = judge.divergence(ours), judge.divergence(theirs)
            ratio = f"{our_kl / their_kl:.2f}" if their_kl > 1e-6 else ""
            print(f"| {recipe} | {sizes} | {our_kl:.5f} | {their_kl:.5f} | {ratio} |", flush=True)


def time_recipes(folder, recipes, rounds=5):
    """The recipes take turns, since a machine's speed drifts."""
    models, sizes = {}, {}
    with tempfile.TemporaryDirectory() as scratch:
        for recipe in recipes:
            path = convert(folder, Path(scratch, "ours.gguf"), recipe)
            sizes[recipe] = path.stat().st_size
            models[recipe] = treadle.load(path, mmap=False, prefix_cache=False, kv_cache_mib=64)
            models[recipe].warmup()
    speeds = {(recipe, work): [] for recipe in recipes for work in (PREFILL, DECODE)}
    for _ in range(rounds):
        for (recipe, work), each in speeds.items():
            time.sleep(0.05)  # lets the last model's threads fall asleep
            each += work.speeds(*time_workload(models[recipe], work)).values()
    print(heading("Recipe", "MB", "Prefill, 512", "Decode, 1 stream"))
    for recipe in recipes:
        cells = (f"{median(speeds[recipe, work]):,.0f}" for work in (PREFILL, DECODE))
        print(row(f"`{recipe}`", f"{sizes[recipe] / 1e6:.1f}", *cells))
    print(f"\n{hardware(models[recipe].stats().threads)}.")


def sample_matrices(folder):
    """The first 256 outputs of every matrix in three layers of each model, and of embeddings."""
    gpt2 = hf_hub_download("openai-community/gpt2", "model.safetensors")
    wanted = ("wte", "h.0.", "h.5.", "h.11.", "embed", "layers.0.", "layers.14.", "layers.29.")
    for path in (gpt2, Path(folder, "model.safetensors")):
        with safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118 (it is no mapping)
                is_matrix = len(file.get_slice(name).get_shape()) == 2
                if is_matrix and name.removeprefix("model.").startswith(wanted):
                    matrix = file.get_tensor(name).float()
                    matrix = matrix.T if name.startswith("h.") else matrix  # gpt2 is transposed
                    yield matrix[:256].numpy().reshape(-1, 256).copy()


def compare_types(folder):
    matrices = list(sample_matrices(folder))
    weights = sum(matrix.size for matrix in matrices)

    def run(quantizer, name):
        def encode():
            return [quantizer(matrix, name) for matrix in matrices]

        encoded = encode()
        speed = weights / min(timeit.repeat(encode, timer=time.thread_time, number=1)) / 1e6
        decoded = (gguf.dequantize(data, gguf.GGMLQuantizationType[name]) for data in encoded)
        errors = [np.square(a - b).sum(dtype=float) for a, b in zip(decoded, matrices, strict=True)]
        return np.array(errors), speed

    print(f"{len(matrices)} matrices, {weights:,} weights, one thread\n")
    print("| Type | Squared error ratio, mean | Worst | M weights/s | llama.cpp's |")
    print("|---" * 5 + "|")
    for name in TYPES:
        ours, our_speed = run(quantize, name)
        theirs, their_speed = run(peer_quantize_matrix, name)
        ratios = f"{(ours / theirs).mean():.2f} | {(ours / theirs).max():.2f}"
        print(f"| {name} | {ratios} | {our_speed:.0f} | {their_speed:.0f} |", flush=True)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("table", choices=("recipes", "speed", "types"))
    parser.add_argument("recipes", nargs="*", default=list(RECIPES))
    parser.add_argument("--text", type=Path, help="measure KL on the start of this file instead")
    arguments = parser.parse_args()
    torch.set_grad_enabled(False)
    folder = snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors"])
    if arguments.table == "recipes":
        compare_recipes(folder, arguments.recipes, arguments.text)
    elif arguments.table == "speed":
        time_recipes(folder, arguments.recipes)
    else:
        compare_types(folder)


if __name__ == "__main__":
    main()
