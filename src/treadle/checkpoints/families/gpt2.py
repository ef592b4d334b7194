"""GPT-2."""

from dataclasses import replace

from treadle.checkpoints import fused
from treadle.checkpoints.families import gpt_neox
from treadle.checkpoints.family import Dialect, Exports, Family, Tensors, in_layers, without
from treadle.checkpoints.settings import Settings
from treadle.checkpoints.transforms import transposed
from treadle.config import ModelConfig
from treadle.errors import InputError

_MATRICES = ("qkv", "attention_output", "up", "down")
_BIASED = (*gpt_neox.NORMS, *_MATRICES)


def _prepare(settings: Settings) -> Settings:
    return settings.updated({"n_inner": settings.get("n_inner", 4 * settings.integer("n_embd"))})


def _adapt(tensors: Tensors, config: ModelConfig) -> Tensors:
    """A layer's matrices are stored as [inputs, outputs]."""
    turned = {
        name: transposed(tensor) if name.rpartition(".")[2] in _MATRICES else tensor
        for name, tensor in tensors.items()
    }
    return fused.split_qkv(turned, config)


def _export(tensors: Tensors, config: ModelConfig) -> Exports:
    table, context = tensors["position_embedding"], config.trained_context
    if context > table.shape[0]:
        raise InputError(f"context={context} exceeds the model's {table.shape[0]} positions")
    return fused.join_qkv({**tensors, "position_embedding": table.rows(0, context)}, config)


FOLDER = Dialect(
    tensors={
        "embedding": "wte",
        "position_embedding": "wpe",
        "final_norm": "ln_f",
        "head": "lm_head",
        **in_layers(
            {
                "attention_norm": "ln_1",
                "qkv": "attn.c_attn",
                "attention_output": "attn.c_proj",
                "mlp_norm": "ln_2",
                "up": "mlp.c_fc",
                "down": "mlp.c_proj",
            },
            "h",
        ),
    },
    prefixes=("", "transformer."),
    dropped=(r"\.attn\.(masked_)?bias$",),
    keys={
        "vocab_size": "vocab_size",
        "hidden_size": "n_embd",
        "intermediate_size": "n_inner",
        "num_layers": "n_layer",
        "num_heads": "n_head",
        "norm_eps": "layer_norm_epsilon",
        "trained_context": "n_positions",
        "tied_head": "tie_word_embeddings",
        "activation": "activation_function",
        "scale_by_head_dim": "scale_attn_weights",
        "scale_by_depth": "scale_attn_by_inverse_layer_idx",
    },
    defaults={
        "norm_eps": 1e-5,
        "trained_context": 1024,
        "tied_head": True,
        "activation": "gelu_tanh",
    },
    fixed={**gpt_neox.FOLDER.fixed, "add_cross_attention": (False,)},
    biased=_BIASED,
    prepare=_prepare,
    adapt=_adapt,
)
GGUF = replace(
    gpt_neox.GGUF,
    tensors={**gpt_neox.GGUF.tensors, "position_embedding": "position_embd"},
    keys={
        **without(gpt_neox.GGUF.keys, "parallel"),
        "scale_by_head_dim": "treadle.scale_by_head_dim",
        "scale_by_depth": "treadle.scale_by_depth",
    },
    defaults={"activation": "gelu_tanh"},
    biased=_BIASED,
)

FAMILIES = (
    Family(name="gpt2", folder=FOLDER, gguf=GGUF, gguf_architecture="gpt2", export=_export),
)
