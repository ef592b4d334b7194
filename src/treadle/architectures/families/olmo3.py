"""OLMo 3: OLMo 2 in which three layers of four have a window. Only the others scale their RoPE."""

from dataclasses import dataclass, replace

from treadle.architectures.decoder import Reader, patterned_windows
from treadle.architectures.families import olmo2
from treadle.architectures.hparams import Key, setting
from treadle.checkpoints import rope
from treadle.checkpoints.settings import Settings
from treadle.config import Rope

_OLLAMA = "olmo3"
_THETA = 500_000.0
_WINDOW_THETA_KEY = "rope.freq_base_swa"


def _hf_rope(r: Reader, layer_type: str = "full_attention") -> Rope:
    config = rope.of_layer_type(r.settings, layer_type)
    return rope.read_hf(config, r.head_dim, r.trained_context, _THETA)


def _hf_window_theta(r: Reader) -> float:
    own = rope.of_layer_type(r.settings, "sliding_attention")
    if own is not r.settings:  # otherwise the one scaling that there is belongs to the full layers
        rope.hf_scaling(own).require("rope_type", ("default",))
    return _hf_rope(r, "sliding_attention").theta


@dataclass(frozen=True)
class Config(olmo2.Config):
    windows: tuple[int | None, ...] = patterned_windows(4096, 4)
    rope: Rope = setting(hf=Key("rope_parameters", _hf_rope))
    window_theta: float = setting(
        hf=Key("rope_theta", _hf_window_theta),
        gguf=_WINDOW_THETA_KEY,
        default=lambda r: r.rope.theta,
    )

    llama_cpp_slides = True

    def layer_rope(self, layer: int) -> Rope:
        return Rope(self.window_theta, self.rope.dims) if self.window(layer) else self.rope

    def llama_cpp_ignores(self) -> dict[str, bool]:
        differs = self.window_theta != self.rope.theta
        return super().llama_cpp_ignores() | {"RoPE base in layers with a window": differs}


def _from_ollama(keys: Settings) -> dict[str, object]:
    """Its `attn_factor` is YaRN's whole magnitude, where llama.cpp's is a multiplier."""
    if keys.prefix != f"{_OLLAMA}.":
        return {}
    magnitude = keys.get("rope.scaling.attn_factor")
    return {"rope.scaling.attn_factor": None, "rope.scaling.yarn_attn_factor": magnitude}


FAMILY = replace(
    olmo2.FAMILY,
    name="olmo3",
    config=Config,
    ollama=_OLLAMA,
    from_ollama=_from_ollama,
    claims=lambda keys: bool(keys.get("attention.sliding_window")),
)
