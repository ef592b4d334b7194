"""What models that embed or rerank share: how tokens' states become one vector, or one score.

Their traces give `TOKEN_STATES`. The engine pools a text's rows, and runs `head` on the result.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, NamedTuple, cast

from treadle.architectures.blocks import layer_norm, linear
from treadle.architectures.decoder import DecoderConfig, Reader
from treadle.architectures.hparams import Key, setting
from treadle.architectures.tensor_rows import TensorRow, Tensors
from treadle.checkpoints.sentence_modules import DENSE_NAMES, POOLING_KEY, REFUSAL_KEY
from treadle.errors import ModelError
from treadle.graph import Graph, Value
from treadle.graph.ops import ActivationName
from treadle.weights import Weights

TOKEN_STATES = "token_states"  # the output: the last layer's row for each token
SEGMENT = "segment"  # an input of some rerankers: 0 for the query's tokens, 1 for the document's

DENSE_ROWS = tuple(TensorRow(name, name, name, quantized=False) for name in DENSE_NAMES)
# For a decoder that embeds: its files may lack the usual prefix, or have a head that is not run.
BARE_DECODER = {name: f"model.{name}" for name in ("embed_tokens.", "layers.", "norm.")}
DECODER_HEAD = r"^(lm_head|output)\.weight$"

_CLASSIFIER = ("pooler", "pooler_norm", "classifier")  # in the order in which they apply
_GGUF_POOLINGS = {1: "mean", 2: "cls", 3: "last"}
_NO_POOLING, _RANK = 0, 4


class PairPrompt(NamedTuple):
    """How a language model is asked whether a document answers a query."""

    before: str
    body: str  # with {instruction}, {query} and, last, {document}
    after: str
    instruction: str  # the default
    answers: tuple[str, str]  # the score is the first token's logit less the second's


def _hf_pooling(r: Reader) -> str:
    if REFUSAL_KEY in r.settings:
        raise ModelError(r.settings.text(REFUSAL_KEY))
    return str(r.stated("pooling"))


def _gguf_pooling(r: Reader) -> str:
    r.settings.require("pooling_type", (_NO_POOLING, *_GGUF_POOLINGS, _RANK))
    r.settings.require("treadle.pooling", ("max",))
    stated = _GGUF_POOLINGS.get(r.settings.integer("pooling_type", _NO_POOLING, least=0))
    usual = r.default("pooling")
    return r.settings.text("treadle.pooling", usual if r.reranks else stated or usual)


def _pooling_keys(c: "PoolingConfig") -> dict[str, Any]:
    if c.reranks:
        return {"pooling_type": _RANK if "classifier" in c.head_shapes else None}
    numbers = {name: number for number, name in _GGUF_POOLINGS.items()}
    is_known = c.pooling in numbers
    return {"pooling_type": numbers[c.pooling]} if is_known else {"treadle.pooling": c.pooling}


def _prompts(r: Reader) -> dict[str, str]:
    key = "sentence_prompts" if r.format == "hf" else "treadle.prompts"
    prompts = {name: text or "" for name, text in r.settings.json(key).items()}
    if not all(isinstance(text, str) for text in prompts.values()):
        raise r.invalid("prompts", "texts by name")
    return prompts


def _head_shapes(r: Reader) -> dict[str, tuple[int, ...]]:
    names = (*DENSE_NAMES, *_CLASSIFIER)
    return {n: t.shape for n, t in r.tensors.items() if n.removesuffix(".bias") in names}


@dataclass(frozen=True)
class PoolingConfig(DecoderConfig):
    """The keys that begin with "sentence_" come from the files of sentence-transformers."""

    tied_head: bool = setting(hf=None, default=True)  # it needs no head
    head_shapes: Mapping[str, tuple[int, ...]] = setting(default=_head_shapes)
    reranks: bool = setting(
        default=lambda r: "classifier" in r.tensors and POOLING_KEY not in r.settings
    )
    pooling: str = setting(  # mean, max, cls (the first token) or last
        hf=Key(POOLING_KEY, _hf_pooling),
        gguf=Key("pooling_type", _gguf_pooling, _pooling_keys),
        default=lambda r: "cls" if r.reranks else "mean",
    )
    pools_prompt: bool = setting(
        hf="sentence_include_prompt", gguf="treadle.include_prompt", default=True
    )
    dense_activations: str = setting(  # with commas between them
        hf="sentence_activations", gguf="treadle.dense_activations", default=""
    )
    pooler_activation: str = setting(default="tanh")
    normalizes: bool = setting(
        hf="sentence_normalize", gguf="treadle.normalize", default=False, gguf_default=True
    )
    max_length: int = setting(  # in tokens, if it is meant for fewer than it has positions
        hf="sentence_max_length", gguf="treadle.max_length", default=0, least=0
    )
    lowercases: bool = setting(hf="sentence_lowercase", gguf="treadle.lowercase", default=False)
    prompts: Mapping[str, str] = setting(
        hf=Key("sentence_prompts", _prompts),
        gguf=Key("treadle.prompts", _prompts, lambda c: json.dumps(dict(c.prompts))),
    )
    default_prompt: str = setting(
        hf="sentence_default_prompt", gguf="treadle.default_prompt", default=""
    )

    pair_prompt: ClassVar[PairPrompt | None] = None  # if a pair is not joined by separators

    @property
    def pooled_task(self) -> Literal["embed", "rerank"]:
        return "rerank" if self.reranks else "embed"

    def text_limit(self) -> int:
        return min(self.context, self.max_length or self.context)

    def llama_cpp_ignores(self) -> dict[str, bool]:
        return super().llama_cpp_ignores() | {
            "max pooling": self.pooling == "max",
            "dense layers": any(name in self.head_shapes for name in DENSE_NAMES),
        }


def outputs(states: Value, w: Weights, c: PoolingConfig) -> dict[str, Value]:
    """What a forward function returns. It also checks the tensors of the head."""
    g = Graph()
    head(g, g.input(states.width), w, c)
    for name in _spare(c):
        w.take(name, *c.head_shapes[name])
    return {TOKEN_STATES: states}


def head(g: Graph, x: Value, w: Weights, c: PoolingConfig) -> Value:
    """From a pooled vector to the embedding, or to the score."""
    if c.reranks:
        return _score(g, x, w, c)
    functions = dict(zip(DENSE_NAMES, c.dense_activations.split(","), strict=False))
    for name in DENSE_NAMES:
        if name in w:
            x = linear(g, x, w, name, c.head_shapes[name][0])
            if (function := functions.get(name) or "identity") != "identity":
                x = g.activation(x, cast(ActivationName, function))
    return x


def _score(g: Graph, x: Value, w: Weights, c: PoolingConfig) -> Value:
    if "pooler" in w:
        x = linear(g, x, w, "pooler", x.width)
        x = g.activation(x, cast(ActivationName, c.pooler_activation))
    if "pooler_norm" in w:
        x = layer_norm(g, x, w, "pooler_norm", c)
    shape = c.head_shapes["classifier"]
    if c.pair_prompt and shape == (2, x.width):  # the head's rows for the two answers
        yes, no = g.split(linear(g, x, w, "classifier", 2), [1, 1])
        return yes - no
    if len(shape) == 2 and shape[0] > 1:
        raise ModelError(
            f"the model is a classifier with {shape[0]} labels, which is not supported: "
            "a reranker has one"
        )
    return linear(g, x, w, "classifier", 1)


def without_spare(c: PoolingConfig, tensors: Tensors) -> tuple[PoolingConfig, Tensors]:
    """A family's `for_llama_cpp`."""
    spare = _spare(c)
    shapes = {name: shape for name, shape in c.head_shapes.items() if name not in spare}
    return replace(c, head_shapes=shapes), {n: t for n, t in tensors.items() if n not in spare}


def _spare(c: PoolingConfig) -> list[str]:
    """What is left of a classifier in a model that embeds."""
    return [] if c.reranks else [name for name in c.head_shapes if name.startswith(_CLASSIFIER)]
