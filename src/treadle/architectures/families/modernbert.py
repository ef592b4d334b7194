"""ModernBERT: norms first, RoPE, a gated MLP, and a window in two of every three layers."""

from dataclasses import dataclass
from typing import Any

from treadle.architectures import decoder, encoder, pooling
from treadle.architectures.blocks import gated_mlp, layer_norm
from treadle.architectures.decoder import ACTIVATIONS, Reader
from treadle.architectures.encoder import EncoderConfig
from treadle.architectures.family import Family
from treadle.architectures.hparams import Fixed, Key, setting
from treadle.architectures.tensor_rows import Fused, TensorRow, in_layers
from treadle.checkpoints import rope
from treadle.config import Rope
from treadle.graph import Graph, Value
from treadle.weights import Weights

_SPAN_KEY, _PATTERN_KEY = "attention.sliding_window", "attention.sliding_window_pattern"
_POOLINGS = {1: "mean", 2: "cls"}


def _windows(r: Reader) -> tuple[int | None, ...]:
    s, layers, is_hf = r.settings, r.num_layers, r.format == "hf"
    span = s.integer("local_attention", 128) if is_hf else s.integer(_SPAN_KEY, 0, least=0)
    if "layer_types" in s:
        kinds = s.per_layer("layer_types", layers, ("full_attention", "sliding_attention"))
        slides = [kind == "sliding_attention" for kind in kinds]
    elif isinstance(s.get(_PATTERN_KEY), list):
        slides = s.per_layer(_PATTERN_KEY, layers, (True, False))
    else:
        period = s.integer("global_attn_every_n_layers" if is_hf else _PATTERN_KEY, 3)
        slides = [layer % period > 0 for layer in range(layers)]
    return tuple(span if on and span else None for on in slides)


def _window_keys(c: "Config") -> dict[str, Any]:
    return {_SPAN_KEY: next(filter(None, c.windows), 0), _PATTERN_KEY: list(map(bool, c.windows))}


def _rope(r: Reader, layer_type: str, key: str, theta: float) -> Rope:
    own = rope.of_layer_type(r.settings, layer_type)
    return rope.read_hf(own, r.head_dim, r.trained_context, r.settings.number(key, theta))


def _window_theta(r: Reader) -> float:
    own = _rope(r, "sliding_attention", "local_rope_theta", 1e4)
    if own != Rope(own.theta, r.head_dim):
        raise r.invalid("rope", "without scaling in the layers that have a window")
    return own.theta


def _gguf_classifier_pooling(r: Reader) -> str:
    r.settings.require("classifier.pooling_type", tuple(_POOLINGS))
    return _POOLINGS[r.settings.integer("classifier.pooling_type", 1)]


@dataclass(frozen=True)
class Config(EncoderConfig):
    norm_eps: float = setting(hf="norm_eps", default=1e-5)
    trained_context: int = setting(default=8192)
    activation: str = setting(hf="hidden_activation")
    windows: tuple[int | None, ...] = setting(
        hf=Key("local_attention", _windows, also=("layer_types",)),
        gguf=Key(_SPAN_KEY, _windows, _window_keys),
    )
    rope: Rope = setting(
        hf=Key("rope_parameters", lambda r: _rope(r, "full_attention", "global_rope_theta", 1.6e5))
    )
    window_theta: float = setting(
        hf=Key("local_rope_theta", _window_theta), gguf="rope.freq_base_swa", default=1e4
    )
    classifier_pooling: str = setting(
        hf="classifier_pooling",
        gguf=Key(
            "classifier.pooling_type",
            _gguf_classifier_pooling,
            lambda c: 1 if c.classifier_pooling == "mean" else 2,
        ),
        default="cls",
        choices={name: name for name in _POOLINGS.values()},
    )
    pooling: str = setting(default=lambda r: r.classifier_pooling if r.reranks else "mean")
    pooler_activation: str = setting(
        hf="classifier_activation",
        gguf="classifier.activation",
        default="gelu",
        choices=ACTIVATIONS,
    )

    fixed = Fixed(hf={"position_embedding_type": ("absolute", "sans_pos")})  # which nothing reads


_QKV = Fused(decoder.qkv_rows)
_GATE_UP = Fused(lambda c: {"gate": c.intermediate_size, "up": c.intermediate_size})

TENSORS = (
    TensorRow("embedding", "embeddings.tok_embeddings", "token_embd"),
    TensorRow("embedding_norm", "embeddings.norm", "token_embd_norm"),
    TensorRow("final_norm", "final_norm", "output_norm"),
    TensorRow("pooler", "head.dense", "cls", quantized=False),
    TensorRow("pooler_norm", "head.norm", "cls.norm"),
    TensorRow("classifier", "classifier", "cls.output", quantized=False),
    *pooling.DENSE_ROWS,
    *in_layers(
        TensorRow("attention_norm", "attn_norm", "attn_norm"),
        TensorRow("qkv", "attn.Wqkv", "attn_qkv", _QKV, _QKV),
        TensorRow("attention_output", "attn.Wo", "attn_output"),
        TensorRow("mlp_norm", "mlp_norm", "ffn_norm"),
        TensorRow("gate_up", "mlp.Wi", "ffn_up", _GATE_UP, _GATE_UP),
        TensorRow("down", "mlp.Wo", "ffn_down"),
        hf="layers",
    ),
)


def states(g: Graph, w: Weights, c: Config) -> dict[str, Value]:
    encoder.require_pooler(w, c)
    x = encoder.embeddings(g, w, c)
    for index, layer in enumerate(w.layers(c.num_layers)):
        normed = layer_norm(g, x, layer, "attention_norm", c) if index else x
        span = c.window(index)
        own = Rope(c.window_theta, c.head_dim) if span else c.rope
        x = x + encoder.attention(g, normed, layer, c, span=span, rope=own)
        x = x + gated_mlp(g, layer_norm(g, x, layer, "mlp_norm", c), layer, c)
    return pooling.outputs(layer_norm(g, x, w, "final_norm", c), w, c)


FAMILY = Family(
    "modernbert",
    gguf="modern-bert",
    config=Config,
    tensors=TENSORS,
    forward=states,
    hf_prefixes={"model.": ""},
    ignored=r"^decoder\.",  # the head of pretraining
    for_llama_cpp=pooling.without_spare,
)
