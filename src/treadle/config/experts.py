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
    """Small MLPs, of which a router chooses a few for each token."""

    count: int
    size: int  # one expert's hidden features
    routing: Routing
    shared_size: int = 0  # the hidden features of the expert that every token meets, if any
    dense_layers: tuple[int, ...] = ()  # these have an ordinary MLP instead


@dataclass(frozen=True, kw_only=True)
class Latent:
    """Every head's key and value are projections of one vector a token.

    The last `rope.dims` features of a query head rotate, and meet a key that all heads share.
    """

    kv_rank: int
    value_dim: int
    query_rank: int | None = None  # queries pass through this many features first
    sharpness: float = 1.0  # YaRN's factor on the scores, beside head_dim ** -0.5
    norm_eps: float = 1e-6  # of the two narrow vectors, whatever the model's other norms have
