"""The models that the benchmarks run. They are made once, in Treadle's cache folder."""

import gguf
import numpy as np

import treadle
from tests.support.peer import peer_quantize
from treadle.conversion.cache import cache_folder

# Llama 3.2 1B
LAYERS, WIDTH, MLP, HEADS, KV_HEADS, HEAD_DIM, VOCABULARY = 16, 2048, 8192, 32, 8, 64, 128_256
LAYER_SHAPES = {
    "attn_q": (HEADS * HEAD_DIM, WIDTH),
    "attn_k": (KV_HEADS * HEAD_DIM, WIDTH),
    "attn_v": (KV_HEADS * HEAD_DIM, WIDTH),
    "attn_output": (WIDTH, HEADS * HEAD_DIM),
    "ffn_gate": (MLP, WIDTH),
    "ffn_up": (MLP, WIDTH),
    "ffn_down": (WIDTH, MLP),
}


def model_file(name):
    """`name` is `1b` or `smol`, a dash and a recipe. llama.cpp does the quantising."""
    family, _, recipe = name.partition("-")
    path = cache_folder() / "benchmarks" / f"{name}.gguf"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(".partial")
        if recipe != "f16":
            peer_quantize(model_file(f"{family}-f16"), partial, recipe)
        elif family == "smol":
            treadle.convert(treadle.DEFAULT_MODEL, partial, "f16")
        elif family == "1b":
            write_random_1b(partial)
        else:
            raise SystemExit(f"unknown model {family!r}: use 1b or smol")
        partial.rename(path)
    return path


def write_random_1b(path):
    writer = gguf.GGUFWriter(path, "llama", use_temp_file=True)
    writer.add_block_count(LAYERS)
    writer.add_context_length(131_072)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(MLP)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(KV_HEADS)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_rope_freq_base(500_000)
    add_vocabulary(writer)

    random = np.random.default_rng(0)

    def add_matrix(name, shape):
        weights = random.standard_normal(shape, np.float32) * 0.02
        writer.add_tensor(f"{name}.weight", weights.astype(np.float16))

    add_matrix("token_embd", (VOCABULARY, WIDTH))
    writer.add_tensor("output_norm.weight", np.ones(WIDTH, np.float32))
    for layer in range(LAYERS):
        for name in ("attn_norm", "ffn_norm"):
            writer.add_tensor(f"blk.{layer}.{name}.weight", np.ones(WIDTH, np.float32))
        for name, shape in LAYER_SHAPES.items():
            add_matrix(f"blk.{layer}.{name}", shape)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def add_vocabulary(writer):
    """SmolLM2's, filled up with made-up words to Llama 3's size."""
    smol = gguf.GGUFReader(model_file("smol-f16")).fields
    tokens, types, merges = (
        smol[f"tokenizer.ggml.{key}"].contents() for key in ("tokens", "token_type", "merges")
    )
    extra = range(len(tokens), VOCABULARY)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens + [f"Ġword{index}" for index in extra])
    writer.add_token_types(types + [gguf.TokenType.NORMAL] * len(extra))
    writer.add_token_merges(merges)
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(2)
