"""What eight rank-16 adapters on every projection cost 16 streams, and a long prompt.

python -m benchmarks.adapters [--model NAME] [--rounds N] [--tokens N]
"""

import argparse
import json
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np
from safetensors.numpy import save_file

import treadle
from benchmarks.models import model_file
from benchmarks.rounds import hardware

ADAPTERS, RANK, STREAMS, PROMPT = 8, 16, 16, 256


def write_adapter(folder, config, seed):
    width, hidden = config.hidden_size, config.intermediate_size
    queries, keys = config.num_heads * config.head_dim, config.num_kv_heads * config.head_dim
    shapes = {
        "self_attn.q_proj": (queries, width),
        "self_attn.k_proj": (keys, width),
        "self_attn.v_proj": (keys, width),
        "self_attn.o_proj": (width, queries),
        "mlp.gate_proj": (hidden, width),
        "mlp.up_proj": (hidden, width),
        "mlp.down_proj": (width, hidden),
    }
    random, tensors = np.random.default_rng(seed), {}
    for layer in range(config.num_layers):
        for name, (outputs, inputs) in shapes.items():
            for part, shape in (("A", (RANK, inputs)), ("B", (outputs, RANK))):
                key = f"base_model.model.model.layers.{layer}.{name}.lora_{part}.weight"
                tensors[key] = (random.random(shape, np.float32) - 0.5) / 50
    save_file(tensors, folder / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK}
    (folder / "adapter_config.json").write_text(json.dumps(settings))


def decode_seconds(model, names, tokens):
    """The median step. Prompts of one token keep the streams in step."""
    options = {"temperature": 0, "ignore_eos": True, "record_timestamps": True}
    prompts, own = [[100 + n] for n in range(STREAMS)], [{"adapter": name} for name in names]
    replies = model.generate_batch(prompts, own, max_new_tokens=tokens, **options)
    return median(np.diff(replies[0].timestamps))


def prefill_seconds(model, name):
    started = time.perf_counter()
    model.generate([*range(100, 100 + PROMPT)], max_new_tokens=1, adapter=name)
    return time.perf_counter() - started


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="1b-q4_k_m")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--tokens", type=int, default=10)
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()
    options = {"threads": args.threads, "speculate": None, "prefix_cache": False, "context": 1024}
    with treadle.load(model_file(args.model), **options) as model:
        for number in range(ADAPTERS):
            with tempfile.TemporaryDirectory() as folder:
                write_adapter(Path(folder), model.config, number)
                model.add_adapter(str(number), folder)
        names = [str(stream % ADAPTERS) for stream in range(STREAMS)]
        times = {f"Decode, {STREAMS} streams": [], f"Prefill, {PROMPT} tokens": []}
        decode, prefill = times.values()
        for _ in range(args.rounds):
            decode.append(
                [decode_seconds(model, n, args.tokens) for n in ([None] * STREAMS, names)]
            )
            prefill.append([prefill_seconds(model, name) for name in (None, "0")])
    print(f"{args.model}, {hardware(args.threads)}")
    for work, pairs in times.items():
        base, adapted = (1000 * median(each) for each in zip(*pairs, strict=True))
        cost = median(second / first for first, second in pairs) - 1
        print(f"{work}: {base:.1f} ms without, {adapted:.1f} ms with adapters, {cost:+.1%}")


if __name__ == "__main__":
    main()
