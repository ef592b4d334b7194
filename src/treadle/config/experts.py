"""Mixtures of experts, and latent attention."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Routing:
    """How a router's logits choose and weigh experts. Ties go to the lower index."""

    top_k: int
    sigmoid: bool = False  # scores are sigmoids, not a softmax
    groups: int = 1  # experts come only from the best `top_groups` of this many equal groups
    top_groups: int = 1
    ranked_by: int = 1  # a group is as good as the sum of this many of its best scores
    normalize: bool = True  # the chosen weights sum to 1, before `scale`
    scale: float = 1.0


@dataclass(frozen=True, kw_only=True)
class Experts:
    count: int
    routing: Routing


@dataclass(frozen=True, kw_only=True)
class Latent:
    kv_rank: int
