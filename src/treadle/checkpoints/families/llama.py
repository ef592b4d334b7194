"""Llama. Other families start from these dialects, with `dataclasses.replace`."""

from treadle.checkpoints.family import Dialect, Family, in_layers
from treadle.checkpoints.settings import Settings


def has_no_experts(gguf_settings: Settings) -> bool:
    return not gguf_settings.get("expert_count")


FOLDER = Dialect(
    tensors={
        "embedding": "model.embed_tokens",
        "final_norm": "model.norm",
        "head": "lm_head",
        **in_layers(
            {
                "attention_norm": "input_layernorm",
                "query": "self_attn.q_proj",
                "key": "self_attn.k_proj",
                "value": "self_attn.v_proj",
                "attention_output": "self_attn.o_proj",
                "mlp_norm": "post_attention_layernorm",
                "gate": "mlp.gate_proj",
                "up": "mlp.up_proj",
                "down": "mlp.down_proj",
            },
            "model.layers",
        ),
    },
    dropped=(r"rotary_emb\.inv_freq$",),
    keys={
        "vocab_size": "vocab_size",
        "hidden_size": "hidden_size",
        "intermediate_size": "intermediate_size",
        "num_layers": "num_hidden_layers",
        "num_heads": "num_attention_heads",
        "num_kv_heads": "num_key_value_heads",
        "head_dim": "head_dim",
        "norm_eps": "rms_norm_eps",
        "trained_context": "max_position_embeddings",
        "window": "sliding_window",
        "use_window": "use_sliding_window",
        "tied_head": "tie_word_embeddings",
    },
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
)

GGUF = Dialect(
    tensors={
        "embedding": "token_embd",
        "final_norm": "output_norm",
        "head": "output",
        **in_layers(
            {
                "attention_norm": "attn_norm",
                "query": "attn_q",
                "key": "attn_k",
                "value": "attn_v",
                "attention_output": "attn_output",
                "mlp_norm": "ffn_norm",
                "gate": "ffn_gate",
                "up": "ffn_up",
                "down": "ffn_down",
            },
            "blk",
        ),
    },
    keys={
        "vocab_size": "vocab_size",
        "hidden_size": "embedding_length",
        "intermediate_size": "feed_forward_length",
        "num_layers": "block_count",
        "num_heads": "attention.head_count",
        "num_kv_heads": "attention.head_count_kv",
        "head_dim": "attention.key_length",
        "value_dim": "attention.value_length",
        "norm_eps": "attention.layer_norm_rms_epsilon",
        "trained_context": "context_length",
        "window": "attention.sliding_window",
    },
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
)

FAMILIES = (
    Family(
        name="llama",
        folder=FOLDER,
        gguf=GGUF,
        gguf_architecture="llama",
        claims=has_no_experts,
    ),
)
