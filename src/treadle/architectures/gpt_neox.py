"""GPT-NeoX and Pythia, and Phi-1 to Phi-2, which differ only in `config.block`."""

from functools import partial

from treadle.architectures.blocks import embed, gpt_layer, head, layer_norm, self_attention
from treadle.config import ModelConfig
from treadle.graph import Graph, Value
from treadle.weights import Weights


def logits(g: Graph, w: Weights, c: ModelConfig) -> Value:
    attention = partial(self_attention, head_norm=layer_norm if c.block.head_norms else None)
    x = embed(g, w, c)
    for index in range(c.num_layers):
        x = gpt_layer(g, x, w.scope(f"layers.{index}"), c, attention)
    return head(g, layer_norm(g, x, w, "final_norm", c), w, c)
