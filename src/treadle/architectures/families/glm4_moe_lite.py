"""GLM-4.7-Flash: DeepSeek-V3 with other defaults. GGUF calls it `deepseek2`."""

from dataclasses import dataclass, replace

from treadle.architectures.decoder import Reader
from treadle.architectures.families import deepseek_v3, glm4_moe
from treadle.architectures.hparams import Key, setting
from treadle.checkpoints.settings import Settings

_OLLAMA = "glm4moelite"


def _dense_layers(r: Reader) -> tuple[int, ...]:
    if "mlp_layer_types" not in r.settings:
        return tuple(r.default("dense_layers"))
    kinds = r.settings.per_layer("mlp_layer_types", r.num_layers, ("dense", "sparse"))
    return tuple(layer for layer, kind in enumerate(kinds) if kind == "dense")


@dataclass(frozen=True)
class Config(deepseek_v3.Config):
    norm_eps: float = setting(default=1e-5)
    trained_context: int = setting(default=202_752)
    predictor_layers: int = setting(hf=glm4_moe.PREDICTOR_KEYS)
    leading_dense: int = setting(default=1)
    dense_layers: tuple[int, ...] = setting(hf=Key("mlp_layer_types", _dense_layers))
    shared_count: int = setting(default=1, gguf_default=0)
    route_scale: float = setting(default=1.8)
    expert_groups: int = setting(hf="n_group")


def _from_ollama(keys: Settings) -> dict[str, object]:
    """Its "_mla" keys have the cached vector's sizes, and the plain ones a head's."""
    sizes = ("attention.key_length_mla", "attention.value_length_mla")
    return dict.fromkeys(sizes) if keys.prefix == f"{_OLLAMA}." else {}


FAMILY = replace(
    deepseek_v3.FAMILY,
    name="glm4_moe_lite",
    config=Config,
    ollama=_OLLAMA,
    from_ollama=_from_ollama,
)
