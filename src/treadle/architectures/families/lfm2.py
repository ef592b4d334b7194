"""LFM2 and LFM2.5: most layers have a short gated convolution in the place of attention."""

from dataclasses import dataclass

from treadle.architectures import decoder
from treadle.architectures.blocks import Layer, embed, head, linear, rms_norm, self_attention
from treadle.architectures.decoder import Reader, hf_rope
from treadle.architectures.family import Family
from treadle.architectures.hparams import REQUIRED, Fixed, Key, setting
from treadle.architectures.layer_kinds import PartlyAttendingConfig
from treadle.architectures.mixture import mlp_or_experts
from treadle.architectures.tensor_rows import Bias, Fused, TensorRow, depthwise, in_layers
from treadle.checkpoints.ollama_gguf import is_converted
from treadle.config import Rope
from treadle.graph import Graph, Value
from treadle.weights import Weights

_INPUTS = ("input_gate", "output_gate", "signal")


def _attention_layers(r: Reader) -> tuple[bool, ...]:
    if "layer_types" in r.settings:
        kinds = r.settings.per_layer("layer_types", r.num_layers, ("conv", "full_attention"))
        return tuple(kind != "conv" for kind in kinds)
    listed = r.settings.get("full_attn_idxs", [*range(r.num_layers)])
    if not isinstance(listed, list) or any(type(layer) is not int for layer in listed):
        raise r.settings.invalid("full_attn_idxs", "a list of layer numbers")
    return tuple(layer in listed for layer in range(r.num_layers))


def _mlp_width(r: Reader) -> int:
    """The stated width is usually that of an MLP without a gate, with as many weights."""
    config, multiplier_key = r.settings, "block_ffn_dim_multiplier"
    width = config.integer("block_ff_dim" if "block_ff_dim" in config else "intermediate_size")
    if not config.flag("block_auto_adjust_ff_dim", True):
        return width
    if config.values.get(multiplier_key, 1) is None:
        return 2 * width // 3
    multiple = config.integer("block_multiple_of", 256)
    return -(-int(config.number(multiplier_key, 1) * (2 * width // 3)) // multiple) * multiple


@dataclass(frozen=True)
class Config(PartlyAttendingConfig):
    intermediate_size: int = setting(hf=Key("intermediate_size", _mlp_width))
    num_kv_heads: int = setting(default=8)
    norm_eps: float = setting(hf="norm_eps", default=1e-5)
    trained_context: int = setting(default=128_000)
    tied_head: bool = setting(hf=("tie_embedding", "tie_word_embeddings"), default=True)
    rope: Rope = setting(hf=hf_rope(theta=1e6))
    attention_layers: tuple[bool, ...] = setting(hf=Key("layer_types", _attention_layers))
    convolution_taps: int = setting(
        hf="conv_L_cache", gguf="shortconv.l_cache", default=3, gguf_default=REQUIRED
    )

    fixed = Fixed(hf={"block_use_swiglu": (True,), "use_pos_enc": (True,)})


_FUSED = Fused(lambda c: dict.fromkeys(_INPUTS, c.hidden_size))
_DEPTHWISE, _BIAS = depthwise(lambda c: c.hidden_size), Bias(hf="conv_bias")

TENSORS = (
    *decoder.TENSORS,
    TensorRow("final_norm", "model.embedding_norm", ("token_embd_norm", "output_norm")),
    *in_layers(
        TensorRow("attention_norm", "operator_norm", "attn_norm"),
        TensorRow("query_norm", "self_attn.q_layernorm", "attn_q_norm"),
        TensorRow("key_norm", "self_attn.k_layernorm", "attn_k_norm"),
        TensorRow("attention_output", "self_attn.out_proj", "attn_output"),
        TensorRow("conv.input", "conv.in_proj", "shortconv.in_proj", _FUSED, _FUSED, _BIAS),
        TensorRow("conv.taps", "conv.conv", "shortconv.conv", _DEPTHWISE, None, _BIAS, False),
        TensorRow("conv.output", "conv.out_proj", "shortconv.out_proj", bias=_BIAS),
        TensorRow("mlp_norm", "ffn_norm", "ffn_norm"),
        TensorRow("gate", "feed_forward.w1", "ffn_gate"),
        TensorRow("up", "feed_forward.w3", "ffn_up"),
        TensorRow("down", "feed_forward.w2", "ffn_down"),
    ),
)


def _short_convolution(g: Graph, x: Value, w: Weights, c: Config) -> Value:
    input_gate, output_gate, signal = (linear(g, x, w, name, x.width) for name in _INPUTS)
    taps = w.take("taps", x.width, c.convolution_taps)
    bias = w.take("taps.bias", x.width) if "taps.bias" in w else None
    mixed = g.causal_convolution(input_gate * signal, taps, bias, silu=False)
    return linear(g, output_gate * mixed, w, "output", x.width)


def logits(g: Graph, w: Weights, c: Config, mlp: Layer = mlp_or_experts) -> Value:
    x = embed(g, w, c)
    for index, layer in enumerate(w.layers(c.num_layers)):
        normed = rms_norm(g, x, layer, "attention_norm", c)
        if c.attention_layers[index]:
            x = x + self_attention(g, normed, layer, c, head_norm=rms_norm)
        else:
            x = x + _short_convolution(g, normed, layer.scope("conv"), c)
        x = x + mlp(g, rms_norm(g, x, layer, "mlp_norm", c), layer, c, index)
    return head(g, rms_norm(g, x, w, "final_norm", c), w, c)


FAMILY = Family(
    "lfm2",
    gguf="lfm2",
    config=Config,
    tensors=TENSORS,
    forward=logits,
    # Some of its files have the MLP's width from before `_mlp_width`. The tensors have it right.
    from_ollama=lambda keys: {"feed_forward_length": None} if is_converted(keys.values) else {},
)
