"""Adds OLMo 2 to Treadle from outside the package.

    python examples/custom_architecture.py allenai/OLMo-2-0425-1B "The capital of France is"

OLMo 2 is a Llama whose norms come after attention and the MLP, and not before. It also normalises
its queries and keys, over all the heads together. Treadle also has it built in, and this
registration takes that one's place.
"""

import sys

import treadle
from treadle.architectures.blocks import embed, gated_mlp, head, linear, rms_norm
from treadle.config import ModelConfig
from treadle.graph import Graph, Value
from treadle.weights import Weights


def attention(g: Graph, x: Value, w: Weights, c: ModelConfig) -> Value:
    query = linear(g, x, w, "query", c.num_heads * c.head_dim)
    key = linear(g, x, w, "key", c.num_kv_heads * c.head_dim)
    value = linear(g, x, w, "value", c.num_kv_heads * c.head_dim)
    query = g.rope(rms_norm(g, query, w, "query_norm", c), c.rope, c.head_dim)
    key = g.rope(rms_norm(g, key, w, "key_norm", c), c.rope, c.head_dim)
    # The paged cache, batching and masking are all inside this one op.
    mixed = g.attention(query, key, value, c.head_dim)
    return linear(g, mixed, w, "attention_output", c.hidden_size)


def layer(g: Graph, x: Value, w: Weights, c: ModelConfig) -> Value:
    x = x + rms_norm(g, attention(g, x, w, c), w, "after_attention", c)
    return x + rms_norm(g, gated_mlp(g, x, w, c), w, "after_mlp", c)


def logits(g: Graph, w: Weights, c: ModelConfig) -> Value:
    """Runs once, at load, on symbolic values."""
    x = embed(g, w, c)
    for index in range(c.num_layers):
        x = layer(g, x, w.scope(f"layers.{index}"), c)
    return head(g, rms_norm(g, x, w, "final_norm", c), w, c)


treadle.register_architecture(
    "olmo2",
    logits,
    like="llama",
    tensors={  # those that Llama does not have
        "layers.{}.query_norm": "model.layers.{}.self_attn.q_norm",
        "layers.{}.key_norm": "model.layers.{}.self_attn.k_norm",
        "layers.{}.after_attention": "model.layers.{}.post_attention_layernorm",
        "layers.{}.after_mlp": "model.layers.{}.post_feedforward_layernorm",
    },
)

if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(f"usage: {sys.argv[0]} MODEL PROMPT")
    with treadle.load(sys.argv[1]) as model:
        print(model.generate(sys.argv[2], max_new_tokens=32, temperature=0).text)
