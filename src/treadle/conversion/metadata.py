"""The keys of a converted file, in the spellings that both llama.cpp and our reader take."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from treadle.checkpoints import Checkpoint, ModelFiles, names
from treadle.config import ModelConfig
from treadle.conversion.recipes import Recipe
from treadle.text.gguf_export import gguf_vocabulary
from treadle.text.tokenizer import UNMISTAKABLE_END_NAMES

_SAMPLING_KEYS = {
    "temperature": ("temp", np.float32),
    "top_k": ("top_k", np.int32),
    "top_p": ("top_p", np.float32),
    "min_p": ("min_p", np.float32),
    "repetition_penalty": ("penalty_repeat", np.float32),
}
_END_KEYS = [f"tokenizer.ggml.{name}_token_id" for name in ("eos", "eot", "eom")]
_ALL_ENDS_KEY = "tokenizer.ggml.eos_token_ids"  # our own, since the standard keys hold three
_BLOCK_LAYOUT_VERSION = 2


def vocabulary_keys(files: ModelFiles, vocab_size: int) -> dict[str, Any]:
    if files.gguf:
        return {key: value for key, value in files.metadata.items() if key.startswith("tokenizer.")}
    return gguf_vocabulary(files, vocab_size)


def gguf_metadata(
    files: ModelFiles, checkpoint: Checkpoint, vocabulary: Mapping[str, Any], recipe: Recipe
) -> dict[str, Any]:
    """A GGUF source's own keys, such as its licence, are kept unless they describe its layout."""
    config = checkpoint.config
    outdated = ("split.", "general.alignment", f"{config.architecture}.")
    keys = {"general.architecture": config.architecture, "general.name": files.name}
    keys |= {key: value for key, value in files.metadata.items() if not key.startswith(outdated)}
    return {
        **keys,
        "general.type": "model",
        "general.file_type": recipe.file_type,
        "general.quantization_version": _BLOCK_LAYOUT_VERSION,
        **{
            f"general.sampling.{key}": kind(checkpoint.generation[option])
            for option, (key, kind) in _SAMPLING_KEYS.items()
            if option in checkpoint.generation
        },
        **{f"{config.architecture}.{key}": value for key, value in _model_keys(config).items()},
        **vocabulary,
        **_end_keys(config.eos_token_ids, vocabulary),
    }


def _model_keys(config: ModelConfig) -> dict[str, Any]:
    spellings = names.GGUF[config.architecture].keys
    settings = vars(config) | {"value_dim": config.head_dim}
    keys = {key: settings[name] for name, key in spellings.items() if name in settings}
    keys |= {"rope.freq_base": float(config.rope.theta), "rope.dimension_count": config.rope.dims}
    if config.rope.magnitude != 1:
        keys["rope.scaling.attn_factor"] = config.rope.magnitude
    return keys


def _end_keys(end_ids: tuple[int, ...], vocabulary: Mapping[str, Any]) -> dict[str, Any]:
    """Gives a key to each end id that has none and that readers would not know by its name."""
    tokens = vocabulary.get("tokenizer.ggml.tokens", [])
    keys = {key: vocabulary[key] for key in _END_KEYS if key in vocabulary}

    def is_known(token_id: int) -> bool:
        return token_id < len(tokens) and tokens[token_id] in UNMISTAKABLE_END_NAMES

    spare = [key for key in _END_KEYS if key not in keys]
    spare += [key for key in _END_KEYS[1:] if key in keys and is_known(keys[key])]
    unknown = [i for i in end_ids if i not in keys.values() and not is_known(i)]
    keys |= zip(spare, unknown, strict=False)
    if not set(end_ids) <= set(keys.values()):
        keys[_ALL_ENDS_KEY] = np.array(end_ids, np.int32)
    return keys
