"""Mixtral. GGUF calls it a Llama that has experts."""

from dataclasses import replace

from treadle.checkpoints.families import experts, llama
from treadle.checkpoints.family import Family, Tensors, in_layers
from treadle.checkpoints.settings import Settings
from treadle.config import ModelConfig

# The published files have the first spelling; Transformers 5 can also write the second.
_LAYER = {
    "router": ("block_sparse_moe.gate", "mlp.gate"),
    "experts.{}.gate": ("block_sparse_moe.experts.{}.w1", "mlp.experts.{}.w1"),
    "experts.{}.down": ("block_sparse_moe.experts.{}.w2", "mlp.experts.{}.w2"),
    "experts.{}.up": ("block_sparse_moe.experts.{}.w3", "mlp.experts.{}.w3"),
}


def _complete(config: ModelConfig, settings: Settings, tensors: Tensors) -> ModelConfig:
    return replace(
        config, experts=experts.read_folder(settings, "intermediate_size", normalize=True)
    )


FOLDER = replace(
    llama.FOLDER,
    tensors={**llama.FOLDER.tensors, **in_layers(_LAYER, "model.layers")},
    parameters=in_layers(experts.FOLDER_PARAMETERS, "model.layers"),
    defaults={"norm_eps": 1e-5, "trained_context": 131_072, "num_kv_heads": 8, "tied_head": False},
    fixed=experts.allow_experts(llama.FOLDER.fixed),
    windowed=True,
    prepare=lambda settings: settings.updated({"rope_theta": settings.get("rope_theta", 1e6)}),
    complete=_complete,
    adapt=experts.split_experts,
)

GGUF = replace(
    llama.GGUF,
    tensors={**llama.GGUF.tensors, **in_layers(experts.GGUF_TENSORS, "blk")},
    fixed=experts.allow_experts(llama.GGUF.fixed),
    windowed=True,
    complete=experts.read_gguf,
    adapt=experts.split_experts,
)

FAMILIES = (
    Family(
        name="mixtral",
        folder=FOLDER,
        gguf=GGUF,
        gguf_architecture="llama",
        claims=lambda settings: bool(settings.get("expert_count")),
        gguf_keys=experts.gguf_keys,
        export=experts.stack_experts,
    ),
)
