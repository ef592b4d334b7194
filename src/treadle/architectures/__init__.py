"""One file for each model family. A family is a function that records its ops on a graph."""

from collections.abc import Callable, Mapping
from importlib import import_module

from treadle.config import ModelConfig
from treadle.errors import ModelError
from treadle.graph import Graph, Trace, Value
from treadle.weights import Tensor, Weights

Architecture = Callable[[Graph, Weights, ModelConfig], Value]

# The module whose `logits` runs each family. Those that differ only in their data share one.
_MODULES = {
    **dict.fromkeys(("llama", "mistral", "qwen2", "phi3"), "llama"),
    **{name: name for name in ("qwen3", "falcon", "gpt2", "mixtral", "qwen3_moe")},
    **dict.fromkeys(("gpt_neox", "phi"), "gpt_neox"),
    **dict.fromkeys(("deepseek_v2", "deepseek_v3"), "deepseek"),
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe"), "qwen3_5"),
}
_REGISTERED: dict[str, Architecture] = {}


def register(name: str, logits: Architecture) -> None:
    _REGISTERED[name] = logits


def trace(config: ModelConfig, tensors: Mapping[str, Tensor]) -> Trace:
    """Records the model. A missing, unused or misshapen tensor is an error."""
    graph, weights = Graph(), Weights(tensors)
    name = config.architecture
    record = _REGISTERED.get(name) or import_module(f"{__name__}.{_MODULES[name]}").logits
    logits = record(graph, weights, config)
    if not isinstance(logits, Value) or logits.width != config.vocab_size:
        raise ModelError(
            f"architecture {name!r} must return a value with {config.vocab_size} logits a row, "
            f"not {logits!r}"
        )
    weights.check_all_taken()
    return graph.finish(logits)
