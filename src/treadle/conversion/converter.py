"""Checks a request for a conversion, and carries it out."""

import os
import warnings
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from treadle.architectures.loading import Checkpoint, check_config, lacks_predictor, open_checkpoint
from treadle.checkpoints import ModelFiles, locate, rope
from treadle.checkpoints.contents import FAMILY_KEY
from treadle.checkpoints.settings import MAX_INTEGER
from treadle.checkpoints.transforms import Stack
from treadle.conversion.recipes import Recipe, find_recipe
from treadle.conversion.sources import TRAINED_TYPE, convertible, is_convertible
from treadle.errors import InputError, ModelError
from treadle.options import checks
from treadle.system.atomic import Destination, write_error
from treadle.system.machine import default_threads
from treadle.weights import WEIGHT_TYPES, Progress, Tensor

if TYPE_CHECKING:
    from treadle.checkpoints.adapter_files import AdapterFiles
    from treadle.conversion.encoding import Export
    from treadle.conversion.tuning import Tuning


class Plan(NamedTuple):
    """A file to write."""

    metadata: Mapping[str, Any]
    exports: "Sequence[Export]"
    context: int  # the longest sequence that the model takes
    layers: int  # without any prediction layer
    notice: str  # why llama.cpp will refuse it, if it will


def convert(
    source: str | os.PathLike[str],
    output: str | os.PathLike[str],
    recipe: str | None = None,
    *,
    bits: float | None = None,
    size: int | str | None = None,
    calibration: str | os.PathLike[str] | None = None,
    imatrix: str | os.PathLike[str] | None = None,
    adapter: str | os.PathLike[str] | None = None,
    context: int | None = None,
    threads: int | None = None,
    progress: Progress | None = None,
    allow_differences: bool = False,
) -> Path:
    """Writes a float checkpoint as a GGUF file, which replaces `output` only once it is whole.

    `source` is anything that `treadle.load` takes. Give one of `recipe`, from `RECIPES`; `bits`
    for each weight; or the file's `size`, in bytes or as in "2GiB". The last two are limits, within
    which each tensor's type is chosen by the harm that its rounding does.

    Rounding is fitted to the text in the file `calibration`, or to llama.cpp's `imatrix` file.
    `bits` and `size` without either use text that the model writes.

    `adapter` is a LoRA adapter to merge into the weights, before they are quantised.

    `context` is the length that the file will declare, by default the model's own. A vision tower
    goes beside it, as mmproj-NAME.gguf.

    A model that llama.cpp would run differently is marked for Treadle only, with a warning, so that
    llama.cpp refuses the file. `allow_differences` leaves the mark out.
    """
    from treadle.conversion.mmproj import plan_mmproj

    # What can be refused without the model is refused before a download.
    if [recipe, bits, size].count(None) != 2:
        raise InputError("give exactly one of a recipe (--type), bits and size")
    # Tensors that q8_0 would quantise are those whose types can be chosen.
    chosen, path = find_recipe("q8_0" if recipe is None else recipe), _output_path(output)
    tuning = None
    if any(each is not None for each in (calibration, imatrix, bits, size)):
        from treadle.conversion.tuning import Tuning

        if WEIGHT_TYPES[chosen.base].is_float:
            raise InputError(
                f"{chosen.name} is not quantised, so it needs no calibration or imatrix"
            )
        tuning = Tuning.of(path, calibration, imatrix, bits, size)
    _check_count("context", context)
    _check_count("threads", threads)
    if not isinstance(allow_differences, bool):
        raise InputError(f"allow_differences must be True or False, not {allow_differences!r:.80}")
    adapter_files = None if adapter is None else _open_adapter(adapter, path)
    files = locate(
        source,
        progress=progress,
        check=_check_convertible,
        check_config=check_config,
        wants_mtp=lacks_predictor,
    )
    if files.manifest and files.manifest.adapter:
        if adapter_files:
            raise InputError(f"{files.name} has an adapter of its own, and takes no other")
        adapter_files = _open_adapter(files.manifest.adapter, path)
    if adapter_files:
        from treadle.conversion.merging import AdaptedFiles

        files = AdaptedFiles.of(files, adapter_files)
    snapshot = files.snapshot
    if path.exists() and any(map(path.samefile, filter(None, [*files.paths(), files.mtp]))):
        raise InputError(f"{path} is a file of the model being converted: choose another output")
    write_mmproj = plan_mmproj(files, path, threads or default_threads())
    destination = partial(snapshot.derived_file, path)
    notice = convert_files(
        files,
        destination,
        chosen,
        context=context,
        threads=threads,
        progress=progress,
        allow_differences=allow_differences,
        tuning=tuning,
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
    tuning: "Tuning | None" = None,
) -> str:
    """Writes located files as GGUF. Returns a notice if llama.cpp will refuse the result."""
    # A start that finds its conversion in the cache needs none of these.
    from treadle.conversion.writer import write_gguf

    _check_count("threads", threads)
    threads = threads or default_threads()
    plan = plan_file(files, recipe, context, needs_vocabulary, allow_differences)
    with ExitStack() as stack:
        if tuning:
            from treadle.conversion.tuning import measured

            found = stack.enter_context(measured(files, plan, tuning, threads, progress))
            plan = found.fitted(tuning)
        write_gguf(destination, plan.metadata, plan.exports, threads, progress)
    return plan.notice


def plan_file(
    files: ModelFiles,
    recipe: Recipe,
    context: int | None = None,
    needs_vocabulary: bool = True,
    allow_differences: bool = False,
) -> Plan:
    """The keys and tensors that a recipe gives."""
    from treadle.conversion.metadata import gguf_metadata, vocabulary_keys
    from treadle.conversion.portability import make_portable

    checkpoint = _as_written(open_floats(files), context)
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
        metadata, notice = make_portable(metadata, checkpoint, own_tokenizer)
    context = min(checkpoint.config.context, context or MAX_INTEGER)
    return Plan(
        metadata, _plan_exports(checkpoint, recipe), context, checkpoint.config.num_layers, notice
    )


def _as_written(checkpoint: Checkpoint, context: int | None) -> Checkpoint:
    """The same model in the form that llama.cpp runs, declaring `context` if that is given."""
    config, tensors = checkpoint.config, dict(checkpoint.tensors)
    if rewrite := checkpoint.family.for_llama_cpp:
        config, tensors = rewrite(config, tensors)
    if context is not None:
        config = replace(config, trained_context=context)
        if table := tensors.get("position_embedding"):
            if context > table.shape[0]:
                raise InputError(
                    f"context={context} exceeds the model's {table.shape[0]} positions"
                )
            tensors["position_embedding"] = table.rows(0, context)
    return replace(checkpoint, config=config, tensors=tensors)


def _plan_exports(checkpoint: Checkpoint, recipe: Recipe) -> "list[Export]":
    """Each tensor's name and type in the file, in the order of the layers."""
    from treadle.conversion.encoding import Export

    def place(name: str) -> tuple[int, str]:
        return (int(name.split(".")[1]) if name.startswith("layers.") else -1), name

    config, table, exports = checkpoint.config, checkpoint.family.table, []
    for name, values in rope.gguf_tensors(config.rope, config.rope_tensors).items():
        vector = Tensor.of(np.array(values), name)
        exports.append(Export(name, (vector,), vector.shape, vector.type))
    outgoing = table.write(dict(checkpoint.tensors), config, "gguf")
    for name in sorted(outgoing, key=place):
        source, stored = outgoing[name], table.stored_name(name, "gguf")
        kind = recipe.type_of(name, source.shape, config)
        parts = source.parts if isinstance(source, Stack) else (source,)
        if parts[0].type.name == TRAINED_TYPE:
            kind = parts[0].type
        elif name.endswith(".bias") or ((row := table.row(name)) and not row.quantized):
            kind = WEIGHT_TYPES["F32"]
        exports.append(Export(stored, parts, source.shape, kind))
    return exports


def _check_convertible(files: ModelFiles) -> None:
    from treadle.conversion.metadata import vocabulary_keys

    vocabulary_keys(files, open_floats(files).config.vocab_size)


def open_floats(files: ModelFiles) -> Checkpoint:
    """A checkpoint that can be converted: whole, and not yet quantised.

    It has any prediction layer, unless that alone is quantised.
    """
    checkpoint = open_checkpoint(files, predictor=True)
    if not all(map(is_convertible, checkpoint.predictor_tensors.values())):
        checkpoint = checkpoint.with_predictor({})
    checkpoint = replace(checkpoint, tensors=convertible(files.name, checkpoint.tensors))
    checkpoint.trace()  # refuses a missing, unused or misshapen tensor
    from treadle.conversion.merging import AdaptedFiles

    return files.merged(checkpoint) if isinstance(files, AdaptedFiles) else checkpoint


def _open_adapter(source: str | os.PathLike[str], output: Path) -> "AdapterFiles":
    from treadle.checkpoints.adapter_files import open_adapter

    checks.path("adapter", source)
    files = open_adapter(source)
    if output.exists() and output.samefile(files.file.path):
        raise InputError(f"{output} is the adapter being merged: choose another output")
    return files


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
