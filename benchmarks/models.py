"""The models that the benchmarks run. They are made once, in Treadle's cache folder.

A name is a family, a dash and a recipe. llama.cpp does the quantising.

smol     SmolLM2-135M-Instruct
smol1.7b SmolLM2-1.7B-Instruct. The others have random weights
1b       Llama 3.2 1B's shape. Also `1b-awq`, whose head is F16 as AWQ's is, and `1b-q4_k_m_f16`,
         which has that head too
qwen3.5  Qwen3.5-0.8B's shape
moe      Qwen3-MoE with 32 experts, of which 4 run: 0.7B weights
gemma3   Gemma 3 1B's shape
gemma4   Gemma 4 E2B's shape, with a quarter of its vocabulary
lfm2     LFM2-1.2B's shape
granite4 Ten of Granite 4.0-H-Tiny's 40 layers, and a quarter of its head
gpt_oss  Two of gpt-oss-20b's 24 layers, and a twelfth of its head. Its usual recipe is `mxfp4_moe`
slice    Four of the 1B's layers and a quarter of its head, all in the one type that is named
"""

import json
import shutil
import tempfile
from functools import cache, partial

import gguf
import numpy as np

import treadle
from tests.support.blocks import random_blocks
from tests.support.peer import add_raw_tensor, peer_quantize, peer_quantize_matrix
from treadle.conversion.cache import cache_folder
from treadle.weights import WEIGHT_TYPES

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
HUGGING_FACE_NAMES = ["self_attn." + x for x in "qkvo"] + ["mlp.gate", "mlp.up", "mlp.down"]


def model_file(name):
    family, _, recipe = name.partition("-")
    if family not in (*FLOAT_WRITERS, "slice") or not recipe:
        raise SystemExit(f"there is no model {name!r}.\n\n{__doc__}")
    path = cache_folder() / "benchmarks" / (name if recipe == "awq" else f"{name}.gguf")
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        unfinished = path.with_name(f"{path.name}.partial")
        if family == "slice":
            write_llama(unfinished, recipe.upper(), layers=4, vocabulary=VOCABULARY // 4)
        elif recipe == "awq":
            write_awq_1b(unfinished)
        elif recipe == "f16":
            FLOAT_WRITERS[family](unfinished)
        elif recipe == "q4_k_m_f16":
            peer_quantize(model_file(f"{family}-f16"), unfinished, "q4_k_m", token_embd="F16")
        else:
            peer_quantize(model_file(f"{family}-f16"), unfinished, recipe)
        unfinished.rename(path)
    return path


@cache
def random_rows(columns, type_name):
    """They are repeated to fill a matrix, as its values do not change the speed."""
    if type_name.startswith(("IQ1", "IQ2", "IQ3")):  # these would take minutes to quantise
        return random_blocks(type_name, 1009 * columns // 256, scale=2e-4).reshape(1009, -1)
    weights = np.random.default_rng(0).standard_normal((1009, columns), np.float32) * 0.02
    return peer_quantize_matrix(weights, type_name)


def write_llama(
    path, type_name="F16", layers=LAYERS, vocabulary=VOCABULARY, rows_of=random_rows, add_words=None
):
    writer = gguf.GGUFWriter(path, "llama", use_temp_file=True)
    writer.add_block_count(layers)
    writer.add_context_length(131_072)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(MLP)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(KV_HEADS)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_rope_freq_base(500_000)
    (add_words or add_vocabulary)(writer, vocabulary)
    random = np.random.default_rng(0)

    def add_matrix(name, shape):
        rows = rows_of(shape[1], type_name)
        weights = rows[random.integers(len(rows), size=shape[0])]
        add_raw_tensor(writer, f"{name}.weight", weights, shape, WEIGHT_TYPES[type_name].gguf_id)

    add_matrix("token_embd", (vocabulary, WIDTH))
    writer.add_tensor("output_norm.weight", np.ones(WIDTH, np.float32))
    for layer in range(layers):
        for name in ("attn_norm", "ffn_norm"):
            writer.add_tensor(f"blk.{layer}.{name}.weight", np.ones(WIDTH, np.float32))
        for name, shape in LAYER_SHAPES.items():
            add_matrix(f"blk.{layer}.{name}", shape)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@cache
def smol_vocabulary():
    smol = gguf.GGUFReader(model_file("smol-f16")).fields
    return [smol[f"tokenizer.ggml.{key}"].contents() for key in ("tokens", "token_type", "merges")]


def add_vocabulary(writer, size):
    """SmolLM2's, cut short or filled up with made-up words."""
    tokens, types, merges = smol_vocabulary()
    extra, kept = range(len(tokens), size), set(tokens[:size])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens[:size] + [f"Ġword{index}" for index in extra])
    writer.add_token_types(types[:size] + [gguf.TokenType.NORMAL] * len(extra))
    writer.add_token_merges([m for m in merges if {*m.split(" "), m.replace(" ", "")} <= kept])
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(2)


def write_awq_1b(folder, group=128):
    from safetensors.numpy import save_file

    from tests.support.tiny import save_tokenizer

    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    random, ones = np.random.default_rng(0), np.ones(WIDTH, np.float16)
    rows = random_rows(WIDTH, "F16").view(np.float16)
    tensors = {"embed_tokens.weight": np.resize(rows, (VOCABULARY, WIDTH)), "norm.weight": ones}
    for layer in range(LAYERS):
        for name in ("input_layernorm", "post_attention_layernorm"):
            tensors[f"layers.{layer}.{name}.weight"] = ones
        for name, (outputs, inputs) in zip(HUGGING_FACE_NAMES, LAYER_SHAPES.values(), strict=True):
            for part, count in (("qweight", inputs), ("qzeros", inputs // group)):
                words = random.integers(-(2**31), 2**31, (count, outputs // 8), np.int32)
                tensors[f"layers.{layer}.{name}_proj.{part}"] = words
            scales = np.full((inputs // group, outputs), 0.003, np.float16)
            tensors[f"layers.{layer}.{name}_proj.scales"] = scales
    save_file({f"model.{k}": v for k, v in tensors.items()}, folder / "model.safetensors")
    awq = {"quant_method": "awq", "version": "gemm", "bits": 4, "zero_point": True}
    config = {
        "model_type": "llama",
        "vocab_size": VOCABULARY,
        "hidden_size": WIDTH,
        "intermediate_size": MLP,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": HEADS,
        "num_key_value_heads": KV_HEADS,
        "max_position_embeddings": 131_072,
        "tie_word_embeddings": True,
        "quantization_config": awq | {"group_size": group},
    }
    (folder / "config.json").write_text(json.dumps(config))
    save_tokenizer(folder, VOCABULARY)


def write_qwen3_5(path):
    from tests.support.qwen3_5 import TEXT_DEFAULTS, tiny_qwen3_5

    with tempfile.TemporaryDirectory() as folder:
        tiny_qwen3_5(
            folder,
            vocab_size=248_320,
            hidden_size=1024,
            intermediate_size=3584,
            num_hidden_layers=24,
            full_attention_interval=4,
            num_attention_heads=8,
            head_dim=256,
            linear_num_key_heads=16,
            linear_num_value_heads=16,
            linear_key_head_dim=128,
            linear_value_head_dim=128,
            max_position_embeddings=32_768,
            rope_parameters=TEXT_DEFAULTS["rope_parameters"] | {"mrope_section": [11, 11, 10]},
            tie_word_embeddings=True,
        )
        treadle.convert(folder, path, "f16", allow_differences=True)


def write_random(model_type, path, dtype="float32", **settings):
    import transformers

    from tests.support.qwen3_5 import save_tokenizer

    config = transformers.AutoConfig.for_model(model_type, **settings)
    transformers.set_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).save_pretrained(folder)
        save_tokenizer(folder, config.vocab_size)
        treadle.convert(folder, path, "f16", allow_differences=True)


FLOAT_WRITERS = {
    "smol": lambda path: treadle.convert(treadle.DEFAULT_MODEL, path, "f16"),
    "smol1.7b": lambda path: treadle.convert("HuggingFaceTB/SmolLM2-1.7B-Instruct", path, "f16"),
    "1b": write_llama,
    "qwen3.5": write_qwen3_5,
    "moe": partial(
        write_random,
        "qwen3_moe",
        vocab_size=32_768,
        hidden_size=1024,
        num_hidden_layers=12,
        num_attention_heads=16,
        num_key_value_heads=4,
        num_experts=32,
        num_experts_per_tok=4,
        moe_intermediate_size=512,
        norm_topk_prob=True,
    ),
    "gemma3": partial(
        write_random,
        "gemma3_text",
        dtype="bfloat16",
        vocab_size=262_144,
        hidden_size=1152,
        intermediate_size=6912,
        num_attention_heads=4,
        num_key_value_heads=1,
        sliding_window=512,
        max_position_embeddings=32_768,
    ),
    "gemma4": partial(
        write_random,
        "gemma4_text",
        dtype="bfloat16",
        vocab_size=65_536,
        vocab_size_per_layer_input=65_536,
        hidden_size=1536,
        intermediate_size=6144,
        num_hidden_layers=35,
        layer_types=(["sliding_attention"] * 4 + ["full_attention"]) * 7,
        num_key_value_heads=1,
        num_kv_shared_layers=20,
        use_double_wide_mlp=True,
        final_logit_softcapping=30.0,
    ),
    "lfm2": partial(
        write_random,
        "lfm2",
        dtype="bfloat16",
        hidden_size=2048,
        num_hidden_layers=16,
        full_attn_idxs=[2, 5, 8, 10, 12, 14],
    ),
    "granite4": partial(
        write_random,
        "granitemoehybrid",
        dtype="bfloat16",
        vocab_size=100_352 // 4,
        hidden_size=1536,
        num_hidden_layers=10,
        layer_types=["linear_attention"] * 9 + ["full_attention"],
        num_attention_heads=12,
        num_key_value_heads=4,
        intermediate_size=512,
        num_local_experts=64,
        num_experts_per_tok=6,
        mamba_n_heads=48,
        mamba_d_state=128,
        max_position_embeddings=131_072,
        tie_word_embeddings=True,
    ),
    "gpt_oss": partial(
        write_random,
        "gpt_oss",
        dtype="bfloat16",
        vocab_size=16_768,
        num_hidden_layers=2,
        num_local_experts=32,
    ),
}
