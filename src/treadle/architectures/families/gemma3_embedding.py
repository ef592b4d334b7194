"""EmbeddingGemma: Gemma 3 with attention in both directions, and two dense layers after pooling."""

from dataclasses import dataclass

from treadle.architectures import encoder, pooling
from treadle.architectures.blocks import rms_norm
from treadle.architectures.encoder import BidirectionalConfig
from treadle.architectures.families import gemma3
from treadle.architectures.family import Family
from treadle.architectures.hparams import Fixed
from treadle.graph import Graph, Value
from treadle.weights import Weights


@dataclass(frozen=True)
class Config(BidirectionalConfig, gemma3.Config):
    llama_cpp_runs_dense = True
    fixed = Fixed(hf={"use_bidirectional_attention": (True,)})


def attention(g: Graph, x: Value, w: Weights, c: Config, index: int) -> Value:
    span, rope, scale = c.window(index), c.layer_rope(index), c.query_scalar**-0.5
    return encoder.attention(g, x, w, c, span=span, rope=rope, head_norm=rms_norm, scale=scale)


def states(g: Graph, w: Weights, c: Config) -> dict[str, Value]:
    x = gemma3.layers(g, w, c, attention)
    return pooling.outputs(rms_norm(g, x, w, "final_norm", c), w, c)


FAMILY = Family(
    "gemma3_embedding",
    gguf="gemma-embedding",
    config=Config,
    tensors=(*gemma3.TENSORS, *pooling.DENSE_ROWS),
    forward=states,
    hf_prefixes=pooling.BARE_DECODER,
    ignored=pooling.DECODER_HEAD,
    for_llama_cpp=gemma3.FAMILY.for_llama_cpp,
)
