"""DeepSeek-V3: V2 with a sigmoid router, whose choice a bias shifts."""

from dataclasses import dataclass

from treadle.architectures import mixture
from treadle.architectures.families import deepseek_v2
from treadle.architectures.family import Family
from treadle.architectures.hparams import Fixed, setting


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


FAMILY = Family(
    "deepseek_v3",
    gguf="deepseek2",
    config=Config,
    tensors=deepseek_v2.TENSORS,
    forward=deepseek_v2.logits,
    predictor=deepseek_v2.FAMILY.predictor,
    claims=lambda keys: keys.get("expert_gating_func") == mixture.SIGMOID,
)
