"""Falcon 7B to 180B, Falcon 2 and Falcon-RW, with rotary positions or ALiBi. Falcon 3 is a Llama.

Its three layouts of queries, keys and values are one: grouped by KV head, of which there are
several, one, or as many as there are queries.
"""

from dataclasses import dataclass
from functools import partial

from treadle.architectures.blocks import embed, gpt_layer, head, layer_norm, self_attention
from treadle.architectures.decoder import Reader, hf_rope
from treadle.architectures.families import gpt_neox
from treadle.architectures.families.gpt_neox import ACTIVATION_SCALES, GROUPED_QKV, QKV
from treadle.architectures.family import Family
from treadle.architectures.hparams import Fixed, Key, setting
from treadle.architectures.tensor_rows import ALWAYS, Bias, TensorRow, Transform, in_layers
from treadle.config import Activation, Rope
from treadle.graph import Alibi, Graph, Value
from treadle.weights import Weights


def _is_new(r: Reader) -> bool:
    return r.settings.flag("new_decoder_architecture", "n_head_kv" in r.settings)


def _kv_heads(r: Reader) -> int:
    if not _is_new(r):
        return 1 if r.settings.flag("multi_query", True) else int(r.num_heads)
    return r.settings.integer(
        "n_head_kv" if "n_head_kv" in r.settings else "num_kv_heads", r.num_heads
    )


def _has_one_norm(r: Reader) -> bool:
    key, is_new = "num_ln_in_parallel_attn", _is_new(r)
    r.settings.require(key, (1, 2) if is_new or not r.parallel else (1,))
    if is_new:
        r.settings.require("parallel_attn", (True,))
    return bool(r.parallel) and r.settings.integer(key, 2 if is_new else 1) == 1


@dataclass(frozen=True)
class Config(gpt_neox.Config):
    hidden_size: int = setting(hf=("hidden_size", "n_embed"))
    intermediate_size: int = setting(hf="ffn_hidden_size", default=lambda r: 4 * r.hidden_size)
    num_layers: int = setting(hf=("num_hidden_layers", "n_layer"))
    num_heads: int = setting(hf=("num_attention_heads", "n_head"))
    num_kv_heads: int = setting(hf=Key("num_kv_heads", _kv_heads))
    norm_eps: float = setting(hf="layer_norm_epsilon")
    tied_head: bool = setting(default=True)
    activation: Activation = setting(hf="activation")
    parallel: bool = setting(hf="parallel_attn")
    shared_norm: bool = setting(
        default=_has_one_norm,
        gguf_default=lambda r: r.parallel and "layers.0.second_norm" not in r.tensors,
    )
    alibi: bool = setting(hf="alibi", gguf="treadle.alibi")
    rotates: bool = setting(default=lambda r: not r.alibi)
    rope: Rope = setting(hf=hf_rope())

    fixed = Fixed(
        hf={"apply_residual_connection_post_layernorm": (False,)},
        gguf={"tensor_data_layout": ("jploski",)},  # queries, keys, values
    )

    def llama_cpp_ignores(self) -> dict[str, bool]:
        return super().llama_cpp_ignores() | {"ALiBi": self.alibi}


class _WithTwoNorms(Transform):
    """With two parallel norms, GGUF's first is the MLP's and its second is attention's."""

    def __init__(self, holds: str) -> None:
        self._holds = holds

    def parts(self, name: str, c: Config) -> list[str]:
        has_two = c.parallel and not c.shared_norm
        return [f"{name.rpartition('.')[0]}.{self._holds}" if has_two else name]


_FIRST, _SECOND = _WithTwoNorms("mlp_norm"), _WithTwoNorms("attention_norm")
_BIAS = Bias(hf="bias")

TENSORS = (
    TensorRow("embedding", "transformer.word_embeddings", "token_embd"),
    TensorRow("final_norm", "transformer.ln_f", "output_norm", bias=ALWAYS),
    TensorRow("head", "lm_head", "output"),
    *in_layers(
        TensorRow(
            "attention_norm",
            ("input_layernorm", "ln_attn"),
            "attn_norm",
            gguf_as=_FIRST,
            bias=ALWAYS,
        ),
        TensorRow("second_norm", gguf="attn_norm_2", gguf_as=_SECOND, bias=ALWAYS),
        TensorRow("qkv", "self_attention.query_key_value", "attn_qkv", GROUPED_QKV, QKV, _BIAS),
        TensorRow("attention_output", "self_attention.dense", "attn_output", bias=_BIAS),
        TensorRow("mlp_norm", ("post_attention_layernorm", "ln_mlp"), "ffn_norm", bias=ALWAYS),
        TensorRow("up", "mlp.dense_h_to_4h", "ffn_up", bias=_BIAS),
        TensorRow("down", "mlp.dense_4h_to_h", "ffn_down", bias=_BIAS),
        ACTIVATION_SCALES,
        hf="transformer.h",
    ),
)


def slopes(heads: int) -> tuple[float, ...]:
    """ALiBi's slopes, from 1 down to 2 ** -8. Heads past a power of two fall in between."""
    whole = 1 << heads.bit_length() - 1
    steps = [i + 1.0 for i in range(whole)] + [i + 0.5 for i in range(heads - whole)]
    return tuple(2 ** (-8 * step / whole) for step in steps)


def logits(g: Graph, w: Weights, c: Config) -> Value:
    alibi = Alibi(slopes(c.num_heads), c.head_dim**-0.5) if c.alibi else None
    attention = partial(self_attention, rotary=alibi is None, alibi=alibi)
    x = embed(g, w, c)
    for layer in w.layers(c.num_layers):
        x = gpt_layer(g, x, layer, c, attention)
    return head(g, layer_norm(g, x, w, "final_norm", c), w, c)


FAMILY = Family(
    "falcon",
    aliases=("RefinedWeb", "RefinedWebModel"),
    gguf="falcon",
    config=Config,
    tensors=TENSORS,
    forward=logits,
)
