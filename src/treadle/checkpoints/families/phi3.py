"""Phi-3 and Phi-4: Llama with fused matrices, a sliding window and LongRoPE."""

from dataclasses import replace

from treadle.checkpoints import fused
from treadle.checkpoints.families import llama
from treadle.checkpoints.family import Exports, Family, Tensors, in_layers, without
from treadle.checkpoints.settings import Settings
from treadle.config import ModelConfig


def _prepare(settings: Settings) -> Settings:
    """The first releases had two other names for LongRoPE."""
    for section in ("rope_scaling", "rope_parameters"):
        scaling = settings.section(section)
        if scaling.get("rope_type", scaling.get("type")) in ("su", "yarn"):
            settings = settings.updated({section: {**scaling.values, "rope_type": "longrope"}})
    return settings


def _split(tensors: Tensors, config: ModelConfig) -> Tensors:
    rows = dict.fromkeys(("gate", "up"), config.intermediate_size)
    return fused.split(fused.split_qkv(tensors, config), "gate_up", rows)


def _join(tensors: Tensors, config: ModelConfig) -> Exports:
    return fused.join(fused.join_qkv(tensors, config), "gate_up", ("gate", "up"))


FOLDER = replace(
    llama.FOLDER,
    tensors={
        **llama.FOLDER.tensors,
        **in_layers({"qkv": "self_attn.qkv_proj", "gate_up": "mlp.gate_up_proj"}, "model.layers"),
    },
    keys=without(llama.FOLDER.keys, "use_window"),
    defaults={**llama.FOLDER.defaults, "norm_eps": 1e-5, "trained_context": 4096},
    fixed={**llama.FOLDER.fixed, "layer_types": ()},
    bias_flags={"attention_bias": ("qkv", "attention_output"), "mlp_bias": ("gate_up", "down")},
    windowed=True,
    prepare=_prepare,
    adapt=_split,
)
GGUF = replace(
    llama.GGUF,
    tensors={
        **without(llama.GGUF.tensors, "layers.{}.gate", "layers.{}.up"),
        **in_layers({"qkv": "attn_qkv", "gate_up": "ffn_up"}, "blk"),
    },
    interleaved_rope=False,
    windowed=True,
    adapt=_split,
)

FAMILIES = (Family(name="phi3", folder=FOLDER, gguf=GGUF, gguf_architecture="phi3", export=_join),)
