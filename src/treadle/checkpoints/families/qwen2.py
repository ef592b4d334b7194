"""Qwen2 and Qwen2.5: Llama with biased queries, keys and values, and windows in later layers."""

from dataclasses import replace

from treadle.checkpoints.families import llama, mistral
from treadle.checkpoints.family import Family

FOLDER = replace(
    mistral.FOLDER,
    keys={
        **mistral.FOLDER.keys,
        "use_window": "use_sliding_window",
        "first_window_layer": "max_window_layers",
    },
    defaults={
        **llama.FOLDER.defaults,
        "trained_context": 32_768,
        "use_window": False,
        "window": 4096,
        "first_window_layer": 28,
    },
    fixed={**mistral.FOLDER.fixed, "dual_chunk_attention_config": ()},
    bias_flags={"mlp_bias": ("gate", "up", "down")},
    biased=("query", "key", "value"),
)
GGUF = replace(mistral.GGUF, interleaved_rope=False)

FAMILIES = (Family(name="qwen2", folder=FOLDER, gguf=GGUF, gguf_architecture="qwen2"),)
