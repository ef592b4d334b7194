"""Gemma 2: Gemma 3's layers with one RoPE, and a soft cap on the scores in place of head norms."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from treadle.architectures.blocks import self_attention
from treadle.architectures.decoder import Reader, hf_rope, patterned_windows
from treadle.architectures.families import gemma3
from treadle.architectures.family import Family
from treadle.architectures.hparams import Key, setting
from treadle.config import Rope
from treadle.graph import Graph, Value
from treadle.weights import Weights

_implied_scalar = partial(gemma3.implied_scalar, layers_of_27b=46)


def _cap(key: str, default: float) -> Any:
    """A setting whose absence means the default, where a null in config.json means no cap."""

    def read(r: Reader) -> float:
        return r.settings.number(key, 0 if key in r.settings.values else default, zero=True)

    return setting(hf=Key(key, read), gguf=key, default=default, least=0)


@dataclass(frozen=True)
class Config(gemma3.Config):
    trained_context: int = setting(default=8192)
    windows: tuple[int | None, ...] = patterned_windows(4096, period=2, gguf_default=4096)
    rope: Rope = setting(hf=hf_rope())
    window_theta: float = setting(
        hf=None,
        default=lambda r: r.rope.theta,
        check=lambda r, theta: None if theta == r.rope.theta else "the other layers' base",
    )
    query_scalar: float = setting(gguf_default=_implied_scalar)
    score_cap: float = _cap("attn_logit_softcapping", 50.0)
    logit_cap: float = _cap("final_logit_softcapping", 30.0)

    def llama_cpp_ignores(self) -> dict[str, bool]:
        return super().llama_cpp_ignores() | {
            "lack of a soft cap": not (self.score_cap and self.logit_cap),
            "lack of a window": not self.windows,
        }


def _attention(g: Graph, x: Value, w: Weights, c: Config, index: int) -> Value:
    scale, cap = c.query_scalar**-0.5, c.score_cap or None
    return self_attention(g, x, w, c, scale=scale, window=c.window(index), soft_cap=cap)


FAMILY = Family(
    "gemma2",
    gguf="gemma2",
    config=Config,
    tensors=gemma3.TENSORS,
    forward=partial(gemma3.logits, attention=_attention),
    for_llama_cpp=lambda c, tensors: gemma3.with_scalar(c, tensors, _implied_scalar(c), "query"),
)
