"""Multi-head latent attention, with its projections absorbed so that no history is expanded."""

from treadle.architectures.blocks import linear
from treadle.config import Latent, ModelConfig
from treadle.errors import ModelError
from treadle.graph import Graph, Value
from treadle.weights import Weights


def latent_attention(g: Graph, x: Value, w: Weights, c: ModelConfig) -> Value:
    """The cache holds a token's latent and its rotated key, once for all the heads.

    Head N's key would be the latent times `heads.N.key_up`, so its query meets that matrix instead.
    Likewise `heads.N.value_up` is applied to the weighted sum of latents, not to each of them.
    """
    m = c.latent
    if m is None:
        raise ModelError(f"the config of this {c.architecture} model describes no latent")
    heads, turning, still = c.num_heads, c.rope.dims, c.head_dim - c.rope.dims
    query, query_turning = g.split(_query(g, x, w, c, m), (still, turning), heads)
    key_up = [w.take(f"heads.{head}.key_up", m.kv_rank, still) for head in range(heads)]
    query = g.join((g.head_linear(query, key_up), g.rope(query_turning, c.rope, turning)), heads)

    latent, key = g.split(linear(g, x, w, "latent", m.kv_rank + turning), (m.kv_rank, turning))
    latent = g.rms_norm(latent, w.take("latent_norm", m.kv_rank), m.norm_eps)
    cached = g.join((latent, g.rope(key, c.rope, turning)))

    mixed = g.latent_attention(query, cached, m.kv_rank, m.sharpness * c.head_dim**-0.5)
    value_up = [w.take(f"heads.{head}.value_up", m.value_dim, m.kv_rank) for head in range(heads)]
    return linear(g, g.head_linear(mixed, value_up), w, "attention_output", x.width)


def _query(g: Graph, x: Value, w: Weights, c: ModelConfig, m: Latent) -> Value:
    if m.query_rank is None:
        return linear(g, x, w, "query", c.num_heads * c.head_dim)
    narrow = linear(g, x, w, "query_down", m.query_rank)
    narrow = g.rms_norm(narrow, w.take("query_down_norm", m.query_rank), m.norm_eps)
    return linear(g, narrow, w, "query_up", c.num_heads * c.head_dim)
