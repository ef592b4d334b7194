"""Mistral: Llama with a sliding window. GGUF calls it `llama`."""

from dataclasses import dataclass

from treadle.architectures.decoder import sliding_windows
from treadle.architectures.families import llama
from treadle.architectures.family import Family
from treadle.architectures.hparams import setting


@dataclass(frozen=True)
class Config(llama.Config):
    trained_context: int = setting(default=131_072)
    windows: tuple[int | None, ...] = sliding_windows(4096, layer_types=True)


FAMILY = Family(
    "mistral",
    gguf="llama",
    config=Config,
    tensors=llama.TENSORS,
    forward=llama.logits,
    claims=llama.FAMILY.claims,
)
