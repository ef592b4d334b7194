"""For each weight type, how far an engine's logits are from the same weights run in float32.

python -m benchmarks.arithmetic [TYPE ...]

The model is SmolLM2, quantised by llama.cpp. Only its `ffn_down` rows are a multiple of 256, so
the types with blocks of that size go there, and the other matrices stay in float32.
"""

import sys
import tempfile
from pathlib import Path

import gguf
import numpy as np
import torch
from transformers import AutoModelForCausalLM

import treadle
from tests.support.peer import mean_kl, peer_logits, peer_quantize, peer_retype
from tests.support.references import prose, reference_logits, restore_weights
from treadle.weights import WEIGHT_TYPES


def main():
    names = sys.argv[1:] or [
        "Q4_K_M",
        *(n for n in WEIGHT_TYPES if n in gguf.GGMLQuantizationType.__members__ and n != "Q1_0"),
    ]
    reference = AutoModelForCausalLM.from_pretrained(treadle.DEFAULT_MODEL, dtype=torch.float32)
    windows = prose(treadle.load_tokenizer(treadle.DEFAULT_MODEL), chapters=4)
    print("| Type | Treadle | llama.cpp | Ratio |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        exact = treadle.convert(treadle.DEFAULT_MODEL, Path(scratch, "exact.gguf"), "f32")
        for name in names:
            quantize = peer_retype if name in WEIGHT_TYPES else peer_quantize
            path = quantize(exact, Path(scratch, "model.gguf"), name)
            restore_weights(reference, path)
            with treadle.load(path) as model:
                pairs = []
                for ids in windows:
                    expected = reference_logits(reference, ids)
                    results = model.logits(ids), peer_logits(path, ids)
                    pairs.append([mean_kl(expected, logits) for logits in results])
            ours, theirs = np.mean(pairs, axis=0)
            print(f"| {name} | {ours:.3g} | {theirs:.3g} | {ours / theirs:.2f} |", flush=True)


if __name__ == "__main__":
    main()
