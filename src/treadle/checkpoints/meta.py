"""Llama as Meta released it. What params.json leaves unsaid is taken from those releases."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from treadle.checkpoints import rope
from treadle.checkpoints.family import Dialect, in_layers
from treadle.checkpoints.settings import Settings
from treadle.errors import ModelError

_CONTEXT_BY_THETA = {500_000.0: 8192, 1_000_000.0: 16_384}  # Llama 3, Code Llama
_SMALL_LLAMA_3_2_WIDTHS = (2048, 3072)


def _prepare(params: Settings) -> Settings:
    """Adds the context length, and the RoPE scaling in Hugging Face's spelling."""
    values = dict(params.values)
    if params.get("vocab_size") == -1:  # left to the tokenizer
        del values["vocab_size"]
    if params.flag("use_scaled_rope", False):
        context = 131_072
        small = params.integer("dim") in _SMALL_LLAMA_3_2_WIDTHS
        values["rope_scaling"] = {
            "rope_type": "llama3",
            "factor": params.number("rope_scaling_factor", 32 if small else 8),
            "low_freq_factor": 1,
            "high_freq_factor": params.number("rope_high_freq_factor", 4),
            rope.ORIGINAL_CONTEXT: 8192,
        }
    else:
        is_llama_1 = params.get("norm_eps") == 1e-6
        theta = params.number("rope_theta", rope.DEFAULT_THETA)
        context = _CONTEXT_BY_THETA.get(theta, 2048 if is_llama_1 else 4096)
    values["max_seq_len"] = params.integer("max_seq_len", context)
    return replace(params, values=values)


DIALECT = Dialect(
    tensors={
        "embedding": "tok_embeddings",
        "final_norm": "norm",
        "head": "output",
        **in_layers(
            {
                "attention_norm": "attention_norm",
                "query": "attention.wq",
                "key": "attention.wk",
                "value": "attention.wv",
                "attention_output": "attention.wo",
                "mlp_norm": "ffn_norm",
                "gate": "feed_forward.w1",
                "up": "feed_forward.w3",
                "down": "feed_forward.w2",
            },
            "layers",
        ),
    },
    dropped=(r"rope\.freqs$",),
    keys={
        "vocab_size": "vocab_size",
        "hidden_size": "dim",
        "intermediate_size": "hidden_dim",
        "num_layers": "n_layers",
        "num_heads": "n_heads",
        "num_kv_heads": "n_kv_heads",
        "head_dim": "head_dim",
        "norm_eps": "norm_eps",
        "trained_context": "max_seq_len",
        "window": "sliding_window",
    },
    defaults={"norm_eps": 1e-5},
    fixed={"moe": (), "moe_args": (), "quantization_args": (), "use_qk_norm": (False,)},
    interleaved_rope=True,
    prepare=_prepare,
)


def refuse_shards(paths: Sequence[Path]) -> None:
    if len(paths) > 1 and paths[0].suffix == ".pth":
        raise ModelError(
            f"{paths[0].parent} has its matrices cut across {len(paths)} files for as many GPUs, "
            "which is not supported: use the model's Hugging Face or GGUF release"
        )
