"""The keys of a converted file, in the spellings that both llama.cpp and our reader take."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from treadle.checkpoints import Checkpoint, ModelFiles
from treadle.checkpoints.families import FAMILY_KEY, find_family
from treadle.checkpoints.family import Family
from treadle.checkpoints.from_gguf import ALL_ENDS_KEY, END_KEYS, SAMPLING_KEYS
from treadle.config import ModelConfig
from treadle.conversion import rope_keys
from treadle.conversion.recipes import Recipe
from treadle.text.tokenizing.gguf_export import gguf_vocabulary
from treadle.text.tokenizing.tokenizer import UNMISTAKABLE_END_NAMES

_BLOCK_LAYOUT_VERSION = 2
_PHI_3_TOKENS = {"<unk>", "<s>", "</s>", "<|endoftext|>"}


def vocabulary_keys(files: ModelFiles, vocab_size: int) -> dict[str, Any]:
    if files.gguf:
        return {key: value for key, value in files.metadata.items() if key.startswith("tokenizer.")}
    return gguf_vocabulary(files, vocab_size)


def gguf_metadata(
    files: ModelFiles, checkpoint: Checkpoint, vocabulary: Mapping[str, Any], recipe: Recipe
) -> dict[str, Any]:
    """A GGUF source's own keys, such as its licence, are kept unless they describe its layout."""
    config = checkpoint.config
    family = find_family(config.architecture)
    architecture = family.gguf_architecture
    outdated = ("split.", "general.alignment", "treadle.", f"{architecture}.")
    keys = {"general.architecture": architecture, "general.name": files.name}
    keys |= {key: value for key, value in files.metadata.items() if not key.startswith(outdated)}
    if not _can_bear(str(keys["general.name"]), vocabulary):
        del keys["general.name"]
    return {
        **keys,
        "general.type": "model",
        "general.file_type": recipe.file_type,
        "general.quantization_version": _BLOCK_LAYOUT_VERSION,
        **{
            SAMPLING_KEYS[option]: np.int32(value) if option == "top_k" else np.float32(value)
            for option, value in checkpoint.generation.items()
        },
        **{f"{architecture}.{key}": value for key, value in _model_keys(family, config).items()},
        FAMILY_KEY: family.name,
        **vocabulary,
        **_end_keys(config.eos_token_ids, vocabulary),
    }


def _can_bear(name: str, vocabulary: Mapping[str, Any]) -> bool:
    """llama.cpp refuses a file that is named after Phi-3 and lacks that model's tokens."""
    if not re.search("phi-?3", name, re.IGNORECASE):
        return True
    return _PHI_3_TOKENS.issubset(vocabulary.get("tokenizer.ggml.tokens", ()))


def _model_keys(family: Family, config: ModelConfig) -> dict[str, Any]:
    settings = vars(config) | vars(config.block) | {"value_dim": config.head_dim}
    settings["window"] = next(filter(None, config.windows), None)
    if None in config.windows:
        kinds = ["sliding_attention" if window else "full_attention" for window in config.windows]
        settings["layer_types"] = kinds
    keys = {key: settings.get(name) for name, key in family.gguf.keys.items()}
    keys |= rope_keys.keys(family, config.rope)
    keys |= family.gguf_keys(config)
    return {key: value for key, value in keys.items() if value is not None}


def _end_keys(end_ids: tuple[int, ...], vocabulary: Mapping[str, Any]) -> dict[str, Any]:
    """Gives a key to each end id that has none and that readers would not know by its name."""
    tokens = vocabulary.get("tokenizer.ggml.tokens", [])
    keys = {key: vocabulary[key] for key in END_KEYS if key in vocabulary}

    def is_known(token_id: int) -> bool:
        return token_id < len(tokens) and tokens[token_id] in UNMISTAKABLE_END_NAMES

    spare = [key for key in END_KEYS if key not in keys]
    spare += [key for key in END_KEYS[1:] if key in keys and is_known(keys[key])]
    unknown = [i for i in end_ids if i not in keys.values() and not is_known(i)]
    keys |= zip(spare, unknown, strict=False)
    if not set(end_ids) <= set(keys.values()):
        keys[ALL_ENDS_KEY] = np.array(end_ids, np.int32)
    return keys
