"""EmbeddingGemma: Gemma 3 with attention in both directions, and two dense layers after pooling."""

from collections.abc import Mapping
from dataclasses import dataclass

from treadle.architectures import encoder, pooling
from treadle.architectures.blocks import rms_norm
from treadle.architectures.encoder import BidirectionalConfig
from treadle.architectures.families import gemma3
from treadle.architectures.family import Family
from treadle.architectures.hparams import Fixed, Key, setting
from treadle.architectures.tensor_rows import LESS_ONE, TensorRow
from treadle.checkpoints.sentence_modules import DENSE_NAMES
from treadle.checkpoints.settings import Settings
from treadle.graph import Graph, Value
from treadle.weights import Weights


def _dense_keys(c: "Config") -> dict[str, int]:
    """llama.cpp takes the sizes of the dense layers from keys, and not from their tensors."""
    return {
        f"{name}_feat_{side}": size
        for name in DENSE_NAMES
        for side, size in zip(("out", "in"), c.head_shapes.get(name, ()), strict=False)
    }


@dataclass(frozen=True)
class Config(BidirectionalConfig, gemma3.Config):
    head_shapes: Mapping[str, tuple[int, ...]] = setting(
        gguf=Key("dense_2_feat_in", lambda r: r.default("head_shapes"), _dense_keys)
    )

    fixed = Fixed(hf={"use_bidirectional_attention": (True,)})

    def llama_cpp_ignores(self) -> dict[str, bool]:
        """It runs dense layers that are only matrices, and that end at the model's own width."""
        widths = [self.head_shapes[name][0] for name in DENSE_NAMES if name in self.head_shapes]
        runs_dense = (
            widths[-1:] in ([], [self.hidden_size])
            and set(self.dense_activations.split(",")) <= {"", "identity"}
            and not any(f"{name}.bias" in self.head_shapes for name in DENSE_NAMES)
        )
        return super().llama_cpp_ignores() | {"dense layers": not runs_dense}


def attention(g: Graph, x: Value, w: Weights, c: Config, index: int) -> Value:
    span, rope, scale = c.window(index), c.layer_rope(index), c.query_scalar**-0.5
    return encoder.attention(g, x, w, c, span=span, rope=rope, head_norm=rms_norm, scale=scale)


def states(g: Graph, w: Weights, c: Config) -> dict[str, Value]:
    x = gemma3.layers(g, w, c, attention)
    return pooling.outputs(rms_norm(g, x, w, "final_norm", c), w, c)


def _from_ollama(keys: Settings) -> dict[str, object]:
    """Under Gemma 3's architecture it has Gemma 3's defaults, and no say in its causality."""
    if keys.prefix != f"{gemma3.FAMILY.gguf}.":
        return {}
    base = keys.get("rope.freq_base", 1e6)
    return gemma3.from_ollama(keys) | {"attention.causal": None, "rope.freq_base": base}


TENSORS = (
    *gemma3.TENSORS,
    TensorRow("final_norm", "model.norm", ("output_norm", "norm"), hf_as=LESS_ONE),
    *(row._replace(gguf=(row.name, f"dense.{i}")) for i, row in enumerate(pooling.DENSE_ROWS)),
)

FAMILY = Family(
    "gemma3_embedding",
    gguf="gemma-embedding",
    config=Config,
    tensors=TENSORS,
    forward=states,
    hf_prefixes=pooling.BARE_DECODER,
    from_ollama=_from_ollama,
    ignored=pooling.DECODER_HEAD,
    for_llama_cpp=gemma3.FAMILY.for_llama_cpp,
)
