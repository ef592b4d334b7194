"""What the families with experts share. An architecture takes each expert's matrices one by one.

A folder has them singly, or stacked with gate and up fused. GGUF stacks them, or in its early files
does not. The tables are for one layer: see `in_layers`.
"""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from treadle.checkpoints.family import Names, Tensors, add_once, without
from treadle.checkpoints.settings import Settings
from treadle.checkpoints.transforms import Stack, split_rows, stacked, unstack
from treadle.config import Experts, ModelConfig, Routing
from treadle.weights import Tensor

_ROLES = ("gate", "up", "down")

FOLDER_TENSORS: Names = {
    "router": "mlp.gate",
    "shared_gate": "mlp.shared_expert_gate",
    **{f"experts.{{}}.{role}": f"mlp.experts.{{}}.{role}_proj" for role in _ROLES},
    **{
        f"shared.{role}": (f"mlp.shared_expert.{role}_proj", f"mlp.shared_experts.{role}_proj")
        for role in _ROLES
    },
}
FOLDER_PARAMETERS = {
    "experts.gate_up": "mlp.experts.gate_up_proj",
    "experts.down": "mlp.experts.down_proj",
}
GGUF_TENSORS = {
    "router": "ffn_gate_inp",
    "shared_gate": "ffn_gate_inp_shexp",
    **{f"experts.{role}": f"ffn_{role}_exps" for role in (*_ROLES, "gate_up")},
    **{f"experts.{{}}.{role}": f"ffn_{role}.{{}}" for role in _ROLES},
    **{f"shared.{role}": f"ffn_{role}_shexp" for role in _ROLES},
}

_COUNT_KEYS = ("num_experts", "num_local_experts", "n_routed_experts")
SOFTMAX, SIGMOID = 1, 2  # GGUF's `expert_gating_func`


def allow_experts(fixed: Mapping[str, tuple[Any, ...]]) -> dict[str, tuple[Any, ...]]:
    """A dense dialect's `fixed`, less the keys by which it refuses experts."""
    return without(fixed, *_COUNT_KEYS, "expert_count")


def read_folder(settings: Settings, size_key: str, *, normalize: bool) -> Experts:
    """Routed by the best of a softmax. Transformers has three names for the count."""
    count = settings.integer(next((key for key in _COUNT_KEYS if key in settings), "num_experts"))
    routing = Routing(top_k=_at_most(settings, "num_experts_per_tok", count), normalize=normalize)
    return Experts(count=count, size=settings.integer(size_key), routing=routing)


def in_groups(
    experts: Experts, settings: Settings, count_key: str, used_key: str, ranked_by: int
) -> Experts:
    """With the choice limited to the best groups, if the settings leave any group out."""
    groups = settings.integer(count_key, 0, least=0)
    if groups <= 1:
        return experts
    size, top_k = experts.count // groups, experts.routing.top_k
    if size * groups != experts.count or size < ranked_by:
        raise settings.invalid(
            count_key, f"a number of equal groups of {ranked_by} or more in {experts.count} experts"
        )
    used = _at_most(settings, used_key, groups)
    if used * size < top_k:
        raise settings.invalid(used_key, f"enough groups of {size} to choose {top_k} experts from")
    if used == groups:
        return experts
    routing = replace(experts.routing, groups=groups, top_groups=used, ranked_by=ranked_by)
    return replace(experts, routing=routing)


def read_gguf(
    config: ModelConfig, settings: Settings, tensors: Tensors, *, normalize: bool = True
) -> ModelConfig:
    """A dialect's `complete`. `normalize` is what the family does where the file does not say."""
    count = settings.integer("expert_count")
    size = settings.integer("expert_feed_forward_length", config.intermediate_size)
    settings.require("expert_gating_func", (0, SOFTMAX, SIGMOID))
    # Some converters leave the function out, and only sigmoid routers have this bias.
    is_biased = any(name.endswith(".choice_bias") for name in tensors)
    function = settings.get("expert_gating_func") or (SIGMOID if is_biased else SOFTMAX)
    routing = Routing(
        top_k=_at_most(settings, "expert_used_count", count),
        sigmoid=function == SIGMOID,
        normalize=settings.flag("expert_weights_norm", normalize),
        scale=settings.number("expert_weights_scale", 0, zero=True) or 1.0,
    )
    shared_size = size * settings.integer("expert_shared_count", 0, least=0)
    experts = Experts(
        count=count,
        size=size,
        routing=routing,
        shared_size=settings.integer("expert_shared_feed_forward_length", shared_size, least=0),
        dense_layers=tuple(n for n in range(config.num_layers) if f"layers.{n}.up" in tensors),
    )
    keys, ranked_by = ("expert_group_count", "expert_group_used_count"), 1 + routing.sigmoid
    return replace(config, experts=in_groups(experts, settings, *keys, ranked_by))


def gguf_keys(config: ModelConfig) -> dict[str, Any]:
    """What `read_gguf` reads."""
    if config.experts is None:
        return {}
    experts, routing = config.experts, config.experts.routing
    is_grouped = routing.groups > 1
    return {
        "expert_count": experts.count,
        "expert_used_count": routing.top_k,
        "expert_feed_forward_length": experts.size,
        "expert_shared_feed_forward_length": experts.shared_size or None,
        "expert_gating_func": SIGMOID if routing.sigmoid else SOFTMAX,
        "expert_weights_norm": routing.normalize,
        "expert_weights_scale": routing.scale if routing.scale != 1 else None,
        "expert_group_count": routing.groups if is_grouped else None,
        "expert_group_used_count": routing.top_groups if is_grouped else None,
    }


def split_experts(tensors: Tensors, config: ModelConfig) -> Tensors:
    """A dialect's `adapt`, for either format. Every matrix is a view of its stack."""
    experts, singly = config.experts, dict(tensors)
    if experts is None:
        return singly
    for name, tensor in tensors.items():
        scope, _, role = name.rpartition(".")
        if role == "shared_gate" and len(tensor.shape) == 1:
            singly[name] = tensor.reshaped(1, *tensor.shape)
        elif scope.endswith(".experts") and role in (*_ROLES, "gate_up"):
            roles = role.split("_")
            for index, matrix in enumerate(unstack(singly.pop(name), experts.count)):
                parts = split_rows(matrix, [experts.size] * 2) if role == "gate_up" else [matrix]
                for each, part in zip(roles, parts, strict=True):
                    add_once(singly, f"{scope}.{index}.{each}", part)
    return singly


def stack_experts(tensors: Tensors, config: ModelConfig) -> dict[str, Tensor | Stack]:
    """A family's `export`. It stacks the matrices of latent attention's heads likewise."""
    exports: dict[str, Tensor | Stack] = {}
    stacks: dict[str, dict[int, Tensor]] = {}
    for name, tensor in tensors.items():
        if found := re.fullmatch(r"(.+\.(?:experts|heads))\.(\d+)\.(\w+)", name):
            stacks.setdefault(f"{found[1]}.{found[3]}", {})[int(found[2])] = tensor
        elif name.endswith(".shared_gate"):
            exports[name] = tensor.reshaped(config.hidden_size)
        else:
            exports[name] = tensor
    for name, parts in stacks.items():
        exports[name] = stacked([parts[index] for index in sorted(parts)])
    return exports


def _at_most(settings: Settings, key: str, most: int) -> int:
    value = settings.integer(key)
    if value > most:
        raise settings.invalid(key, f"at most {most}")
    return value
