"""GPT-2: learned positions, and matrices that Hugging Face stores as [inputs, outputs]."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from treadle.architectures.blocks import embed, gpt_layer, head, layer_norm, self_attention
from treadle.architectures.decoder import hf_rope
from treadle.architectures.families import gpt_neox
from treadle.architectures.family import Family
from treadle.architectures.hparams import Fixed, setting
from treadle.architectures.tensor_rows import (
    ALWAYS,
    Chained,
    TensorRow,
    Tensors,
    Transposed,
    in_layers,
)
from treadle.checkpoints.transforms import computed
from treadle.config import Activation, Rope
from treadle.graph import Graph, Value
from treadle.weights import Weights


@dataclass(frozen=True)
class Config(gpt_neox.Config):
    hidden_size: int = setting(hf="n_embd")
    intermediate_size: int = setting(hf="n_inner", default=lambda r: 4 * r.hidden_size)
    num_layers: int = setting(hf="n_layer")
    num_heads: int = setting(hf="n_head")
    norm_eps: float = setting(hf="layer_norm_epsilon")
    trained_context: int = setting(hf="n_positions", default=1024)
    tied_head: bool = setting(default=True)
    rope: Rope = setting(hf=hf_rope())  # whole heads, for a registration without learned positions
    activation: Activation = setting(hf="activation_function", default="gelu_tanh")
    parallel: bool = setting(hf=None, gguf=None, default=False)
    # Attention scores are divided by the head size's square root, and by the layer's number.
    scale_by_head_dim: bool = setting(
        hf="scale_attn_weights", gguf="treadle.scale_by_head_dim", default=True
    )
    scale_by_depth: bool = setting(
        hf="scale_attn_by_inverse_layer_idx", gguf="treadle.scale_by_depth", default=False
    )

    fixed = Fixed(hf={"add_cross_attention": (False,)})


_QKV = Chained(Transposed(), gpt_neox.QKV)

TENSORS = (
    TensorRow("embedding", "wte", "token_embd"),
    TensorRow("position_embedding", "wpe", "position_embd", quantized=False),
    TensorRow("final_norm", "ln_f", "output_norm", bias=ALWAYS),
    TensorRow("head", "lm_head", "output"),
    *in_layers(
        TensorRow("attention_norm", "ln_1", "attn_norm", bias=ALWAYS),
        TensorRow("qkv", "attn.c_attn", "attn_qkv", _QKV, gpt_neox.QKV, bias=ALWAYS),
        TensorRow("attention_output", "attn.c_proj", "attn_output", Transposed(), bias=ALWAYS),
        TensorRow("mlp_norm", "ln_2", "ffn_norm", bias=ALWAYS),
        TensorRow("up", "mlp.c_fc", "ffn_up", Transposed(), bias=ALWAYS),
        TensorRow("down", "mlp.c_proj", "ffn_down", Transposed(), bias=ALWAYS),
        hf="h",
    ),
)


def logits(g: Graph, w: Weights, c: Config) -> Value:
    positions = w.take("position_embedding", c.trained_context, c.hidden_size)
    x = embed(g, w, c) + g.embed_positions(positions)
    for index, layer in enumerate(w.layers(c.num_layers)):
        scale = c.head_dim**-0.5 if c.scale_by_head_dim else 1.0
        scale /= index + 1 if c.scale_by_depth else 1
        x = gpt_layer(g, x, layer, c, partial(self_attention, rotary=False, scale=scale))
    return head(g, layer_norm(g, x, w, "final_norm", c), w, c)


def _with_usual_scores(c: Config, tensors: Tensors) -> tuple[Config, Tensors]:
    """Multiplies any unusual scale of the attention scores into the queries."""
    usual, scaled = replace(c, scale_by_head_dim=True, scale_by_depth=False), dict(tensors)
    for index in range(c.num_layers) if usual != c else ():
        scale = 1 if c.scale_by_head_dim else c.head_dim**0.5
        scale /= index + 1 if c.scale_by_depth else 1
        for name in (f"layers.{index}.query", f"layers.{index}.query.bias"):
            scaled[name] = computed(tensors[name], partial(np.multiply, scale))
    return usual, scaled


FAMILY = Family(
    "gpt2",
    gguf="gpt2",
    config=Config,
    tensors=TENSORS,
    forward=logits,
    hf_prefixes={"transformer.": ""},
    ignored=r"\.attn\.(masked_)?bias$",
    for_llama_cpp=_with_usual_scores,
)
