"""The keys of a converted file, in the spellings that both llama.cpp and our reader take."""

import json
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from treadle.architectures.family import EXTRA_KEY
from treadle.architectures.hparams import gguf_keys
from treadle.architectures.loading import Checkpoint
from treadle.architectures.rewrites import rewrite_keys
from treadle.checkpoints import ModelFiles
from treadle.checkpoints.contents import (
    ALL_ENDS_KEY,
    END_KEYS,
    FAMILY_KEY,
    SAMPLING_KEYS,
    SUPPRESSED_KEY,
)
from treadle.conversion.recipes import Recipe
from treadle.text.tokenizer.base import UNMISTAKABLE_END_NAMES
from treadle.text.tokenizer.gguf import (
    FLAG_KEYS,
    KIND_KEY,
    PRE_KEY,
    TREADLE_ONLY,
    flagged_ids,
    is_named_phi3,
    phi3_stripping,
    pre_tokenizer_name,
)
from treadle.text.tokenizer.gguf_export import gguf_vocabulary
from treadle.text.tokenizer.ollama_vocabulary import usual_vocabulary

_BLOCK_LAYOUT_VERSION = 2
_TOKENS_KEY = "tokenizer.ggml.tokens"
_PHI_3_TOKENS = {"<unk>", "<s>", "</s>", "<|endoftext|>"}  # llama.cpp needs these with that name


def vocabulary_keys(files: ModelFiles, vocab_size: int) -> dict[str, Any]:
    """The "tokenizer." keys, made from a folder's tokenizer or copied from a GGUF source."""
    if not files.gguf:
        # Unless told not to, llama.cpp's decoding may drop the space before a punctuation mark.
        return gguf_vocabulary(files, vocab_size) | {"tokenizer.ggml.clean_spaces": False}
    metadata = usual_vocabulary(files.metadata)
    keys = {key: value for key, value in metadata.items() if key.startswith("tokenizer.")}
    if KIND_KEY in keys:
        keys[KIND_KEY] = str(keys[KIND_KEY]).removesuffix(TREADLE_ONLY)
    # The copy states what a reader had to recognise in the source.
    if keys.get(KIND_KEY) == "gpt2":
        keys[PRE_KEY] = pre_tokenizer_name(metadata)
    for flag, ids in flagged_ids(metadata).items() if _TOKENS_KEY in keys else ():
        keys[FLAG_KEYS[flag]] = np.array(sorted(ids), np.int32)
    return keys


def gguf_metadata(
    files: ModelFiles, checkpoint: Checkpoint, vocabulary: Mapping[str, Any], recipe: Recipe
) -> dict[str, Any]:
    """All the keys. A GGUF source's own, such as its licence, stay unless they are outdated."""
    config, family = checkpoint.config, checkpoint.family
    architecture, model_keys = family.gguf_name(config), gguf_keys(config)
    if family.registration:
        model_keys[EXTRA_KEY] = json.dumps(dict(config.extra))
    # The source may have another name for its architecture, as Ollama's files do.
    own = (
        "general.architecture",
        f"{architecture}.",
        f"{files.metadata.get('general.architecture')}.",
    )
    outdated = ("split.", "tokenizer.", "general.alignment", "treadle.", *own)
    keys = {"general.architecture": architecture, "general.name": files.name}
    keys |= {key: value for key, value in files.metadata.items() if not key.startswith(outdated)}
    keys["general.name"] = _fitting_name(str(keys["general.name"]), vocabulary)
    return {
        **keys,
        "general.type": "model",
        "general.file_type": recipe.file_type,
        "general.quantization_version": _BLOCK_LAYOUT_VERSION,
        **dict(_generation_key(*option) for option in checkpoint.generation.items()),
        **{f"{architecture}.{key}": value for key, value in model_keys.items()},
        FAMILY_KEY: family.name,
        **rewrite_keys(files, checkpoint),
        **vocabulary,
        **_end_keys(config.eos_token_ids, vocabulary),
    }


def _generation_key(option: str, value: Any) -> tuple[str, Any]:
    if option == "logit_bias":  # a model's own only bans tokens
        return SUPPRESSED_KEY, np.array(list(value), np.int32)
    return SAMPLING_KEYS[option], np.int32(value) if option == "top_k" else np.float32(value)


def _fitting_name(name: str, vocabulary: Mapping[str, Any]) -> str:
    """llama.cpp takes from a model's name which tokens swallow whitespace."""
    tokens = vocabulary.get(_TOKENS_KEY, ())
    stripping = set(vocabulary.get(FLAG_KEYS["rstrip"], ()))
    types = vocabulary.get("tokenizer.ggml.token_type", ())
    if stripping and _PHI_3_TOKENS.issubset(tokens) and stripping == phi3_stripping(tokens, types):
        return name if is_named_phi3(name) else f"{name} (phi3)"
    return re.sub("(?i)(?<=phi)-?(?=3)|(?<=modern)-(?=bert)", " ", name)


def unstated_ends(end_ids: tuple[int, ...], keys: Mapping[str, Any]) -> list[int]:
    """The end ids that have no standard key, and that readers would not know by their names."""
    stated = [keys.get(key) for key in END_KEYS]
    return [i for i in end_ids if i not in stated and not _is_known_end(i, keys)]


def _is_known_end(token_id: int, vocabulary: Mapping[str, Any]) -> bool:
    tokens = vocabulary.get(_TOKENS_KEY, [])
    return token_id < len(tokens) and tokens[token_id] in UNMISTAKABLE_END_NAMES


def _end_keys(end_ids: tuple[int, ...], vocabulary: Mapping[str, Any]) -> dict[str, Any]:
    """Gives a key to each end id that needs one."""
    keys = {key: vocabulary[key] for key in END_KEYS if key in vocabulary}
    spare = [key for key in END_KEYS if key not in keys]
    spare += [key for key in END_KEYS[1:] if key in keys and _is_known_end(keys[key], vocabulary)]
    keys |= zip(spare, unstated_ends(end_ids, vocabulary), strict=False)
    if not set(end_ids) <= set(keys.values()):
        keys[ALL_ENDS_KEY] = np.array(end_ids, np.int32)
    return keys
