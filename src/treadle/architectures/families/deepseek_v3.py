"""DeepSeek-V3: V2 with a sigmoid router, whose choice a bias shifts."""

from dataclasses import dataclass

from treadle.architectures import mixture
from treadle.architectures.families import deepseek_v2
from treadle.architectures.family import Family
from treadle.architectures.hparams import Fixed, setting
from treadle.checkpoints.ollama_gguf import is_converted
from treadle.checkpoints.settings import Settings


@dataclass(frozen=True)
class Config(deepseek_v2.Config):
    trained_context: int = setting(default=4096)
    predictor_layers: int = setting(default=1)
    leading_dense: int = setting(default=3)
    sigmoid_router: bool = setting(default=True)
    normalize_routes: bool = setting(default=True)
    route_scale: float = setting(default=2.5)

    fixed = Fixed(
        hf={
            "scoring_func": ("sigmoid",),
            "topk_method": ("noaux_tc",),
            "rope_interleave": (True, False),
        }
    )


def _from_ollama(keys: Settings) -> dict[str, object]:
    """Its converter drops the experts' groups. Every published model with 256 has DeepSeek's."""
    is_dropped = is_converted(keys.values) and "expert_group_count" not in keys
    groups: dict[str, object] = {"expert_group_count": 8, "expert_group_used_count": 4}
    return groups if is_dropped and keys.get("expert_count") == 256 else {}


FAMILY = Family(
    "deepseek_v3",
    gguf="deepseek2",
    config=Config,
    tensors=deepseek_v2.TENSORS,
    forward=deepseek_v2.logits,
    predictor=deepseek_v2.FAMILY.predictor,
    from_ollama=_from_ollama,
    claims=lambda keys: keys.get("expert_gating_func") == mixture.SIGMOID,
)
