"""Ministral 3 and Devstral 2: Mistral whose queries grow with the logarithm of their position."""

from dataclasses import dataclass

from treadle.architectures.blocks import embed, gated_mlp, head, rms_norm, self_attention
from treadle.architectures.decoder import Reader, sliding_windows
from treadle.architectures.families import llama
from treadle.architectures.family import Family
from treadle.architectures.hparams import Key, setting
from treadle.checkpoints import rope
from treadle.checkpoints.rope import ORIGINAL_CONTEXT
from treadle.checkpoints.settings import Settings
from treadle.config import Rope
from treadle.graph import Graph, Value
from treadle.weights import Weights

_GROWTH_KEY = "llama_4_scaling_beta"
_MULTIPLIER_KEY = "rope.scaling.yarn_log_multiplier"


def _hf_rope(r: Reader) -> Rope:
    """Two keys among the RoPE parameters do not concern RoPE."""
    own = {**rope.hf_scaling(r.settings).values}
    if not own and "rope_theta" not in r.settings:
        raise r.settings.invalid("rope_parameters", "an object")
    for key in (_GROWTH_KEY, "max_position_embeddings"):
        own.pop(key, None)
    config = r.settings.updated({"rope_parameters": own, "rope_scaling": None})
    return rope.read_hf(config, r.head_dim, r.trained_context)


def _gguf_rope(r: Reader) -> Rope:
    """llama.cpp's multiplier is `mscale_all_dim`, and it takes `mscale` to be 1."""
    r.settings.require("rope.scaling.mscale", (1,))  # which only Ollama's files state
    multiplier = r.settings.number(_MULTIPLIER_KEY, 0, zero=True)
    yarn = {"mscale": 1.0, "mscale_all_dim": multiplier} if multiplier else {}
    return rope.read_gguf(r.settings, r.tensors, r.head_dim, r.trained_context, **yarn)


def _hf_growth(r: Reader) -> float:
    return rope.hf_scaling(r.settings).number(_GROWTH_KEY, 0, zero=True)


def _hf_period(r: Reader) -> int:
    return rope.hf_scaling(r.settings).integer(ORIGINAL_CONTEXT, r.trained_context)


@dataclass(frozen=True)
class Config(llama.Config):
    num_kv_heads: int = setting(default=8)
    head_dim: int = setting(default=128)
    norm_eps: float = setting(default=1e-5)
    trained_context: int = setting(default=262_144)
    rope: Rope = setting(
        hf=Key("rope_parameters", _hf_rope),
        gguf=Key(_MULTIPLIER_KEY, _gguf_rope, lambda c: rope.gguf_keys(c.rope, c.rope_tensors)),
    )
    windows: tuple[int | None, ...] = sliding_windows()
    # Queries are multiplied by 1 + query_growth * ln(1 + position // query_period).
    query_growth: float = setting(
        hf=Key(_GROWTH_KEY, _hf_growth), gguf="attention.temperature_scale", default=0.0, least=0
    )
    query_period: int = setting(
        hf=Key(ORIGINAL_CONTEXT, _hf_period),
        gguf="rope.scaling.original_context_length",
        default=lambda r: r.trained_context,
    )


def logits(g: Graph, w: Weights, c: Config) -> Value:
    x = embed(g, w, c)
    scale = g.position_scale(c.query_growth, c.query_period) if c.query_growth else None
    for index, layer in enumerate(w.layers(c.num_layers)):
        normed = rms_norm(g, x, layer, "attention_norm", c)
        x = x + self_attention(g, normed, layer, c, window=c.window(index), query_scale=scale)
        x = x + gated_mlp(g, rms_norm(g, x, layer, "mlp_norm", c), layer, c)
    return head(g, rms_norm(g, x, w, "final_norm", c), w, c)


def _from_ollama(keys: Settings) -> dict[str, object]:
    """Its first converter kept the queries' growth, and dropped the YaRN that goes with it."""
    if "rope.scaling_beta" not in keys or "rope.scaling.factor" in keys:
        return {}
    factor = keys.integer("context_length") / keys.integer("rope.scaling.original_context_length")
    return {"rope.scaling.type": "yarn", "rope.scaling.factor": factor, _MULTIPLIER_KEY: 1.0}


FAMILY = Family(
    "ministral3",
    gguf="mistral3",
    config=Config,
    tensors=llama.TENSORS,
    forward=logits,
    from_ollama=_from_ollama,
)
