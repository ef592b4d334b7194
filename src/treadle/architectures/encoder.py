"""The parts that text encoders share. Their tokens see both ways, so they keep no cache."""

from dataclasses import dataclass

from treadle.architectures.blocks import NormBlock, embed, layer_norm, linear
from treadle.architectures.decoder import ACTIVATIONS, Reader
from treadle.architectures.hparams import Fixed, Key, setting
from treadle.architectures.pooling import SEGMENT, PoolingConfig
from treadle.architectures.tensor_rows import Transform
from treadle.config import Block, ModelConfig, Rope
from treadle.errors import ModelError
from treadle.graph import Graph, Value
from treadle.weights import Tensor, Weights


@dataclass(frozen=True)
class BidirectionalConfig(PoolingConfig):
    """Its `windows` are whole spans: a token sees half of one on each side."""

    is_causal: bool = setting(
        gguf="attention.causal", default=False, check=lambda r, on: "false" if on else None
    )

    llama_cpp_slides = True
    fixed = Fixed(hf={"is_causal": (False,), "is_decoder": (False,)})


def _token_types(r: Reader) -> int:
    return next(iter(r.tensors["token_types"].shape), 0) if "token_types" in r.tensors else 0


@dataclass(frozen=True)
class EncoderConfig(BidirectionalConfig):
    """The settings of BERT and its descendants."""

    norm_eps: float = setting(
        hf="layer_norm_eps", gguf="attention.layer_norm_epsilon", default=1e-12
    )
    trained_context: int = setting(default=512)
    activation: str = setting(
        hf="hidden_act", gguf="hidden_activation", default="gelu", choices=ACTIVATIONS
    )
    block: Block = setting(default=lambda r: Block(activation=r.activation))
    token_types: int = setting(default=_token_types)

    fixed = Fixed(hf={"position_embedding_type": ("absolute",)})

    def llama_cpp_ignores(self) -> dict[str, bool]:
        return super().llama_cpp_ignores() | {"token types": self.reranks and self.token_types > 1}


class AfterPadding(Transform):
    """A table of positions whose first rows are unused: counting starts after the padding's id."""

    def read(self, stored: Tensor, c: ModelConfig) -> list[Tensor]:
        rows = next(iter(stored.shape), 0)
        return [stored.rows(rows - c.trained_context, rows) if rows > c.trained_context else stored]


def positions_after_padding(r: Reader) -> int:
    """The `trained_context` of a family whose table of positions is `AfterPadding`."""
    rows, unused = r.stated("trained_context"), r.settings.integer("pad_token_id", 1, least=0) + 1
    table = r.tensors.get("position_embedding")
    if rows <= unused or (table and table.shape[:1] != (rows,)):
        raise r.invalid("trained_context", f"the number of positions stored, and over {unused}")
    return int(rows - unused)


POSITIONS_AFTER_PADDING = Key("max_position_embeddings", positions_after_padding)


def embeddings(g: Graph, w: Weights, c: EncoderConfig) -> Value:
    """The norm of the sum of each token's rows: for its id, and for any position and type."""
    x = embed(g, w, c)
    if not c.rope.dims:
        x = x + g.embed_positions(w.take("position_embedding", c.trained_context, c.hidden_size))
    if c.token_types:
        types = w.take("token_types", c.token_types, c.hidden_size).floats()
        x = x + Tensor.of(types[0])
        if c.reranks and c.token_types > 1:
            x = x + g.input(1, SEGMENT) * Tensor.of(types[1] - types[0])
    return layer_norm(g, x, w, "embedding_norm", c)


def attention(
    g: Graph,
    x: Value,
    w: Weights,
    c: ModelConfig,
    *,
    span: int | None = None,
    rope: Rope | None = None,
    head_norm: NormBlock | None = None,
    scale: float | None = None,
    distance_bias: Tensor | None = None,
) -> Value:
    """Attention in both directions: to the whole text, or to half a `span` on each side."""
    size, rope = c.head_dim, rope or c.rope
    query = linear(g, x, w, "query", c.num_heads * size)
    key, value = (linear(g, x, w, name, c.num_kv_heads * size) for name in ("key", "value"))
    if head_norm:
        query = head_norm(g, query, w, "query_norm", c, size)
        key = head_norm(g, key, w, "key_norm", c, size)
    if rope.dims:
        query, key = g.rope(query, rope, size), g.rope(key, rope, size)
    window = span and span // 2 + 1
    mixed = g.attention(
        query, key, value, size, scale=scale, window=window, causal=False, bias=distance_bias
    )
    return linear(g, mixed, w, "attention_output", x.width)


def require_pooler(w: Weights, c: PoolingConfig) -> None:
    """Refuses a reranker that has lost the layer before its classifier."""
    if c.reranks and "pooler" not in w:
        raise ModelError(
            "the reranker has no pooler before its classifier, so its scores would be wrong. "
            "llama.cpp's converter leaves BERT's out: load the original, or use `treadle convert`"
        )
