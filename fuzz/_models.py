"""A tiny model of each family for seeds, and what a harness does with a model that opens."""

import subprocess
import sys
import warnings

from fuzz._running import HOME, may_refuse
from treadle.architectures.loading import open_checkpoint
from treadle.text import read_tokenizer

MODELS = HOME / "models"

_ORIGINAL = "original_max_position_embeddings"
_YARN = {"rope_type": "yarn", "factor": 4.0, _ORIGINAL: 128, "mscale": 0.7, "mscale_all_dim": 0.7}
_FACTORS = {"short_factor": [1.0] * 8, "long_factor": [2.0] * 8}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
_SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "vocab_size": 270}
_TWO = {"num_key_value_heads": 2}
_FAMILIES = {
    "llama": _TWO | {"rope_parameters": {"rope_type": "linear", "factor": 2.0}},
    "mistral": _TWO | {"sliding_window": 19},
    "qwen2": _TWO | {"rope_parameters": _YARN},
    "qwen3": _TWO | {"head_dim": 16},
    "phi": {},
    "phi3": {"rope_parameters": {"rope_type": "longrope", _ORIGINAL: 128, **_FACTORS}},
    "falcon": {"intermediate_size": ..., "alibi": True},
    "gpt_neox": {},
    "gpt2": {"intermediate_size": ...},
    "mixtral": _TWO | {"num_local_experts": 2},
    "qwen3_moe": _TWO | _EXPERTS | {"num_experts": 2},
    "deepseek_v3": {
        **_TWO | _EXPERTS | {"rope_parameters": _YARN, "first_k_dense_replace": 1},
        "q_lora_rank": 8,
        "kv_lora_rank": 8,
        "v_head_dim": 8,
        "n_routed_experts": 4,
        "qk_nope_head_dim": 8,
        "qk_rope_head_dim": 8,
        "n_group": 2,
        "topk_group": 1,
    },
}


def models():
    """The folders. Beside each lies a GGUF file of the same name."""
    if not (MODELS / "complete").exists():  # in another process, which keeps torch out of this one
        subprocess.run([sys.executable, "-m", __name__], check=True)
    return sorted(path for path in MODELS.iterdir() if path.is_dir())


def use_weights(files):
    with may_refuse():
        checkpoint = open_checkpoint(files)
        checkpoint.trace()
        for tensor in checkpoint.tensors.values():
            assert len(tensor.read()) == tensor.nbytes


def use_tokenizer(files):
    with may_refuse():
        tokenizer = read_tokenizer(files)
        for parse_special in (True, False):
            tokenizer.decode(tokenizer.encode(" the é🙂<|im_end|>\n", parse_special=parse_special))
        for token in range(0, min(tokenizer.vocab_size, 300), 7):
            tokenizer.token_bytes(token)


def _build():
    import treadle
    from tests.support.awq import pack_awq
    from tests.support.families import tiny_model
    from tests.support.qwen3_5 import tiny_qwen3_5

    warnings.simplefilter("ignore")
    for family, settings in _FAMILIES.items():
        tiny_model(MODELS / family, family, **_SIZES | settings)
    tiny_qwen3_5(MODELS / "qwen3_5_moe", moe=True)
    for folder in list(MODELS.iterdir()):
        treadle.convert(folder, folder.with_suffix(".gguf"), "f16")
    pack_awq(MODELS / "llama", MODELS / "awq", 32)
    treadle.convert(MODELS / "llama", MODELS / "awq.gguf", "q8_0")
    (MODELS / "complete").touch()


if __name__ == "__main__":
    _build()
