"""Opens a model's files as its family declares them, and traces it."""

import re
import warnings
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from treadle.architectures import families
from treadle.architectures.decoder import DecoderConfig, Reader
from treadle.architectures.family import EXTRA_KEY, Family
from treadle.architectures.hparams import ConfigReader
from treadle.architectures.tensor_rows import RotaryPairs, Tensors
from treadle.checkpoints import awq, rope
from treadle.checkpoints.contents import FolderContents, Format, GgufContents, read_contents
from treadle.checkpoints.files import ModelFiles
from treadle.checkpoints.gguf_file import ROPE_TENSORS
from treadle.config import Rope
from treadle.errors import ModelError
from treadle.graph import LOGITS, Graph, Trace, Value
from treadle.weights import WEIGHT_TYPES, Tensor, Weights


@dataclass(frozen=True, eq=False, repr=False)
class Checkpoint:
    """A model as its files give it, whatever their format."""

    family: Family
    config: DecoderConfig
    tensors: Mapping[str, Tensor]  # by our names, or by their own if they have no row
    generation: Mapping[str, Any]  # the sampling options that the model itself sets

    def trace(self) -> Trace:
        """Records the model's ops. A missing, unused or misshapen tensor is an error."""
        graph, weights, config = Graph(), Weights(self.tensors), self.config
        result = self.family.forward(graph, weights, config)
        outputs = result if isinstance(result, Mapping) else {LOGITS: result}
        logits = outputs.get(LOGITS)
        has_logits = isinstance(logits, Value) and logits.width == config.vocab_size
        # Only a built-in family may do without logits, as an encoder would.
        if not has_logits and (LOGITS in outputs or self.family.registration):
            raise ModelError(
                f"architecture {config.architecture!r} must return a value with "
                f"{config.vocab_size} logits a row, not {logits!r}"
            )
        weights.check_all_taken()
        return graph.finish(outputs)


def open_checkpoint(
    files: ModelFiles,
    *,
    architecture: str | None = None,
    rope_scaling: Mapping[str, Any] | None = None,
    context: int | None = None,
) -> Checkpoint:
    """Maps a model's weights and checks its config. The weights are read only when asked for.

    `architecture` is what the caller expects. `rope_scaling`, in Hugging Face's spelling, replaces
    the model's own, and makes the context the length that it reaches. `context` is the length
    that the caller asks for, by which LongRoPE chooses its factors.
    """
    contents = read_contents(files)
    family, format, settings = (
        _supported(contents, architecture),
        contents.format,
        contents.settings,
    )
    tensors = _renamed(contents.tensors(), family, format)
    tensors = awq.apply_activation_scales(tensors | _renamed(files.replacements, family, format))

    reader = ConfigReader(family.config, settings, format, tensors)
    if format == "hf":
        _settle_head(tensors, family, reader.tied_head)
    if "embedding" not in tensors:
        raise ModelError(f"the model has no tensor {family.table.stored_name('embedding', format)}")
    Weights(tensors).take("embedding", reader.vocab_size, reader.hidden_size)
    _drop_predictors(tensors, reader)
    family.table.check_biases(tensors, settings, format)

    rotary, reach = _own_rope(reader, family), reader.trained_context
    if rope_scaling is not None:
        rotary, reach = rope.override(rotary, rope_scaling, reach)
    rotary, reach = rope.fix_factors(rotary, context, reach)
    for name in ROPE_TENSORS if format == "gguf" else ():
        tensors.pop(name, None)
    config = reader.config(
        architecture=family.name,
        rope=rotary,
        context=reach,
        tied_head="head" not in tensors,
        predictor_layers=0,  # none is left
        eos_token_ids=_usable_ids(contents.end_ids(), reader.vocab_size),
        weight_types=_bytes_by_type(tensors),
        extra=_extra(reader, family),
    )
    generation = contents.sampling()
    if banned := [i for i in contents.suppressed_ids() if 0 <= i < config.vocab_size]:
        generation["logit_bias"] = dict.fromkeys(banned, -np.inf)
    return Checkpoint(family, config, family.table.read(tensors, config, format), generation)


def check_config(folder: Path, listing: Collection[str]) -> None:
    """Refuses a model from its config alone, before the weights in `listing` are downloaded."""
    _supported(FolderContents(folder, listing))


def family_of(files: ModelFiles) -> Family:
    """A model's family, from its config or its GGUF header alone."""
    return families.find(read_contents(files))


def revision(files: ModelFiles) -> str:
    """The `Family.revision` of these files, which is empty unless their family is registered."""
    return family_of(files).revision if families.REGISTERED else ""


def _supported(contents: FolderContents | GgufContents, expected: str | None = None) -> Family:
    """The family of a model whose settings it implements."""
    family = families.find(contents, expected)
    own_keys = family.registration.settings if family.registration else ()
    reader = ConfigReader(family.config, contents.settings, contents.format)
    reader.refuse_unsupported(own_keys if contents.format == "hf" else ())
    return family


def _renamed(stored: Mapping[str, Tensor], family: Family, format: Format) -> Tensors:
    ignored = re.compile(family.ignored + (f"|^{family.vision.prefix}" if family.vision else ""))
    kept = {name: tensor for name, tensor in stored.items() if not ignored.search(name)}
    for name, tensor in kept.items():
        if tensor.type.name not in WEIGHT_TYPES:
            raise ModelError(
                f"tensor {name} has type {tensor.type.name}, which is not supported "
                "(supported: F32, F16, BF16)"
            )
    return family.table.rename(kept, format)


def _settle_head(tensors: Tensors, family: Family, is_tied: bool) -> None:
    """Leaves a head only where it is a matrix of its own."""
    if "head" not in tensors:
        if not is_tied:
            raise ModelError(
                f"the model has no tensor {family.table.stored_name('head', 'hf')}, "
                "and its config does not tie the head to the embedding"
            )
    elif is_tied and "embedding" not in tensors:
        tensors["embedding"] = tensors.pop("head")
    # As in Transformers, a stored head that differs from the embedding outranks the config.
    elif is_tied and _look_equal(tensors["head"], tensors["embedding"]):
        del tensors["head"]


def _look_equal(first: Tensor, second: Tensor) -> bool:
    """Compares 64 spans from end to end, since reading both matrices would delay every start."""
    if (first.type, first.shape) != (second.type, second.shape):
        return False
    a, b, span = first.read(), second.read(), 1 << 14
    starts = np.linspace(0, max(len(a) - span, 0), 64).astype(np.int64)
    return all(np.array_equal(a[at : at + span], b[at : at + span]) for at in starts)


def _drop_predictors(tensors: Tensors, reader: Reader) -> None:
    """Removes the layers, stored after the model's own, that predict further tokens."""
    predictors = range(reader.num_layers, reader.num_layers + reader.predictor_layers)
    for name in list(tensors) if predictors else ():
        layer = re.match(r"(?:model\.layers|layers|blk)\.([0-9]{1,9})\.", name)
        if layer and int(layer[1]) in predictors:
            del tensors[name]


def _own_rope(reader: Reader, family: Family) -> Rope:
    """The model's RoPE, for queries and keys in the order in which they are stored."""
    if not reader.rotates:
        return Rope(rope.DEFAULT_THETA, 0)
    own: Rope = reader.rope
    transforms = (row.transform(reader.format) for row in family.table.rows.values())
    is_paired = any(isinstance(transform, RotaryPairs) for transform in transforms)
    return replace(own, interleaved=True) if is_paired else own


def _extra(reader: Reader, family: Family) -> dict[str, Any]:
    """The values of the settings that a registration added."""
    defaults = family.registration.settings if family.registration else {}
    if reader.format == "gguf":
        return {**defaults, **reader.settings.json(EXTRA_KEY)}
    return {key: reader.settings.get(key, default) for key, default in defaults.items()}


def _usable_ids(ids: list[int], vocab_size: int) -> tuple[int, ...]:
    for token in ids:
        if not 0 <= token < vocab_size:
            warnings.warn(
                f"end token {token} is outside the vocabulary of {vocab_size:,} and is left out",
                stacklevel=2,
            )
    return tuple(dict.fromkeys(token for token in ids if 0 <= token < vocab_size))


def _bytes_by_type(tensors: Tensors) -> dict[str, int]:
    """The bytes stored in each type, the commonest first."""
    sizes: Counter[str] = Counter()
    for tensor in tensors.values():
        sizes[tensor.type.name] += tensor.nbytes
    return dict(sizes.most_common())
