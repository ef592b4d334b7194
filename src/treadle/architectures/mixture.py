"""A mixture of experts: a router, the SwiGLU experts that it chooses, and a shared one."""

from treadle.architectures.blocks import gated_mlp, linear
from treadle.config import ModelConfig
from treadle.errors import ModelError
from treadle.graph import Expert, Graph, Value
from treadle.weights import Weights


def mixture_of_experts(g: Graph, x: Value, w: Weights, c: ModelConfig) -> Value:
    """Takes `router` and, for each expert N, `experts.N.gate`, `experts.N.up`, `experts.N.down`.

    `choice_bias` shifts the scores for choosing only. The shared expert is `shared.gate`,
    `shared.up` and `shared.down`, times the sigmoid of `shared_gate` where the checkpoint has it.
    """
    e = c.experts
    if e is None:
        raise ModelError(f"the config of this {c.architecture} model describes no experts")
    bias = w.take("choice_bias", e.count) if "choice_bias" in w else None
    routes = g.route(linear(g, x, w, "router", e.count), e.routing, bias)
    experts = [
        Expert(
            w.take(f"experts.{index}.gate", e.size, x.width),
            w.take(f"experts.{index}.up", e.size, x.width),
            w.take(f"experts.{index}.down", x.width, e.size),
        )
        for index in range(e.count)
    ]
    routed = g.experts(x, routes, experts)
    return routed + _shared_expert(g, x, w, c, e.shared_size) if e.shared_size else routed


def mlp_or_experts(g: Graph, x: Value, w: Weights, c: ModelConfig, layer: int) -> Value:
    if c.experts is None or layer in c.experts.dense_layers:
        return gated_mlp(g, x, w, c)
    return mixture_of_experts(g, x, w, c)


def _shared_expert(g: Graph, x: Value, w: Weights, c: ModelConfig, size: int) -> Value:
    shared = gated_mlp(g, x, w.scope("shared"), c, size)
    if "shared_gate" in w:
        return g.gate(linear(g, x, w, "shared_gate", 1), shared, "sigmoid")
    return shared
