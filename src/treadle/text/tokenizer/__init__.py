"""Tokenizers, from a folder, a GGUF file or the caller's own object."""

import os
from pathlib import Path

from treadle.checkpoints import ModelFiles, locate
from treadle.errors import ModelError
from treadle.text.tokenizer.base import Tokenizer
from treadle.text.tokenizer.gguf import tokenizer_from_gguf


def read_tokenizer(files: ModelFiles) -> Tokenizer:
    """The tokenizer of a model that is already located."""
    if not files.gguf:
        from treadle.text.tokenizer.folder import tokenizer_from_file, vocabulary_file

        return tokenizer_from_file(vocabulary_file(files.folder))
    metadata = files.metadata
    try:
        tokenizer = tokenizer_from_gguf(metadata)
    except ModelError as error:
        raise ModelError(f"{files.gguf[0]}: {error}") from error
    if files.manifest:
        from treadle.text.chat.ollama import use_manifest

        use_manifest(tokenizer, files.manifest, metadata)
    return tokenizer


def load_tokenizer(source: str | os.PathLike[str]) -> Tokenizer:
    """Loads a tokenizer without the model's weights, whatever its architecture.

    `source` is anything that `treadle.load` takes, or a `tokenizer.json` or `tokenizer.model` file.
    """
    if isinstance(source, str | os.PathLike):
        path = os.path.expanduser(source)  # noqa: PTH111 (Path's raises for ~nobody)
        if path.endswith((".json", ".model")) and os.path.isfile(path):  # noqa: PTH113
            from treadle.text.tokenizer.folder import tokenizer_from_file

            return tokenizer_from_file(Path(path))
    return read_tokenizer(locate(source, weights=False))


def as_tokenizer(tokenizer: object, vocab_size: int | None = None) -> Tokenizer:
    """Makes a Tokenizer of whatever the caller gave as `tokenizer=`.

    `vocab_size` stands in for an object that does not tell its own.
    """
    if isinstance(tokenizer, Tokenizer):
        return tokenizer
    if isinstance(tokenizer, str | os.PathLike):
        return load_tokenizer(tokenizer)
    from treadle.text.tokenizer.custom import wrap_tokenizer

    return wrap_tokenizer(tokenizer, vocab_size)
