"""GPT-NeoX and Pythia. The other families with layer norms start from these settings."""

from dataclasses import dataclass

from treadle.architectures.blocks import embed, gpt_layer, head, layer_norm, self_attention
from treadle.architectures.decoder import (
    ACTIVATIONS,
    DecoderConfig,
    Reader,
    qkv_rows,
    with_own_head,
)
from treadle.architectures.family import Family
from treadle.architectures.hparams import Key, setting
from treadle.architectures.tensor_rows import ALWAYS, Bias, Fused, Parameter, TensorRow, in_layers
from treadle.checkpoints import rope
from treadle.config import Activation, Block, Rope
from treadle.graph import Graph, Value
from treadle.weights import Weights


def _hf_rope(r: Reader) -> Rope:
    """Before Transformers 5, RoPE had keys of its own here."""
    config = r.settings
    theta = config.number("rotary_emb_base", config.get("rope_theta", 10_000))
    share = config.number("rotary_pct", config.get("partial_rotary_factor", 0.25))
    config = config.updated({"rope_theta": theta, "partial_rotary_factor": share})
    return rope.read_hf(config, r.head_dim, r.trained_context)


def _block(r: Reader) -> Block:
    return Block(
        activation=r.activation, parallel=r.parallel, shared_norm=r.shared_norm, alibi=r.alibi
    )


@dataclass(frozen=True)
class Config(DecoderConfig):
    num_kv_heads: int = setting(hf=None)
    head_dim: int = setting(hf=None)
    norm_eps: float = setting(
        hf="layer_norm_eps", gguf="attention.layer_norm_epsilon", default=1e-5
    )
    rope: Rope = setting(hf=Key("rope_parameters", _hf_rope))
    activation: Activation = setting(
        hf="hidden_act", gguf="treadle.activation", default="gelu", choices=ACTIVATIONS
    )
    parallel: bool = setting(hf="use_parallel_residual", gguf="use_parallel_residual", default=True)
    shared_norm: bool = setting(default=False)
    alibi: bool = setting(default=False)
    block: Block = setting(default=_block)

    def llama_cpp_ignores(self) -> dict[str, bool]:
        is_gelu = self.activation in ("gelu", "gelu_tanh")
        return super().llama_cpp_ignores() | {f"activation ({self.activation})": not is_gelu}


QKV = Fused(qkv_rows)
GROUPED_QKV = Fused(qkv_rows, lambda c: c.num_kv_heads)  # each KV head's queries, key and value
ACTIVATION_SCALES = TensorRow("activation_scales", Parameter("mlp.act.scales"))  # AutoAWQ's
_BIAS = Bias(hf="attention_bias", default=True)

TENSORS = (
    TensorRow("embedding", "gpt_neox.embed_in", "token_embd"),
    TensorRow("final_norm", "gpt_neox.final_layer_norm", "output_norm", bias=ALWAYS),
    TensorRow("head", ("embed_out", "lm_head"), "output"),
    *in_layers(
        TensorRow("attention_norm", "input_layernorm", "attn_norm", bias=ALWAYS),
        TensorRow("qkv", "attention.query_key_value", "attn_qkv", GROUPED_QKV, QKV, bias=_BIAS),
        TensorRow("attention_output", "attention.dense", "attn_output", bias=_BIAS),
        TensorRow("mlp_norm", "post_attention_layernorm", "ffn_norm", bias=ALWAYS),
        TensorRow("up", "mlp.dense_h_to_4h", "ffn_up", bias=ALWAYS),
        TensorRow("down", "mlp.dense_4h_to_h", "ffn_down", bias=ALWAYS),
        ACTIVATION_SCALES,
        hf="gpt_neox.layers",
    ),
)


def logits(g: Graph, w: Weights, c: Config) -> Value:
    x = embed(g, w, c)
    for layer in w.layers(c.num_layers):
        x = gpt_layer(g, x, layer, c, self_attention)
    return head(g, layer_norm(g, x, w, "final_norm", c), w, c)


FAMILY = Family(
    "gpt_neox",
    gguf="gptneox",
    config=Config,
    tensors=TENSORS,
    forward=logits,
    ignored=r"rotary_emb\.inv_freq$|\.attention\.(masked_)?bias$",
    for_llama_cpp=with_own_head,
)
