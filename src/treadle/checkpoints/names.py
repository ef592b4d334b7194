"""What each family's tensors and settings are called in each format. The readers hold no names."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from treadle.errors import ModelError


@dataclass(frozen=True, kw_only=True)
class Dialect:
    """How one format spells one family."""

    # Canonical name to stored name, less ".weight" or ".bias". {} stands for a layer's number.
    tensors: Mapping[str, str]
    # Endings of the names of buffers that are saved but not learned.
    dropped: tuple[str, ...] = ()
    # Our name for a setting to its key, and what a setting is when its key is absent.
    keys: Mapping[str, str]
    defaults: Mapping[str, Any] = field(default_factory=dict)
    # Keys that change the mathematics, with the only values that we implement.
    fixed: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)
    # Flags that say whether these tensors of every layer have biases.
    bias_flags: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    interleaved_rope: bool = False

    def canonical_name(self, stored: str) -> str:
        """A name that is not in the table stays as it is."""
        module, _, kind = stored.rpartition(".")
        if kind in ("weight", "bias"):
            pattern, layer = _split_layer(module)
            for canonical, spelling in self.tensors.items():
                if spelling == pattern:
                    return canonical.format(layer) + (".bias" if kind == "bias" else "")
        return stored

    def stored_name(self, canonical: str) -> str:
        pattern, layer = _split_layer(canonical.removesuffix(".bias"))
        if pattern not in self.tensors:
            raise ModelError(f"tensor {canonical} has no name in this format")
        kind = ".bias" if canonical.endswith(".bias") else ".weight"
        return self.tensors[pattern].format(layer) + kind


def _split_layer(name: str) -> tuple[str, str]:
    number = re.search(r"(?<=\.)[0-9]+(?=\.)", name)
    return (name.replace(number[0], "{}", 1), number[0]) if number else (name, "")


def _column(table: Mapping[str, tuple[str, ...]], index: int) -> dict[str, str]:
    return {name: row[index] for name, row in table.items() if row[index]}


# In Hugging Face's files, in GGUF and in Meta's.
_LLAMA_TENSORS = {
    "embedding": ("model.embed_tokens", "token_embd", "tok_embeddings"),
    "final_norm": ("model.norm", "output_norm", "norm"),
    "head": ("lm_head", "output", "output"),
} | {
    f"layers.{{}}.{name}": (f"model.layers.{{}}.{hf}", f"blk.{{}}.{gguf}", f"layers.{{}}.{meta}")
    for name, hf, gguf, meta in (
        ("attention_norm", "input_layernorm", "attn_norm", "attention_norm"),
        ("query", "self_attn.q_proj", "attn_q", "attention.wq"),
        ("key", "self_attn.k_proj", "attn_k", "attention.wk"),
        ("value", "self_attn.v_proj", "attn_v", "attention.wv"),
        ("attention_output", "self_attn.o_proj", "attn_output", "attention.wo"),
        ("mlp_norm", "post_attention_layernorm", "ffn_norm", "ffn_norm"),
        ("gate", "mlp.gate_proj", "ffn_gate", "feed_forward.w1"),
        ("up", "mlp.up_proj", "ffn_up", "feed_forward.w3"),
        ("down", "mlp.down_proj", "ffn_down", "feed_forward.w2"),
    )
}
# GGUF's keys follow the architecture's name and a dot.
_LLAMA_KEYS = {
    "vocab_size": ("vocab_size", "vocab_size", "vocab_size"),
    "hidden_size": ("hidden_size", "embedding_length", "dim"),
    "intermediate_size": ("intermediate_size", "feed_forward_length", "hidden_dim"),
    "num_layers": ("num_hidden_layers", "block_count", "n_layers"),
    "num_heads": ("num_attention_heads", "attention.head_count", "n_heads"),
    "num_kv_heads": ("num_key_value_heads", "attention.head_count_kv", "n_kv_heads"),
    "head_dim": ("head_dim", "attention.key_length", "head_dim"),
    "value_dim": ("", "attention.value_length", ""),
    "norm_eps": ("rms_norm_eps", "attention.layer_norm_rms_epsilon", "norm_eps"),
    "trained_context": ("max_position_embeddings", "context_length", "max_seq_len"),
    "window": ("sliding_window", "attention.sliding_window", "sliding_window"),
    "use_window": ("use_sliding_window", "", ""),
    "tied_head": ("tie_word_embeddings", "", ""),
}

# Each table is keyed by the architecture's name in that format.
HUGGING_FACE = {
    "llama": Dialect(
        tensors=_column(_LLAMA_TENSORS, 0),
        dropped=("rotary_emb.inv_freq",),
        keys=_column(_LLAMA_KEYS, 0),
        defaults={"norm_eps": 1e-6, "trained_context": 2048, "tied_head": False},
        fixed={
            "hidden_act": ("silu", "swish"),
            "rope_interleaved": (False,),
            "rope_traditional": (False,),
            "is_causal": (True,),
            "layer_types": ("full_attention",),
            "num_local_experts": (0,),
            "num_experts": (0,),
            "n_routed_experts": (0,),
            "attn_logit_softcapping": (),
            "final_logit_softcapping": (),
            "clip_qkv": (),
            "quantization": (),  # MLX's
        },
        bias_flags={
            "attention_bias": ("query", "key", "value", "attention_output"),
            "mlp_bias": ("gate", "up", "down"),
        },
    ),
}
GGUF = {
    "llama": Dialect(
        tensors=_column(_LLAMA_TENSORS, 1),
        keys=_column(_LLAMA_KEYS, 1),
        fixed={
            "expert_count": (0,),
            "attention.causal": (True,),
            "attention.scale": (0,),
            "attention.clamp_kqv": (0,),
            "attention.max_alibi_bias": (0,),
            "attn_logit_softcapping": (0,),
            "final_logit_softcapping": (0,),
            "embedding_scale": (0, 1),
            "residual_scale": (0, 1),
            "logit_scale": (0, 1),
            "rope.scaling.alpha": (0,),
            "rope.scaling.yarn_log_multiplier": (0,),
            "rope.scaling.yarn_ext_factor": (-1, 1),
        },
        interleaved_rope=True,
    ),
}
META = {
    "llama": Dialect(
        tensors=_column(_LLAMA_TENSORS, 2),
        dropped=("rope.freqs",),
        keys=_column(_LLAMA_KEYS, 2),
        defaults={"norm_eps": 1e-5},
        fixed={"moe": (), "moe_args": (), "quantization_args": (), "use_qk_norm": (False,)},
        interleaved_rope=True,
    ),
}


def find_dialect(dialects: Mapping[str, Dialect], found: str, expected: str | None) -> Dialect:
    if expected is not None and expected != found:
        raise ModelError(f"the model's architecture is {found!r}, but {expected!r} was expected")
    if found not in dialects:
        raise ModelError(
            f"architecture {found!r} is not supported (supported: {', '.join(sorted(dialects))})"
        )
    return dialects[found]


def gguf_name(canonical: str, architecture: str = "llama") -> str:
    """For example, `layers.3.query` is `blk.3.attn_q.weight`."""
    return find_dialect(GGUF, architecture, None).stored_name(canonical)
