"""One file for each model family. A family is a function that records its ops on a graph."""

from collections.abc import Callable, Mapping

from treadle.architectures import llama
from treadle.config import ModelConfig
from treadle.graph import Graph, Trace, Value
from treadle.weights import Tensor, Weights

_FAMILIES: dict[str, Callable[[Graph, Weights, ModelConfig], Value]] = {"llama": llama.logits}


def trace(config: ModelConfig, tensors: Mapping[str, Tensor]) -> Trace:
    """Records the model. A missing, unused or misshapen tensor is an error."""
    graph, weights = Graph(), Weights(tensors)
    logits = _FAMILIES[config.architecture](graph, weights, config)
    weights.check_all_taken()
    return graph.finish(logits)
