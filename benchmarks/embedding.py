"""Embedding speed, against sentence-transformers, ONNX Runtime and llama.cpp.

    python -m benchmarks.embedding --prepare   # downloads, converts and exports, once
    python -m benchmarks.embedding             # texts a second, and cosines to the reference
    python -m benchmarks.embedding --memory    # resident memory over 100,000 texts

It needs sentence-transformers, onnxruntime, onnx and llama-cpp-python. Every contender goes from
strings of mixed lengths to vectors. The peers that pad sort them, and get their best batch size.
"""

import argparse
import os
import random
import time
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
from huggingface_hub import snapshot_download

import treadle
from benchmarks.rounds import heading, ratios, row, spread
from treadle.system.machine import default_threads

MODELS = {  # each with the number of texts in a round
    "sentence-transformers/all-MiniLM-L6-v2": 128,
    "sentence-transformers/all-mpnet-base-v2": 32,
}
BATCH_SIZES = (1, 4, 32)
ROOT = Path(__file__).parents[1]


def mixed_texts(count, longest=150):
    """Runs of the manual's words, from a query's length to a passage's."""
    pages = sorted(ROOT.glob("docs/guide/*.md"))
    words = [
        w for page in pages for w in page.read_text("utf-8").split() if w.strip(".,").isalpha()
    ]
    chance = random.Random(0)
    sizes = (min(round(4 * (longest / 4) ** chance.random()), longest) for _ in range(count))
    return [" ".join(words[(at := chance.randrange(len(words) - n)) : at + n]) for n in sizes]


def prepare(name, work):
    """The model's folder, and its files as Q8_0, as ONNX, and as ONNX in int8."""
    folder = Path(snapshot_download(name, allow_patterns=["*.json", "model.safetensors"]))
    stem = work / name.split("/")[1]
    q8_0, floats, int8 = (Path(f"{stem}{end}") for end in (".gguf", ".onnx", "-int8.onnx"))
    if not q8_0.exists():
        treadle.convert(folder, q8_0, "q8_0")
    if not int8.exists():
        export_onnx(folder, floats, int8)
    return folder, q8_0, floats, int8


def export_onnx(folder, floats, int8):
    """Exports, fuses and quantises as ONNX Runtime's guide to Transformers does."""
    import torch
    from onnx import TensorProto
    from onnxruntime.quantization import quantize_dynamic
    from onnxruntime.transformers.optimizer import optimize_model
    from transformers import AutoModel

    class States(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = AutoModel.from_pretrained(folder, attn_implementation="eager")

        def forward(self, ids, mask):
            return self.model(input_ids=ids, attention_mask=mask).last_hidden_state

    model, names = States().eval(), ["ids", "mask", "states"]
    example = torch.full((2, 8), 5), torch.tensor([[1] * 8, [1] * 6 + [0] * 2])
    axes = {name: {0: "batch", 1: "tokens"} for name in names}
    torch.onnx.export(
        model,
        example,
        floats,
        input_names=names[:2],
        output_names=names[2:],
        dynamic_axes=axes,
        opset_version=17,
        dynamo=False,
    )
    sizes = model.model.config.num_attention_heads, model.model.config.hidden_size
    fused = optimize_model(str(floats), "bert", *sizes, opt_level=0)
    print(floats.name, {op: n for op, n in fused.get_fused_operator_statistics().items() if n})
    fused.save_model_to_file(str(floats))
    options = {"DefaultTensorType": TensorProto.FLOAT}
    quantize_dynamic(floats, int8, per_channel=True, reduce_range=True, extra_options=options)


def onnx_runtime(path, folder, threads):
    import onnxruntime
    from tokenizers import Tokenizer

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, options)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.no_truncation()
    tokenizer.enable_padding(pad_id=tokenizer.padding["pad_id"])

    def embed(texts, batch_size):
        order, vectors = np.argsort([len(text) for text in texts]), []
        for first in range(0, len(texts), batch_size):
            encoded = tokenizer.encode_batch_fast([texts[i] for i in order[first:][:batch_size]])
            ids, mask = np.array([[e.ids, e.attention_mask] for e in encoded]).swapaxes(0, 1)
            [states] = session.run(None, {"ids": ids, "mask": mask})
            vectors.append((mask[:, None].astype(np.float32) @ states)[:, 0])
        return np.concatenate(vectors)[np.argsort(order)]

    return {size: partial(embed, batch_size=size) for size in BATCH_SIZES}


def llama_cpp(path, threads):
    from llama_cpp import Llama, llama_print_system_info

    print("llama.cpp:", llama_print_system_info().decode())
    options = {"n_threads": threads, "n_threads_batch": threads, "verbose": False}
    return {
        size: Llama(str(path), embedding=True, n_batch=size, n_ubatch=size, **options).embed
        for size in (256, 512)
    }


def contenders(name, work, threads):
    """{contender: {setting: a function of texts}}. The first is the reference."""
    import torch
    from sentence_transformers import SentenceTransformer

    folder, q8_0, floats, int8 = prepare(name, work)
    torch.set_num_threads(threads)
    encode = SentenceTransformer(str(folder), device="cpu").encode
    found = {
        "sentence-transformers": {n: partial(encode, batch_size=n) for n in BATCH_SIZES[1:]},
        "ONNX Runtime": onnx_runtime(floats, folder, threads),
        "Treadle": {None: treadle.load(folder, threads=threads).embed},
        "ONNX Runtime int8": onnx_runtime(int8, folder, threads),
        "Treadle Q8_0": {None: treadle.load(q8_0, threads=threads).embed},
    }
    if "mpnet" not in name:  # which llama.cpp lacks
        found["llama.cpp Q8_0"] = llama_cpp(q8_0, threads)
    return found


def timed(embed, texts):
    time.sleep(0.2)  # lets the other engine's threads fall asleep
    started = time.perf_counter()
    vectors = np.asarray(embed(texts))
    speed = len(texts) / (time.perf_counter() - started)
    return speed, vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def compare(name, texts, work, threads, rounds):
    best, vectors = {}, {}
    for contender, settings in contenders(name, work, threads).items():
        for embed in settings.values():
            embed(texts[:4])
        tried = {embed: timed(embed, texts) for embed in settings.values()}
        best[contender] = max(tried, key=lambda embed: tried[embed][0])
        vectors[contender] = tried[best[contender]][1]
    speeds = {contender: [] for contender in best}
    for _ in range(rounds):
        for contender, embed in best.items():
            speeds[contender].append(timed(embed, texts)[0])

    words = sum(len(text.split()) for text in texts) / len(texts)
    print(f"\n{name}: {len(texts)} texts of {words:.0f} words on average, {threads} threads\n")
    print(heading("Engine", "Texts/s", "Treadle's speed over it", "Least cosine"))
    for contender, own in speeds.items():
        ours = speeds["Treadle Q8_0" if contender.endswith(("int8", "Q8_0")) else "Treadle"]
        cosine = (vectors[contender] * vectors["sentence-transformers"]).sum(1).min()
        ratio = "" if ours is own else spread(ratios(ours, own))
        print(row(contender, f"{median(own):.1f}", ratio, f"{cosine:.6f}"), flush=True)


def memory(count, work, threads):
    """Resident memory as short texts go by, in calls of 1,000 whose vectors are not kept."""
    texts = mixed_texts(1000, longest=8)
    with treadle.load(prepare(next(iter(MODELS)), work)[1], threads=threads) as model:
        print(heading("Texts", "Resident MiB"))
        for done in range(1000, count + 1, 1000):
            model.embed([f"{done + i} {text}" for i, text in enumerate(texts)])
            if done % max(count // 5, 1000) == 0 or done == 1000:
                pages = int(Path("/proc/self/statm").read_text().split()[1])
                mib = pages * os.sysconf("SC_PAGE_SIZE") / 2**20
                print(row(f"{done:,}", f"{mib:.1f}"), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--work", type=Path, default=Path.home() / ".cache/treadle/benchmarks")
    parser.add_argument("--threads", type=int, default=default_threads())
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--texts", type=int, help="in each round, or in all with --memory")
    parser.add_argument("--prepare", action="store_true")
    parser.add_argument("--memory", action="store_true")
    given = parser.parse_args()
    given.work.mkdir(parents=True, exist_ok=True)
    if given.memory:
        memory(given.texts or 100_000, given.work, given.threads)
        return
    for name, count in MODELS.items():
        if given.prepare:
            prepare(name, given.work)
        else:
            texts = mixed_texts(given.texts or count)
            compare(name, texts, given.work, given.threads, given.rounds)


if __name__ == "__main__":
    main()
