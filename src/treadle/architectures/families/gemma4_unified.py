"""Gemma 4 12B: a dense Gemma 4 without per-layer embeddings. GGUF calls it `gemma4`."""

from dataclasses import dataclass, replace

from treadle.architectures.decoder import patterned_windows
from treadle.architectures.families import gemma4
from treadle.architectures.hparams import setting
from treadle.architectures.towers.gemma4_unified import Gemma4UnifiedTower


@dataclass(frozen=True)
class Config(gemma4.Config):
    trained_context: int = setting(default=262_144)
    windows: tuple[int | None, ...] = patterned_windows(1024, period=6)
    per_layer_size: int = setting(default=0)


FAMILY = replace(
    gemma4.FAMILY,
    name="gemma4_unified",
    aliases=("gemma4_unified_text",),
    config=Config,
    vision=Gemma4UnifiedTower,
)
