"""Multi-token prediction: one more layer, which guesses the token after next. Its ops and tensors.

For each token it takes the model's hidden state, after the final norm, and the embedding of the
token that follows. It shares the model's embedding and head, and is numbered after its layers.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from treadle.architectures.blocks import embed, head, linear, rms_norm
from treadle.architectures.tensor_rows import TensorRow, in_layers
from treadle.config import ModelConfig
from treadle.graph import LOGITS, Graph, Trace, Value
from treadle.graph.prediction import HIDDEN_STATES, NEXT_STATES
from treadle.weights import Weights


class Predictor(NamedTuple):
    """A family's prediction layer."""

    layer: Callable[[Graph, Value, Weights, Any, int], Value]  # as for `blocks.decoder`
    # How Hugging Face's names of its tensors begin, if not as a further layer's. A pattern.
    hf_prefix: str | None = None


TENSORS = in_layers(
    TensorRow("embedding_norm", "enorm", "nextn.enorm"),
    TensorRow("hidden_norm", "hnorm", "nextn.hnorm"),
    TensorRow("combine", "eh_proj", "nextn.eh_proj"),
    TensorRow("head_norm", "shared_head.norm", "nextn.shared_head_norm"),
)
# Some files repeat the model's embedding and head in the layer.
COPIES = r"\.(embed_tokens|shared_head[._]head)\."


def record(predictor: Predictor, w: Weights, c: ModelConfig) -> Trace:
    """The layer's trace. Its token at each position is the one that follows it in the sequence."""
    g, own = Graph(), w.scope(f"layers.{c.num_layers}")
    following = rms_norm(g, embed(g, w, c), own, "embedding_norm", c)
    hidden = rms_norm(g, g.input(c.hidden_size, HIDDEN_STATES), own, "hidden_norm", c)
    x = linear(g, g.join((following, hidden)), own, "combine", c.hidden_size)
    x = predictor.layer(g, x, own, c, c.num_layers)
    scope, name = (own, "head_norm") if "head_norm" in own else (w, "final_norm")
    x = rms_norm(g, x, scope, name, c)
    return g.finish({LOGITS: head(g, x, w, c), NEXT_STATES: x})
