"""Falcon, with rotary positions or ALiBi."""

from functools import partial

from treadle.architectures.blocks import embed, gpt_layer, head, layer_norm, self_attention
from treadle.config import ModelConfig
from treadle.graph import Alibi, Graph, Value
from treadle.weights import Weights


def slopes(heads: int) -> tuple[float, ...]:
    """From 1 down to 2 ** -8. Heads beyond a power of two fall between the first ones."""
    whole = 1 << heads.bit_length() - 1
    steps = [i + 1.0 for i in range(whole)] + [i + 0.5 for i in range(heads - whole)]
    return tuple(2 ** (-8 * step / whole) for step in steps)


def logits(g: Graph, w: Weights, c: ModelConfig) -> Value:
    alibi = Alibi(slopes(c.num_heads), c.head_dim**-0.5) if c.block.alibi else None
    attention = partial(self_attention, rotary=alibi is None, alibi=alibi)
    x = embed(g, w, c)
    for index in range(c.num_layers):
        x = gpt_layer(g, x, w.scope(f"layers.{index}"), c, attention)
    return head(g, layer_norm(g, x, w, "final_norm", c), w, c)
