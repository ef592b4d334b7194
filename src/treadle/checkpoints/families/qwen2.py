"""Qwen2 and Qwen2.5: Llama with biased queries, keys and values, and windows in later layers."""

from dataclasses import replace

from treadle.checkpoints.families import llama, mistral
from treadle.checkpoints.family import Family
from treadle.checkpoints.rope import ORIGINAL_CONTEXT
from treadle.checkpoints.settings import MAX_INTEGER, Settings

_LENGTH = "max_position_embeddings"


def with_context(settings: Settings) -> Settings:
    """With the length that the model reaches here, in place of the one that its config states."""
    return _within_plain_attention(_with_yarns_reach(settings))


def _within_plain_attention(settings: Settings) -> Settings:
    """Dual chunk attention, which we lack, is plain attention until it shortens a distance.

    It does so past `chunk_size`, or from its third chunk on. It scales scores past the original
    length.
    """
    chunks = settings.section("dual_chunk_attention_config")
    if not chunks.values:
        return settings
    size = chunks.integer("chunk_size")
    stride = size - chunks.integer("local_size", least=0)
    if stride <= 0:
        raise chunks.invalid("local_size", f"below chunk_size, {size}")
    original = chunks.integer(ORIGINAL_CONTEXT, 0, least=0) or size
    plain = min(size, 2 * stride, original, settings.integer(_LENGTH, 32_768))
    return settings.updated({_LENGTH: plain})


def _with_yarns_reach(settings: Settings) -> Settings:
    """Qwen has its users add YaRN to config.json, and leave the length there as it was."""
    scaling = settings.section(
        "rope_scaling" if settings.get("rope_scaling") else "rope_parameters"
    )
    is_yarn = scaling.get("rope_type", scaling.get("type")) == "yarn"
    if not (is_yarn and "factor" in scaling and ORIGINAL_CONTEXT in scaling):
        return settings
    reach = min(round(scaling.number("factor") * scaling.integer(ORIGINAL_CONTEXT)), MAX_INTEGER)
    return settings.updated({_LENGTH: max(reach, settings.integer(_LENGTH, 32_768))})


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
    bias_flags={"mlp_bias": ("gate", "up", "down")},
    biased=("query", "key", "value"),
    prepare=with_context,
)
GGUF = replace(mistral.GGUF, interleaved_rope=False)

FAMILIES = (Family(name="qwen2", folder=FOLDER, gguf=GGUF, gguf_architecture="qwen2"),)
