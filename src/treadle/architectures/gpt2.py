"""GPT-2."""

from functools import partial

from treadle.architectures.blocks import embed, gpt_layer, head, layer_norm, self_attention
from treadle.config import ModelConfig
from treadle.graph import Graph, Value
from treadle.weights import Weights


def logits(g: Graph, w: Weights, c: ModelConfig) -> Value:
    positions = w.take("position_embedding", c.trained_context, c.hidden_size)
    x = embed(g, w, c) + g.embed_positions(positions)
    for index in range(c.num_layers):
        scale = c.head_dim**-0.5 if c.block.scale_by_head_dim else 1.0
        if c.block.scale_by_depth:
            scale /= index + 1
        attention = partial(self_attention, rotary=False, scale=scale)
        x = gpt_layer(g, x, w.scope(f"layers.{index}"), c, attention)
    return head(g, layer_norm(g, x, w, "final_norm", c), w, c)
