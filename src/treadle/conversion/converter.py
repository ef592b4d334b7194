"""Checks a request for a conversion, and carries it out."""

import os
import warnings
from dataclasses import replace
from functools import partial
from pathlib import Path

from treadle.architectures import trace
from treadle.checkpoints import Checkpoint, ModelFiles, locate, open_checkpoint
from treadle.checkpoints.families import FAMILY_KEY
from treadle.checkpoints.settings import MAX_INTEGER
from treadle.conversion.checked import checked_file
from treadle.conversion.recipes import Recipe, find_recipe
from treadle.errors import InputError, ModelError
from treadle.system.atomic import Destination, write_error
from treadle.system.machine import default_threads
from treadle.weights import Progress


def convert(
    source: str | os.PathLike[str],
    output: str | os.PathLike[str],
    recipe: str,
    *,
    context: int | None = None,
    threads: int | None = None,
    progress: Progress | None = None,
    allow_differences: bool = False,
) -> Path:
    """Writes a float checkpoint as a GGUF file, which replaces `output` only once it is whole.

    `source` is anything that `treadle.load` takes, and `recipe` is one of `RECIPES`. `context` is
    the length that the file will declare, by default the model's own. A vision tower goes beside
    it, as mmproj-NAME.gguf.

    A model that llama.cpp would run differently is marked for Treadle only, with a warning, so that
    llama.cpp refuses the file. `allow_differences` leaves the mark out.
    """
    from treadle.conversion.mmproj import plan_mmproj

    # What can be refused without the model is refused before a download.
    chosen, path = find_recipe(recipe), _output_path(output)
    _check_count("context", context)
    _check_count("threads", threads)
    if not isinstance(allow_differences, bool):
        raise InputError(f"allow_differences must be True or False, not {allow_differences!r:.80}")
    files = locate(source, progress=progress, check=_check_convertible)
    snapshot = files.snapshot
    if path.exists() and any(map(path.samefile, files.paths())):
        raise InputError(f"{path} is a file of the model being converted: choose another output")
    write_mmproj = plan_mmproj(files, path, threads or default_threads())
    destination = partial(checked_file, path, snapshot)
    notice = convert_files(
        files,
        destination,
        chosen,
        context=context,
        threads=threads,
        progress=progress,
        allow_differences=allow_differences,
    )
    if write_mmproj:
        write_mmproj()
    if notice:
        warnings.warn(notice, stacklevel=2)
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
    allow_differences: bool = False,
) -> str:
    """Returns what the user should know about the file in llama.cpp, if anything."""
    # A start that finds its conversion in the cache needs none of these.
    from treadle.conversion.metadata import gguf_metadata, vocabulary_keys
    from treadle.conversion.portability import make_portable
    from treadle.conversion.tensors import plan_exports, with_usual_scores
    from treadle.conversion.writer import write_gguf

    _check_count("threads", threads)
    checkpoint = with_usual_scores(open_floats(files))
    if context is not None:
        checkpoint = replace(checkpoint, config=replace(checkpoint.config, trained_context=context))
    try:
        vocabulary = vocabulary_keys(files, checkpoint.config.vocab_size)
    except (InputError, ModelError):
        if needs_vocabulary:
            raise
        vocabulary = {}
    metadata = gguf_metadata(files, checkpoint, vocabulary, recipe)
    notice = ""
    if not allow_differences:
        own_tokenizer = not files.gguf or FAMILY_KEY in files.metadata
        metadata, notice = make_portable(metadata, checkpoint.config, own_tokenizer)
    exports = plan_exports(checkpoint, recipe)
    write_gguf(destination, metadata, exports, threads or default_threads(), progress)
    return notice


def _check_convertible(files: ModelFiles) -> None:
    from treadle.conversion.metadata import vocabulary_keys

    vocabulary_keys(files, open_floats(files).config.vocab_size)


def open_floats(files: ModelFiles) -> Checkpoint:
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
