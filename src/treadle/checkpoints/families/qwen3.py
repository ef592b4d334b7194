"""Qwen3: Qwen2 with a norm for each query and key, and usually no biases."""

from dataclasses import replace

from treadle.checkpoints.families import llama, qwen2
from treadle.checkpoints.family import Family, in_layers

FOLDER_NORMS = {"query_norm": "self_attn.q_norm", "key_norm": "self_attn.k_norm"}
GGUF_NORMS = {"query_norm": "attn_q_norm", "key_norm": "attn_k_norm"}

FOLDER = replace(
    qwen2.FOLDER,
    tensors={**llama.FOLDER.tensors, **in_layers(FOLDER_NORMS, "model.layers")},
    defaults={**qwen2.FOLDER.defaults, "head_dim": 128, "head_norms": True},
    bias_flags=llama.FOLDER.bias_flags,
    biased=(),
)
GGUF = replace(
    qwen2.GGUF,
    tensors={**llama.GGUF.tensors, **in_layers(GGUF_NORMS, "blk")},
    defaults={"head_norms": True},
)

FAMILIES = (Family(name="qwen3", folder=FOLDER, gguf=GGUF, gguf_architecture="qwen3"),)
