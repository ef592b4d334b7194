"""Qwen3-MoE."""

from dataclasses import replace

from treadle.checkpoints.families import experts, llama, qwen2, qwen3
from treadle.checkpoints.family import Family, Tensors, in_layers
from treadle.checkpoints.settings import Settings
from treadle.config import ModelConfig


def _complete(config: ModelConfig, settings: Settings, tensors: Tensors) -> ModelConfig:
    listed = settings.get("mlp_only_layers", [])
    if not isinstance(listed, list) or any(type(layer) is not int for layer in listed):
        raise settings.invalid("mlp_only_layers", "a list of layer numbers")
    step = settings.integer("decoder_sparse_step", 1)
    dense = tuple(n for n in range(config.num_layers) if n in listed or (n + 1) % step)
    normalize = settings.flag("norm_topk_prob", False)
    found = experts.read_folder(settings, "moe_intermediate_size", normalize=normalize)
    return replace(config, experts=replace(found, dense_layers=dense))


FOLDER = replace(
    llama.FOLDER,
    tensors={**qwen3.FOLDER.tensors, **in_layers(experts.FOLDER_TENSORS, "model.layers")},
    parameters=in_layers(experts.FOLDER_PARAMETERS, "model.layers"),
    defaults={
        **llama.FOLDER.defaults,
        "trained_context": 32_768,
        "num_kv_heads": 4,
        "use_window": False,
        "window": 4096,  # in every layer, whatever `max_window_layers` says
    },
    fixed=experts.allow_experts(llama.FOLDER.fixed),
    windowed=True,
    prepare=qwen2.with_context,
    complete=_complete,
    adapt=experts.split_experts,
)

GGUF = replace(
    llama.GGUF,
    tensors={**qwen3.GGUF.tensors, **in_layers(experts.GGUF_TENSORS, "blk")},
    fixed=experts.allow_experts(llama.GGUF.fixed),
    interleaved_rope=False,
    windowed=True,
    complete=experts.read_gguf,
    adapt=experts.split_experts,
)

FAMILIES = (
    Family(
        name="qwen3_moe",
        folder=FOLDER,
        gguf=GGUF,
        gguf_architecture="qwen3moe",
        gguf_keys=experts.gguf_keys,
        export=experts.stack_experts,
    ),
)
