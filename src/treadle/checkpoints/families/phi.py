"""Phi-1, Phi-1.5 and Phi-2."""

from dataclasses import replace

from treadle.checkpoints.families import gpt_neox, llama
from treadle.checkpoints.family import Dialect, Family, in_layers, without
from treadle.checkpoints.settings import Settings

_BLOCK = {"activation": "gelu_tanh", "parallel": True, "shared_norm": True}
_BIASED = (*gpt_neox.FOLDER.biased, "qkv", "query", "key", "value", "attention_output", "head")


def _prepare(settings: Settings) -> Settings:
    return settings.updated({"partial_rotary_factor": settings.get("partial_rotary_factor", 0.5)})


FOLDER = Dialect(
    tensors={
        **llama.FOLDER.tensors,
        "final_norm": "model.final_layernorm",
        **in_layers(
            {
                "query_norm": "self_attn.q_layernorm",
                "key_norm": "self_attn.k_layernorm",
                "attention_output": "self_attn.dense",
                "up": "mlp.fc1",
                "down": "mlp.fc2",
            },
            "model.layers",
        ),
    },
    dropped=llama.FOLDER.dropped,
    keys={
        **llama.FOLDER.keys,
        "norm_eps": "layer_norm_eps",
        "activation": "hidden_act",
        "head_norms": "qk_layernorm",
    },
    defaults={**llama.FOLDER.defaults, "norm_eps": 1e-5, **_BLOCK},
    fixed=gpt_neox.FOLDER.fixed,
    biased=_BIASED,
    prepare=_prepare,
)
GGUF = replace(
    gpt_neox.GGUF,
    tensors={
        **gpt_neox.GGUF.tensors,
        **in_layers({"query_norm": "attn_q_norm", "key_norm": "attn_k_norm"}, "blk"),
    },
    keys={**without(gpt_neox.GGUF.keys, "parallel"), "head_norms": "treadle.head_norms"},
    defaults=_BLOCK,
    biased=_BIASED,
)

FAMILIES = (
    Family(name="phi", folder=FOLDER, gguf=GGUF, gguf_architecture="phi2", export=gpt_neox.export),
)
