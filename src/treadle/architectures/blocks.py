"""The parts that model families share. Each takes its tensors from `w` by our names for them."""

from collections.abc import Callable

from treadle.config import ModelConfig, Rope
from treadle.errors import ModelError
from treadle.graph import Alibi, Graph, KvCache, Projection, Value
from treadle.weights import Tensor, Weights

NormBlock = Callable[[Graph, Value, Weights, str, ModelConfig, int | None], Value]
Sublayer = Callable[[Graph, Value, Weights, ModelConfig], Value]
Layer = Callable[[Graph, Value, Weights, ModelConfig, int], Value]


def decoder(g: Graph, w: Weights, c: ModelConfig, layer: Layer) -> Value:
    """The usual frame: the embedding, each layer with its index, an RMS norm and the head."""
    x = embed(g, w, c)
    for index, scope in enumerate(w.layers(c.num_layers)):
        x = layer(g, x, scope, c, index)
    return head(g, rms_norm(g, x, w, "final_norm", c), w, c)


def embed(g: Graph, w: Weights, c: ModelConfig) -> Value:
    """Each token's row of the embedding."""
    return g.embed(w.take("embedding", c.vocab_size, c.hidden_size))


def head(g: Graph, x: Value, w: Weights, c: ModelConfig) -> Value:
    """The logits. A head that is tied to the embedding may still have a bias of its own."""
    matrix = w.take("embedding" if c.tied_head else "head", c.vocab_size, x.width)
    return g.linear(x, Projection(matrix, _bias(w, "head", c.vocab_size)))


def soft_capped(g: Graph, x: Value, cap: float) -> Value:
    """`x`, bent smoothly to stay within ±`cap`. A cap of zero is none."""
    return g.activation(x / cap, "tanh") * cap if cap else x


def linear(g: Graph, x: Value, w: Weights, name: str, width: int) -> Value:
    """A product with the named matrix, plus its bias if the checkpoint has one."""
    return g.linear(x, Projection(w.take(name, width, x.width), _bias(w, name, width)))


def rms_norm(
    g: Graph, x: Value, w: Weights, name: str, c: ModelConfig, width: int | None = None
) -> Value:
    """The RMS norm of the whole row, or of each run of `width` features."""
    return g.rms_norm(x, w.take(name, width or x.width), c.norm_eps)


def layer_norm(
    g: Graph, x: Value, w: Weights, name: str, c: ModelConfig, width: int | None = None
) -> Value:
    """The layer norm of the whole row, or of each run of `width` features."""
    width = width or x.width
    return g.layer_norm(x, w.take(name, width), _bias(w, name, width), c.norm_eps)


def self_attention(
    g: Graph,
    x: Value,
    w: Weights,
    c: ModelConfig,
    *,
    head_norm: NormBlock | None = None,
    rotary: bool = True,
    scale: float | None = None,
    window: int | None = None,
    alibi: Alibi | None = None,
    rope: Rope | None = None,
    head_dim: int | None = None,
    cache: KvCache | None = None,
    query_scale: Value | None = None,
    soft_cap: float | None = None,
    sinks: Tensor | None = None,
    lookahead: bool = False,
) -> Value:
    """Grouped-query attention. `head_norm` is applied to each query and key before it rotates.

    `rope` and `head_dim` default to the config's. A `cache` sets the KV heads, their size and the
    window. Layers may share one: the first stores into it, and the later have no key or value.
    `query_scale` multiplies each token's queries. The last three are as in `Graph.attend`.
    """
    if cache is None:
        cache = KvCache(c.num_kv_heads, head_dim or c.head_dim, window or None)
    elif head_dim not in (None, cache.head_dim) or window not in (None, cache.window):
        raise ModelError(f"head_dim={head_dim} and window={window} do not agree with {cache}")
    size, stores = cache.head_dim, not g.has_stored(cache)
    heads = {"query": linear(g, x, w, "query", c.num_heads * size)}
    if stores:
        heads["key"] = linear(g, x, w, "key", cache.kv_heads * size)
        value = linear(g, x, w, "value", cache.kv_heads * size)
    if head_norm:
        heads = {name: head_norm(g, y, w, f"{name}_norm", c, size) for name, y in heads.items()}
    if query_scale:
        heads["query"] = heads["query"] * query_scale
    if rotary:
        heads = {name: g.rope(y, rope or c.rope, size) for name, y in heads.items()}
    if stores:
        g.store(cache, heads["key"], value)
    mixed = g.attend(
        heads["query"],
        cache,
        scale=scale,
        alibi=alibi,
        soft_cap=soft_cap,
        sinks=sinks,
        lookahead=lookahead,
    )
    return linear(g, mixed, w, "attention_output", x.width)


def gated_mlp(g: Graph, x: Value, w: Weights, c: ModelConfig, width: int | None = None) -> Value:
    """down(activation(gate(x)) * up(x)), with `width` hidden features or else the config's."""
    gate = linear(g, x, w, "gate", width or c.intermediate_size)
    up = linear(g, x, w, "up", width or c.intermediate_size)
    return linear(g, g.gate(gate, up, c.block.activation), w, "down", x.width)


def mlp(g: Graph, x: Value, w: Weights, c: ModelConfig) -> Value:
    """down(activation(up(x)))."""
    hidden = g.activation(linear(g, x, w, "up", c.intermediate_size), c.block.activation)
    if "activation_factors" in w:  # AWQ's, which a 4-bit matrix cannot absorb
        hidden = hidden * w.take("activation_factors", hidden.width)
    return linear(g, hidden, w, "down", x.width)


def gpt_layer(g: Graph, x: Value, w: Weights, c: ModelConfig, attention: Sublayer) -> Value:
    """Attention and a plain MLP behind layer norms, in turn or side by side as `c.block` says."""
    normed = layer_norm(g, x, w, "attention_norm", c)
    attended = x + attention(g, normed, w, c)
    if not c.block.shared_norm:
        normed = layer_norm(g, x if c.block.parallel else attended, w, "mlp_norm", c)
    return attended + mlp(g, normed, w, c)


def _bias(w: Weights, name: str, width: int) -> Tensor | None:
    return w.take(f"{name}.bias", width) if f"{name}.bias" in w else None
