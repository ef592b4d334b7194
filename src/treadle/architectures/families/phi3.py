"""Phi-3 and Phi-4: Llama with fused matrices, a sliding window and LongRoPE."""

from dataclasses import dataclass

from treadle.architectures import decoder
from treadle.architectures.decoder import ATTENTION_BIAS, MLP_BIAS, DecoderConfig, Reader
from treadle.architectures.families import llama
from treadle.architectures.family import Family
from treadle.architectures.hparams import Fixed, Key, setting
from treadle.architectures.tensor_rows import Fused, TensorRow, in_layers
from treadle.checkpoints.rope import FACTOR_TENSORS, hf_scaling, read_hf
from treadle.config import Rope


def _hf_rope(r: Reader) -> Rope:
    """The first releases had two other names for LongRoPE."""
    config, scaling = r.settings, hf_scaling(r.settings)
    if scaling.get("rope_type", scaling.get("type")) in ("su", "yarn"):
        config = config.updated({"rope_scaling": {**scaling.values, "rope_type": "longrope"}})
    return read_hf(config, r.head_dim, r.trained_context)


@dataclass(frozen=True)
class Config(DecoderConfig):
    norm_eps: float = setting(default=1e-5)
    trained_context: int = setting(default=4096)
    rope: Rope = setting(hf=Key("rope_parameters", _hf_rope))
    windows: tuple[int | None, ...] = decoder.sliding_windows()

    rope_tensors = tuple(FACTOR_TENSORS.values())
    fixed = Fixed(hf={"layer_types": ()})


_QKV = Fused(decoder.qkv_rows)
_GATE_UP = Fused(lambda c: {"gate": c.intermediate_size, "up": c.intermediate_size})

TENSORS = decoder.TENSORS + in_layers(
    TensorRow("qkv", "self_attn.qkv_proj", "attn_qkv", _QKV, _QKV, bias=ATTENTION_BIAS),
    TensorRow("gate_up", "mlp.gate_up_proj", "ffn_up", _GATE_UP, _GATE_UP, bias=MLP_BIAS),
)

FAMILY = Family("phi3", gguf="phi3", config=Config, tensors=TENSORS, forward=llama.logits)
