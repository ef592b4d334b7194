"""MPNet: RoBERTa, with a learned bias by distance that all the layers add to their scores."""

from dataclasses import dataclass, replace

from treadle.architectures.families import bert, xlm_roberta
from treadle.architectures.hparams import Fixed
from treadle.architectures.tensor_rows import TensorRow, in_layers
from treadle.graph import Graph, Value
from treadle.weights import Tensor, Weights

_BUCKETS = 32  # half for keys before the query, and half for those after
_REACH = 128  # all distances from here on share a bucket


@dataclass(frozen=True)
class Config(xlm_roberta.Config):
    fixed = Fixed(hf={"relative_attention_num_buckets": (_BUCKETS,)})

    def llama_cpp_ignores(self) -> dict[str, bool]:
        return {}  # it has no such architecture, and says so


TENSORS = (
    *xlm_roberta.TENSORS,
    TensorRow("distance_bias", "encoder.relative_attention_bias", "attn_rel_b", quantized=False),
    *in_layers(
        TensorRow("query", "attention.attn.q", "attn_q"),
        TensorRow("key", "attention.attn.k", "attn_k"),
        TensorRow("value", "attention.attn.v", "attn_v"),
        TensorRow("attention_output", "attention.attn.o", "attn_output"),
        TensorRow("attention_norm", "attention.LayerNorm", "attn_output_norm"),
        hf="encoder.layer",
    ),
)


def _bucket(distance: int) -> int:
    """One for each distance under 8, and then two for each doubling."""
    size = abs(distance)
    own = size if size < 8 else min(7 + (size * size // 64).bit_length(), 15)
    return own + 16 * (distance > 0)


def states(g: Graph, w: Weights, c: Config) -> dict[str, Value]:
    by_bucket = w.take("distance_bias", _BUCKETS, c.num_heads).floats()
    by_distance = by_bucket[list(map(_bucket, range(-_REACH, _REACH + 1)))]
    return bert.states(g, w, c, Tensor.of(by_distance.T, "distance_bias"))


FAMILY = replace(
    bert.FAMILY,
    name="mpnet",
    gguf="mpnet",
    config=Config,
    tensors=TENSORS,
    forward=states,
    hf_prefixes={"mpnet.": ""},
)
