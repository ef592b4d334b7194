"""Opens a model's files as its family declares them, and traces it."""

import re
import warnings
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from treadle.architectures import families, prediction
from treadle.architectures.decoder import GGUF_PREDICTORS, DecoderConfig, Reader
from treadle.architectures.family import EXTRA_KEY, Family
from treadle.architectures.hparams import ConfigReader
from treadle.architectures.pooling import PoolingConfig
from treadle.architectures.tensor_rows import RotaryPairs, Tensors
from treadle.checkpoints import layout, rope
from treadle.checkpoints.contents import FolderContents, Format, GgufContents, read_contents
from treadle.checkpoints.files import ModelFiles
from treadle.checkpoints.gguf_file import ROPE_TENSORS
from treadle.checkpoints.quantized import awq
from treadle.checkpoints.quantized.activation_order import sort_hidden_features
from treadle.config import Rope
from treadle.errors import ModelError
from treadle.graph import LOGITS, Graph, Trace, Value
from treadle.graph.prediction import HIDDEN_STATES, PredictingTrace
from treadle.weights import WEIGHT_TYPES, Tensor, Weights


@dataclass(frozen=True, eq=False, repr=False)
class Checkpoint:
    """A model as its files give it, whatever their format."""

    family: Family
    config: DecoderConfig
    tensors: Mapping[str, Tensor]  # by our names, or by their own if they have no row
    generation: Mapping[str, Any]  # the sampling options that the model itself sets
    rescaled: frozenset[str] = frozenset()  # matrices that have taken in AWQ's activation scales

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
        trace = graph.finish(outputs)
        if self.family.predictor and config.predictor_layers:
            hidden = trace.ops[-1].inputs[0]  # what the head multiplies
            predictor = prediction.record(self.family.predictor, weights, config)
            trace = PredictingTrace(trace.ops, {**outputs, HIDDEN_STATES: hidden}, predictor)
        weights.check_all_taken()
        return trace

    @property
    def predictor_tensors(self) -> Tensors:
        """Those of the prediction layer, if it was opened."""
        own = f"layers.{self.config.num_layers}."
        names = self.tensors if self.config.predictor_layers else ()
        return {name: self.tensors[name] for name in names if name.startswith(own)}

    def with_predictor(self, tensors: Tensors) -> "Checkpoint":
        """The same model with these tensors for a prediction layer, or with no such layer."""
        old = self.predictor_tensors
        kept = {name: tensor for name, tensor in self.tensors.items() if name not in old}
        config = replace(self.config, predictor_layers=int(bool(tensors)))
        return replace(self, config=config, tensors=kept | tensors)


def open_checkpoint(
    files: ModelFiles,
    *,
    architecture: str | None = None,
    rope_scaling: Mapping[str, Any] | None = None,
    context: int | None = None,
    predictor: bool = False,
) -> Checkpoint:
    """Maps a model's weights and checks its config. The weights are read only when asked for.

    `architecture` is what the caller expects. `rope_scaling`, in Hugging Face's spelling, replaces
    the model's own, and makes the context the length that it reaches. `context` is the length
    that the caller asks for, by which LongRoPE chooses its factors. With `predictor`, a prediction
    layer is opened too, if the files have one that can run.
    """
    contents = read_contents(files)
    family, format, settings = (
        _supported(contents, architecture),
        contents.format,
        contents.settings,
    )
    stored = contents.tensors()
    tensors = family.table.without_idle_biases(_renamed(stored, family, format), settings)
    unscaled = tensors | _renamed(files.replacements, family, format)
    tensors = awq.apply_activation_scales(unscaled)
    rescaled = frozenset(name for name, t in tensors.items() if unscaled.get(name, t) is not t)

    if files.gguf and layout.is_mtp(files.gguf[0].name) and not _has_layer(tensors, "layers.0."):
        raise ModelError(
            f"{files.gguf[0].name} holds only a prediction layer: "
            "give the model's own file, which finds this one beside it"
        )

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
        predictor_layers=0,  # until one is opened
        eos_token_ids=_usable_ids(contents.end_ids(), reader.vocab_size),
        weight_types=_bytes_by_type(tensors),
        extra=_extra(reader, family),
    )
    if files.may_lack_modules and isinstance(config, PoolingConfig) and not config.reranks:
        raise ModelError(
            f"{files.name} was downloaded without the files that say how it pools: "
            "`treadle pull` fetches them"
        )
    generation = contents.sampling()
    if banned := [i for i in contents.suppressed_ids() if 0 <= i < config.vocab_size]:
        generation["logit_bias"] = dict.fromkeys(banned, -np.inf)
    checkpoint = Checkpoint(
        family, config, _for_forward(tensors, family, config, format), generation, rescaled
    )
    if predictor and (declared := _predictor_of(family)):
        try:
            return _open_predictor(checkpoint, declared, files, stored, format)
        except ModelError as error:  # it only makes drafts, so the model does without
            import logging

            logging.getLogger("treadle").warning("not using the prediction layer: %s", error)
    return checkpoint


def lacks_predictor(files: ModelFiles) -> bool:
    """Whether a GGUF model could run a prediction layer, and has none in its own file."""
    contents = read_contents(files)
    has_own = contents.settings.get(GGUF_PREDICTORS.name)
    return not has_own and _predictor_of(families.find(contents)) is not None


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
    """The family of a model whose settings it implements. Ollama's are corrected in place."""
    family = families.find(contents, expected)
    if contents.format == "gguf" and not contents.model_type:
        contents.settings = contents.settings.updated(family.from_ollama(contents.settings))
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


def _for_forward(
    renamed: Tensors, family: Family, config: DecoderConfig, format: Format
) -> Tensors:
    return sort_hidden_features(family.table.read(renamed, config, format))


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


def _predictor_of(family: Family) -> prediction.Predictor | None:
    """A registered forward function may compute anything, which the layer would not fit."""
    return None if family.name in families.REGISTERED else family.predictor


def _open_predictor(
    model: Checkpoint,
    declared: prediction.Predictor,
    files: ModelFiles,
    stored: Tensors,
    format: Format,
) -> Checkpoint:
    """Adds the first prediction layer that the model's files have, or else the file beside them."""
    family, config = model.family, model.config
    prefix = f"{'model.layers' if format == 'hf' else 'blk'}.{config.num_layers}."
    if files.mtp and not _has_layer(stored, prefix):
        parts = tuple(files.mtp.with_name(name) for name in layout.gguf_parts(files.mtp.name))
        beside = GgufContents(ModelFiles(files.mtp.name, files.mtp.parent, parts))
        if beside.architecture not in family.gguf_names or not _has_layer(
            stored := beside.tensors(), prefix
        ):
            raise ModelError(f"{files.mtp.name} is for another model")
    start = re.compile((format == "hf" and declared.hf_prefix) or re.escape(prefix))
    own = {
        prefix + name[found.end() :]: tensor
        for name, tensor in {**stored, **files.replacements}.items()
        if (found := start.match(name)) and not re.search(prediction.COPIES, name)
    }
    tensors = _for_forward(_renamed(own, family, format), family, config, format)
    if tensors:
        shared = {n: t for n, t in model.tensors.items() if not n.startswith("layers.")}
        weights = Weights(shared | tensors)
        weights.take("final_norm", config.hidden_size)  # which the layer may not need
        matrices = set(prediction.record(declared, weights, config).matrices())
        weights.check_all_taken()
        for vector in set(tensors.values()) - matrices:
            vector.floats()  # refuses a quantised one now, and not as the back end is built
    return model.with_predictor(tensors)


def _has_layer(tensors: Tensors, prefix: str) -> bool:
    return any(name.startswith(prefix) for name in tensors)


def _own_rope(reader: Reader, family: Family) -> Rope:
    """The model's RoPE, for queries and keys in the order in which they are stored."""
    own: Rope = reader.rope if reader.rotates else Rope(rope.DEFAULT_THETA, 0)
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
        sizes[tensor.label or tensor.type.name] += tensor.nbytes
    return dict(sizes.most_common())
