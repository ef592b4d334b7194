"""GPT-NeoX and Pythia. The other families with layer norms start from these dialects."""

from dataclasses import replace

from treadle.checkpoints import fused
from treadle.checkpoints.families import llama
from treadle.checkpoints.family import Dialect, Exports, Family, Tensors, in_layers, without
from treadle.checkpoints.settings import Settings
from treadle.config import ModelConfig

NORMS = ("attention_norm", "mlp_norm", "final_norm", "query_norm", "key_norm")
ACTIVATION_SCALES = {"activation_scales": "mlp.act.scales"}  # AutoAWQ's


def _prepare(settings: Settings) -> Settings:
    """Before Transformers 5, RoPE had keys of its own here."""
    theta = settings.number("rotary_emb_base", settings.get("rope_theta", 10_000))
    share = settings.number("rotary_pct", settings.get("partial_rotary_factor", 0.25))
    return settings.updated({"rope_theta": theta, "partial_rotary_factor": share})


def export(tensors: Tensors, config: ModelConfig) -> Exports:
    """llama.cpp wants a head even where it is the embedding."""
    return fused.join_qkv({"head": tensors["embedding"], **tensors}, config)


FOLDER = Dialect(
    tensors={
        "embedding": "gpt_neox.embed_in",
        "final_norm": "gpt_neox.final_layer_norm",
        "head": ("embed_out", "lm_head"),
        **in_layers(
            {
                "attention_norm": "input_layernorm",
                "qkv": "attention.query_key_value",
                "attention_output": "attention.dense",
                "mlp_norm": "post_attention_layernorm",
                "up": "mlp.dense_h_to_4h",
                "down": "mlp.dense_4h_to_h",
            },
            "gpt_neox.layers",
        ),
    },
    parameters=in_layers(ACTIVATION_SCALES, "gpt_neox.layers"),
    dropped=(*llama.FOLDER.dropped, r"\.attention\.(masked_)?bias$"),
    keys={
        **without(llama.FOLDER.keys, "num_kv_heads", "head_dim"),
        "norm_eps": "layer_norm_eps",
        "activation": "hidden_act",
        "parallel": "use_parallel_residual",
    },
    defaults={
        **llama.FOLDER.defaults,
        "norm_eps": 1e-5,
        "activation": "gelu",
        "parallel": True,
        "attention_bias": True,
    },
    fixed=without(llama.FOLDER.fixed, "hidden_act"),
    bias_flags={"attention_bias": ("qkv", "attention_output")},
    biased=(*NORMS, "up", "down"),
    prepare=_prepare,
    adapt=fused.split_grouped_qkv,
)
GGUF = replace(
    llama.GGUF,
    tensors={**llama.GGUF.tensors, **in_layers({"qkv": "attn_qkv"}, "blk")},
    keys={
        **llama.GGUF.keys,
        "norm_eps": "attention.layer_norm_epsilon",
        "activation": "treadle.activation",
        "parallel": "use_parallel_residual",
    },
    defaults={"activation": "gelu", "parallel": True},
    biased=FOLDER.biased,
    interleaved_rope=False,
    adapt=fused.split_qkv,
)

FAMILIES = (
    Family(name="gpt_neox", folder=FOLDER, gguf=GGUF, gguf_architecture="gptneox", export=export),
)
