"""A model family: its settings, its tensors and its forward function."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from treadle.architectures.decoder import DecoderConfig
from treadle.architectures.prediction import Predictor
from treadle.architectures.tensor_rows import TensorRow, Tensors, TensorTable
from treadle.checkpoints.settings import Settings
from treadle.graph import Graph, Value
from treadle.weights import Weights

if TYPE_CHECKING:  # only a family that takes images pays for this import
    from treadle.architectures.vision import VisionTower

# Records a model's ops, given the family's config. It returns the logits, or outputs by name.
Forward = Callable[[Graph, Weights, Any], Value | Mapping[str, Value]]

# A GGUF key with `config.extra` as JSON. Only files converted under a registration have it.
EXTRA_KEY = "treadle.settings"


class Registration(NamedTuple):
    """What `register_architecture` added to the family that it started from."""

    like: str
    tensors: Mapping[str, str]
    settings: Mapping[str, Any]  # the defaults of `config.extra`


@dataclass(frozen=True, eq=False, repr=False)
class Family:
    """Each module in `families` has one of these, as `FAMILY`."""

    name: str  # Hugging Face's `model_type`, and `config.architecture`
    _: KW_ONLY
    gguf: str  # `general.architecture`
    config: type[DecoderConfig]
    tensors: Sequence[TensorRow]
    forward: Forward
    vision: "type[VisionTower] | None" = None
    predictor: Predictor | None = None

    # Other GGUF architectures, each with the test of a config by which `convert` chooses it.
    gguf_variants: Mapping[str, Callable[[Any], bool]] = field(default_factory=dict)
    aliases: tuple[str, ...] = ()  # other values of `model_type`
    # Where families share a GGUF architecture: whether a file with these keys is this one's.
    claims: Callable[[Settings], bool] = lambda _: True
    # From a model's keys: the family that runs it in this one's place, such as one that embeds.
    variant: Callable[[Settings], str | None] = lambda _: None
    ollama: str | None = None  # `general.architecture`, if Ollama's converter has its own
    # From the keys of a GGUF file that is not ours: changes for what that converter gets otherwise.
    from_ollama: Callable[[Settings], Mapping[str, Any]] = lambda _: {}
    # Other beginnings of Hugging Face's tensor names, each with the one that the rows have.
    hf_prefixes: Mapping[str, str] = field(default_factory=dict)
    # A regular expression for stored names to pass over: buffers, and parts that are not run.
    ignored: str = r"rotary_emb\.inv_freq$"
    # Rewrites a model, before it is converted, as an equal one that llama.cpp can run.
    for_llama_cpp: Callable[[Any, Tensors], tuple[Any, Tensors]] | None = None
    meta: "Family | None" = None  # the family in Meta's spelling, for folders with a params.json
    registration: Registration | None = None

    @cached_property
    def table(self) -> TensorTable:
        return TensorTable(self.tensors, self.hf_prefixes)

    @property
    def gguf_names(self) -> tuple[str, ...]:
        return (self.gguf, *self.gguf_variants, *filter(None, [self.ollama]))

    def gguf_name(self, config: DecoderConfig) -> str:
        """The architecture to write for this model."""
        variants = {} if self.registration else self.gguf_variants
        return next((name for name, fits in variants.items() if fits(config)), self.gguf)

    @property
    def revision(self) -> str:
        """Tells one registration of a name from another, for whatever is cached."""
        return json.dumps(self.registration) if self.registration else ""
