"""Checks a request for a conversion, and carries it out."""

import os
import warnings
from dataclasses import replace
from functools import partial
from pathlib import Path

from treadle.architectures import trace
from treadle.atomic import Destination, atomic_file, write_error
from treadle.checkpoints import Checkpoint, ModelFiles, locate, open_checkpoint
from treadle.checkpoints.settings import MAX_INTEGER
from treadle.config import ModelConfig
from treadle.conversion.recipes import Recipe, find_recipe
from treadle.errors import InputError, ModelError
from treadle.machine import default_threads
from treadle.weights import Progress


def convert(
    source: str | os.PathLike[str],
    output: str | os.PathLike[str],
    recipe: str,
    *,
    context: int | None = None,
    threads: int | None = None,
    progress: Progress | None = None,
) -> Path:
    """Writes a float checkpoint as a GGUF file, which replaces `output` only once it is whole.

    `source` is anything that `treadle.load` takes, and `recipe` is one of `RECIPES`. `context` is
    the length that the file will declare, by default the model's own. A vision tower goes beside
    it, as mmproj-NAME.gguf. A warning names any setting that llama.cpp would ignore.
    """
    from treadle.conversion.departures import ignored_by_llama_cpp
    from treadle.conversion.mmproj import plan_mmproj

    # What can be refused without the model is refused before a download.
    chosen, path = find_recipe(recipe), _output_path(output)
    _check_count("context", context)
    _check_count("threads", threads)
    files = locate(source, progress=progress)
    if path.exists() and any(map(path.samefile, files.paths())):
        raise InputError(f"{path} is a file of the model being converted: choose another output")
    write_mmproj = plan_mmproj(files, path, threads or default_threads())
    destination = partial(atomic_file, path)
    config = convert_files(
        files, destination, chosen, context=context, threads=threads, progress=progress
    )
    if write_mmproj:
        write_mmproj()
    if ignored := ignored_by_llama_cpp(config):
        warnings.warn(
            f"llama.cpp ignores this model's {' and '.join(ignored)}, so its results from "
            f"{path.name} can differ from the original's; Treadle is not affected",
            stacklevel=2,
        )
    return path


def convert_files(
    files: ModelFiles,
    destination: Destination,
    recipe: Recipe,
    *,
    context: int | None = None,
    threads: int | None = None,
    progress: Progress | None = None,
    needs_vocabulary: bool = True,
) -> ModelConfig:
    # A start that finds its conversion in the cache needs none of these.
    from treadle.conversion.metadata import gguf_metadata, vocabulary_keys
    from treadle.conversion.tensors import plan_exports
    from treadle.conversion.writer import write_gguf

    _check_count("threads", threads)
    checkpoint = _open_floats(files)
    if context is not None:
        checkpoint = replace(checkpoint, config=replace(checkpoint.config, trained_context=context))
    try:
        vocabulary = vocabulary_keys(files, checkpoint.config.vocab_size)
    except ModelError:
        if needs_vocabulary:
            raise
        vocabulary = {}
    metadata = gguf_metadata(files, checkpoint, vocabulary, recipe)
    exports = plan_exports(checkpoint, recipe)
    write_gguf(destination, metadata, exports, threads or default_threads(), progress)
    return checkpoint.config


def _open_floats(files: ModelFiles) -> Checkpoint:
    checkpoint = open_checkpoint(files)
    for tensor in checkpoint.tensors.values():
        if not tensor.type.is_float:
            raise ModelError(
                f"{files.name} is already quantised ({tensor.name} is {tensor.type.name}), and "
                "converting it would keep that error: start from its F32, F16 or BF16 original"
            )
    trace(checkpoint.config, checkpoint.tensors)  # refuses a missing, unused or misshapen tensor
    return checkpoint


def _output_path(output: object) -> Path:
    text = os.fspath(output) if isinstance(output, str | os.PathLike) else None
    if not isinstance(text, str) or not text or "\0" in text:
        raise InputError(f"the output must be a file's path, not {output!r}")
    path = Path(os.path.expanduser(text))  # noqa: PTH111 (Path's own raises for "~nobody")
    try:
        if text.endswith(os.sep) or (path.exists() and not path.is_file()):
            raise InputError(f"the output must be a regular file, which {text} is not")
        if not path.parent.is_dir():
            raise InputError(f"cannot write {path}: there is no folder {path.parent}")
    except OSError as cause:
        raise write_error(path, cause) from cause
    return path


def _check_count(name: str, value: object) -> None:
    if value is not None and (type(value) is not int or not 1 <= value <= MAX_INTEGER):
        raise InputError(f"{name} must be a whole number from 1 to {MAX_INTEGER:,}, not {value!r}")
