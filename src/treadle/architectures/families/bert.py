"""BERT: learned positions, and a layer norm after each sum. It embeds or, with a head, reranks."""

from dataclasses import dataclass

from treadle.architectures import encoder, pooling
from treadle.architectures.blocks import layer_norm, mlp
from treadle.architectures.encoder import EncoderConfig
from treadle.architectures.family import Family
from treadle.architectures.tensor_rows import Parameter, TensorRow, in_layers
from treadle.graph import Graph, Value
from treadle.weights import Tensor, Weights


@dataclass(frozen=True)
class Config(EncoderConfig):
    def llama_cpp_ignores(self) -> dict[str, bool]:
        return super().llama_cpp_ignores() | {"activation": not self.activation.startswith("gelu")}


def _norm(name: str, module: str, gguf: str) -> tuple[TensorRow, TensorRow]:
    """The first checkpoints call a norm's weight gamma, and its bias beta."""
    hf = f"{module}.LayerNorm"
    return (
        TensorRow(name, (hf, Parameter(f"{hf}.gamma")), gguf),
        TensorRow(f"{name}.bias", Parameter(f"{hf}.beta")),
    )


POSITIONS = TensorRow(
    "position_embedding", "embeddings.position_embeddings", "position_embd", quantized=False
)
TENSORS = (
    TensorRow("embedding", "embeddings.word_embeddings", "token_embd"),
    POSITIONS,
    TensorRow("token_types", "embeddings.token_type_embeddings", "token_types", quantized=False),
    *_norm("embedding_norm", "embeddings", "token_embd_norm"),
    TensorRow("pooler", ("pooler.dense", "classifier.dense"), "cls", quantized=False),
    TensorRow("classifier", ("classifier", "classifier.out_proj"), "cls.output", quantized=False),
    *pooling.DENSE_ROWS,
    *in_layers(
        TensorRow("query", "attention.self.query", "attn_q"),
        TensorRow("key", "attention.self.key", "attn_k"),
        TensorRow("value", "attention.self.value", "attn_v"),
        TensorRow("attention_output", "attention.output.dense", "attn_output"),
        *_norm("attention_norm", "attention.output", "attn_output_norm"),
        TensorRow("up", "intermediate.dense", "ffn_up"),
        TensorRow("down", "output.dense", "ffn_down"),
        *_norm("mlp_norm", "output", "layer_output_norm"),
        hf="encoder.layer",
    ),
)
# Buffers, and the heads of pretraining.
IGNORED = r"\.(position|token_type)_ids$|^(cls\.(predictions|seq_relationship)|lm_head)\."


def states(g: Graph, w: Weights, c: Config, bias: Tensor | None = None) -> dict[str, Value]:
    encoder.require_pooler(w, c)
    x = encoder.embeddings(g, w, c)
    for layer in w.layers(c.num_layers):
        x = x + encoder.attention(g, x, layer, c, distance_bias=bias)
        x = layer_norm(g, x, layer, "attention_norm", c)
        x = layer_norm(g, x + mlp(g, x, layer, c), layer, "mlp_norm", c)
    return pooling.outputs(x, w, c)


FAMILY = Family(
    "bert",
    gguf="bert",
    config=Config,
    tensors=TENSORS,
    forward=states,
    hf_prefixes={"bert.": ""},
    ignored=IGNORED,
    for_llama_cpp=pooling.without_spare,
)
