"""A model's sizes and settings, the same whichever format they came from."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

Activation = Literal["silu", "gelu", "gelu_tanh", "relu", "relu2"]


@dataclass(frozen=True)
class Rope:
    """Rotary position embedding. Every kind of scaling reduces to `divisors` and `magnitude`."""

    theta: float
    dims: int  # leading features of each head that rotate; none in a model without RoPE
    interleaved: bool = False  # pairs are adjacent features, not the two halves
    divisors: tuple[float, ...] | None = field(default=None, repr=False)  # one per frequency
    magnitude: float = 1.0  # multiplies cosines and sines
    # For each frequency, the axis of the position that it turns with: time, row or column.
    axes: tuple[int, ...] | None = field(default=None, repr=False)
    repeats: int = 1  # the frequencies are this many runs, each from the highest to the lowest
    # What `divisors` and `magnitude` were made from, in Hugging Face's spelling, with a
    # "rope_type", a "factor" and an "original_max_position_embeddings".
    scaling: Mapping[str, Any] | None = field(default=None, repr=False, compare=False)

    def frequencies(self) -> NDArray[np.float32]:
        """Radians per position, [dims / 2], rounded as they were in training."""
        run = self.dims // self.repeats
        exponents = np.tile(np.arange(0, run, 2, dtype=np.float32) / np.float32(run), self.repeats)
        # The power is taken in float64, since NumPy's float32 one differs between CPUs.
        periods = (self.theta ** exponents.astype(np.float64)).astype(np.float32)
        frequencies: NDArray[np.float32] = np.reciprocal(periods)
        if self.divisors is not None:
            frequencies /= np.array(self.divisors, dtype=np.float32)
        return frequencies


@dataclass(frozen=True, kw_only=True)
class Block:
    """The activation, and the arrangement of a transformer layer. The defaults are Llama's."""

    activation: Activation = "silu"
    parallel: bool = False  # the MLP reads the layer's input, and not attention's result
    shared_norm: bool = False  # attention and a parallel MLP have one norm between them
    alibi: bool = False  # a bias by distance takes the place of rotary positions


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


@dataclass(frozen=True, kw_only=True)
class DeltaHeads:
    """The heads of a gated delta rule. Several value heads may share a key head."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    tiled: bool = False  # value head j uses key head j % key_heads, and not j // their ratio

    @property
    def value_width(self) -> int:
        return self.value_heads * self.value_dim

    @property
    def qkv_width(self) -> int:
        """Queries, keys and values, side by side."""
        return 2 * self.key_heads * self.key_dim + self.value_width


@dataclass(frozen=True, kw_only=True)
class Hybrid:
    """A model in which some layers have a gated DeltaNet in place of attention."""

    recurrent: tuple[bool, ...]  # for each layer
    heads: DeltaHeads
    taps: int  # of the convolution before the delta rule


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """A model's sizes, types, context and end ids. Its family's subclass adds its own settings."""

    architecture: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    norm_eps: float
    rope: Rope
    tied_head: bool  # the embedding is also the output matrix
    trained_context: int  # the positions that the model declares
    context: int  # the most tokens of one request, prompt and reply together
    eos_token_ids: tuple[int, ...]  # every id that ends a reply
    weight_types: Mapping[str, int]  # bytes stored in each type
    kv_type: str = "f16"
    windows: tuple[int | None, ...] = ()  # per layer: the keys that a query sees, itself included
    block: Block = field(default_factory=Block)
    experts: Experts | None = None
    latent: Latent | None = None
    hybrid: Hybrid | None = None
    extra: Mapping[str, Any] = field(default_factory=dict)  # a registered family's own settings

    @property
    def pooled_task(self) -> Literal["embed", "rerank"] | None:
        """What the model does with a whole text, if anything."""
        return None

    def text_limit(self) -> int:
        """The most tokens that it is meant for, unless `load` is given a context."""
        return self.context

    def window(self, layer: int) -> int | None:
        return self.windows[layer] if self.windows else None
