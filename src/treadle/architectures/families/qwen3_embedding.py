"""Qwen3-Embedding: Qwen3 without its head. A text's vector is its last token's state."""

from dataclasses import dataclass

from treadle.architectures import pooling
from treadle.architectures.families import qwen3
from treadle.architectures.family import Family
from treadle.architectures.hparams import setting
from treadle.architectures.pooling import PoolingConfig
from treadle.graph import Graph, Value
from treadle.weights import Weights


@dataclass(frozen=True)
class Config(PoolingConfig, qwen3.Config):
    pooling: str = setting(default="last")


def states(g: Graph, w: Weights, c: Config) -> dict[str, Value]:
    return pooling.outputs(qwen3.final_states(g, w, c), w, c)


FAMILY = Family(
    "qwen3_embedding",
    gguf="qwen3",
    config=Config,
    tensors=(*qwen3.TENSORS, *pooling.DENSE_ROWS),
    forward=states,
    claims=lambda _: False,  # Qwen3's `variant` chooses it
    hf_prefixes=pooling.BARE_DECODER,
    ignored=pooling.DECODER_HEAD,
)
