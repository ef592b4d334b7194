"""A mixture of experts: its ops, settings and tensors.

A router chooses a few small MLPs for each token, and every token may meet a shared one too.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from treadle.architectures.blocks import gated_mlp, linear
from treadle.architectures.decoder import DecoderConfig, Reader
from treadle.architectures.hparams import REQUIRED, Key, setting
from treadle.architectures.tensor_rows import (
    Chained,
    Fused,
    Parameter,
    Stacked,
    TensorRow,
    Transform,
    in_layers,
)
from treadle.config import Experts, ModelConfig, Routing
from treadle.errors import ModelError
from treadle.graph import ClampedSwiglu, Expert, Graph, Value
from treadle.weights import Tensor, Weights

SOFTMAX, SIGMOID = 1, 2  # GGUF's `expert_gating_func`


def mixture_of_experts(g: Graph, x: Value, w: Weights, c: ModelConfig) -> Value:
    """Takes `router` and, for each expert N, `experts.N.gate`, `experts.N.up`, `experts.N.down`.

    `choice_bias` shifts the scores for choosing only. The shared expert is `shared.gate`,
    `shared.up` and `shared.down`, times the sigmoid of `shared_gate` where the checkpoint has it.
    """
    routed, size = run_experts(g, x, choose_experts(g, x, w, c), w, c), _described(c).shared_size
    return routed + _shared_expert(g, x, w, c, size) if size else routed


def choose_experts(
    g: Graph, x: Value, w: Weights, c: ModelConfig, *, epsilon: float = 1e-20
) -> Value:
    """Each token's routes. Takes `router`, and any `choice_bias` and `expert_scales`.

    `epsilon` is added to the sum by which the chosen weights are normalised.
    """
    e = _described(c)
    bias, scales = (_optional(w, name, e.count) for name in ("choice_bias", "expert_scales"))
    scores = linear(g, x, w, "router", e.count)
    return g.route(scores, e.routing, bias, scales=scales, epsilon=epsilon)


def run_experts(
    g: Graph,
    x: Value,
    routes: Value,
    w: Weights,
    c: ModelConfig,
    *,
    activation: ClampedSwiglu | None = None,
    gated: bool = True,
) -> Value:
    """The weighted sum of the chosen experts, with the config's activation unless one is given."""
    e = _described(c)

    def expert(w: Weights) -> Expert:
        return Expert(
            w.take("gate", e.size, x.width) if gated else None,
            w.take("up", e.size, x.width),
            w.take("down", x.width, e.size),
            _optional(w, "gate.bias", e.size) if gated else None,
            _optional(w, "up.bias", e.size),
            _optional(w, "down.bias", x.width),
        )

    experts = [expert(w.scope(f"experts.{index}")) for index in range(e.count)]
    return g.experts(x, routes, experts, activation=activation or c.block.activation)


def mlp_or_experts(g: Graph, x: Value, w: Weights, c: ModelConfig, layer: int) -> Value:
    """The mixture of experts, or a gated MLP if this layer is dense."""
    if c.experts is None or layer in c.experts.dense_layers:
        return gated_mlp(g, x, w, c)
    return mixture_of_experts(g, x, w, c)


def _described(c: ModelConfig) -> Experts:
    if c.experts is None:
        raise ModelError(f"the config of this {c.architecture} model describes no experts")
    return c.experts


def _optional(w: Weights, name: str, width: int) -> Tensor | None:
    return w.take(name, width) if name in w else None


def _shared_expert(g: Graph, x: Value, w: Weights, c: ModelConfig, size: int) -> Value:
    shared = gated_mlp(g, x, w.scope("shared"), c, size)
    if "shared_gate" in w:
        return g.gate(linear(g, x, w, "shared_gate", 1), shared, "sigmoid")
    return shared


def _gguf_sigmoid(r: Reader) -> bool:
    r.settings.require("expert_gating_func", (0, SOFTMAX, SIGMOID))
    # Some converters leave the function out, and only sigmoid routers have this bias.
    is_biased = any(name.endswith(".choice_bias") for name in r.tensors)
    return (r.settings.get("expert_gating_func") or (SIGMOID if is_biased else SOFTMAX)) == SIGMOID


def _stored_dense_layers(r: Reader) -> tuple[int, ...]:
    """The layers for which the file has an ordinary MLP."""
    return tuple(layer for layer in range(r.num_layers) if f"layers.{layer}.up" in r.tensors)


def _routing(r: Reader) -> Routing:
    """The choice is limited to the best groups only if the settings leave a group out."""
    top_k, groups, ranked_by = r.experts_per_token, r.expert_groups, 1 + r.sigmoid_router
    routing = Routing(
        top_k=top_k, sigmoid=r.sigmoid_router, normalize=r.normalize_routes, scale=r.route_scale
    )
    if groups <= 1:
        return routing
    size = r.expert_count // groups
    if size * groups != r.expert_count or size < ranked_by:
        wanted = f"a number of equal groups of {ranked_by} or more in {r.expert_count} experts"
        raise r.invalid("expert_groups", wanted)
    if r.top_groups > groups:
        raise r.invalid("top_groups", f"at most {groups}")
    if r.top_groups * size < top_k:
        raise r.invalid("top_groups", f"enough groups of {size} to choose {top_k} experts from")
    if r.top_groups == groups:
        return routing
    return replace(routing, groups=groups, top_groups=r.top_groups, ranked_by=ranked_by)


def _experts(r: Reader) -> Experts | None:
    if not r.expert_count:
        return None
    for name in ("experts_per_token", "expert_size"):
        if not getattr(r, name):
            raise r.invalid(name, "positive in a model with experts")
    return Experts(
        count=r.expert_count,
        size=r.expert_size,
        routing=_routing(r),
        shared_size=r.shared_size,
        dense_layers=r.dense_layers,
    )


def _if_grouped(c: ModelConfig, value: int) -> int | None:
    return value if c.experts and c.experts.routing.groups > 1 else None


@dataclass(frozen=True)
class OptionalMixtureConfig(DecoderConfig):
    """The settings from which `config.experts` is made. That is None if the count is zero."""

    expert_count: int = setting(
        hf=("num_experts", "num_local_experts", "n_routed_experts"),
        gguf="expert_count",
        default=0,
        least=0,
    )
    experts_per_token: int = setting(
        hf="num_experts_per_tok",
        gguf=Key("expert_used_count", write=lambda c: c.experts and c.experts_per_token),
        default=0,
        least=0,
        check=lambda r, used: f"at most {r.expert_count}" if used > r.expert_count > 0 else None,
    )
    expert_size: int = setting(
        hf="moe_intermediate_size",
        gguf=Key("expert_feed_forward_length", write=lambda c: c.experts and c.expert_size),
        default=0,
        gguf_default=lambda r: r.intermediate_size,
        least=0,
    )
    shared_size: int = setting(
        gguf=Key("expert_shared_feed_forward_length", write=lambda c: c.shared_size or None),
        default=0,
        gguf_default=lambda r: (
            r.expert_size * r.settings.integer("expert_shared_count", 0, least=0)
        ),
        least=0,
    )
    dense_layers: tuple[int, ...] = setting(default=(), gguf_default=_stored_dense_layers)
    sigmoid_router: bool = setting(
        gguf=Key(
            "expert_gating_func", _gguf_sigmoid, lambda c: SIGMOID if c.sigmoid_router else SOFTMAX
        ),
        default=False,
    )
    normalize_routes: bool = setting(gguf="expert_weights_norm", default=True, gguf_default=True)
    route_scale: float = setting(
        gguf=Key(
            "expert_weights_scale",
            read=lambda r: r.settings.number("expert_weights_scale", 0, zero=True) or 1.0,
            write=lambda c: c.route_scale if c.route_scale != 1 else None,
        ),
        default=1.0,
    )
    expert_groups: int = setting(
        gguf=Key("expert_group_count", write=lambda c: _if_grouped(c, c.expert_groups)),
        default=0,
        least=0,
    )
    top_groups: int = setting(
        gguf=Key("expert_group_used_count", write=lambda c: _if_grouped(c, c.top_groups)),
        default=lambda r: REQUIRED if r.expert_groups > 1 else 0,
        least=0,
    )
    experts: Experts | None = setting(default=_experts)

    # Whether llama.cpp obeys `expert_weights_norm` for this family. Otherwise it normalises.
    llama_cpp_reads_norm: ClassVar[bool] = False

    def llama_cpp_ignores(self) -> dict[str, bool]:
        routing = self.experts.routing if self.experts else Routing(top_k=1)
        return super().llama_cpp_ignores() | {
            "unnormalised expert weights": not (routing.normalize or self.llama_cpp_reads_norm),
            "ranking of expert groups": routing.groups > 1 and routing.ranked_by != 2,
        }


@dataclass(frozen=True)
class MixtureConfig(OptionalMixtureConfig):
    """For a family whose every model has experts."""

    expert_count: int = setting(default=REQUIRED, least=1)
    experts_per_token: int = setting(default=REQUIRED, least=1)
    expert_size: int = setting(default=REQUIRED, least=1)
    experts: Experts = setting()


@dataclass(frozen=True)
class LeadingDenseConfig(MixtureConfig):
    """The first few layers have an ordinary MLP. These are DeepSeek's keys, which others took."""

    leading_dense: int = setting(
        hf="first_k_dense_replace",
        gguf=Key("leading_dense_block_count", write=lambda c: len(c.dense_layers)),
        default=0,
        least=0,
    )
    dense_layers: tuple[int, ...] = setting(
        default=lambda r: tuple(range(min(r.leading_dense, r.num_layers)))
    )
    shared_count: int = setting(
        hf="n_shared_experts",
        gguf=Key("expert_shared_count", write=lambda c: c.shared_size // c.expert_size),
        default=0,
        least=0,
    )
    shared_size: int = setting(default=lambda r: r.shared_count * r.expert_size)
    normalize_routes: bool = setting(hf="norm_topk_prob")
    route_scale: float = setting(hf="routed_scaling_factor")
    expert_groups: int = setting(hf="n_group")
    top_groups: int = setting(hf="topk_group")


class _OneRow(Transform):
    """A matrix of one row is stored as a vector."""

    def read(self, stored: Tensor, c: Any) -> list[Tensor]:
        return [stored.reshaped(1, *stored.shape) if len(stored.shape) == 1 else stored]

    def write(self, parts: Sequence[Tensor], c: Any) -> Tensor:
        return parts[0].reshaped(parts[0].shape[-1])


STACKED = Stacked(lambda c: c.expert_count)
GATE_UP = Chained(STACKED, Fused(lambda c: {"gate": c.expert_size, "up": c.expert_size}))

# A folder has each expert by itself, or all stacked with gate and up fused. GGUF stacks them, but
# its early files did not.
TENSORS = in_layers(
    TensorRow("router", "mlp.gate", "ffn_gate_inp", quantized=False),
    TensorRow(
        "choice_bias", Parameter("mlp.gate.e_score_correction_bias"), Parameter("exp_probs_b.bias")
    ),
    *(
        TensorRow(f"experts.{{}}.{role}", f"mlp.experts.{{}}.{role}_proj", f"ffn_{role}.{{}}")
        for role in ("gate", "up", "down")
    ),
    TensorRow("experts.gate", gguf="ffn_gate_exps", gguf_as=STACKED),
    TensorRow("experts.up", gguf="ffn_up_exps", gguf_as=STACKED),
    TensorRow(
        "experts.down", Parameter("mlp.experts.down_proj"), "ffn_down_exps", STACKED, STACKED
    ),
    TensorRow(
        "experts.gate_up",
        Parameter("mlp.experts.gate_up_proj"),
        "ffn_gate_up_exps",
        hf_as=GATE_UP,
        gguf_as=GATE_UP,
        written=False,
    ),
    *(
        TensorRow(
            f"shared.{role}",
            (f"mlp.shared_expert.{role}_proj", f"mlp.shared_experts.{role}_proj"),
            f"ffn_{role}_shexp",
        )
        for role in ("gate", "up", "down")
    ),
    TensorRow("shared_gate", "mlp.shared_expert_gate", "ffn_gate_inp_shexp", gguf_as=_OneRow()),
)
