"""A model's files, opened and traced: all that is needed to build it, or to build it again."""

import hashlib
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from treadle.architectures import families
from treadle.architectures.loading import Checkpoint, open_checkpoint, revision
from treadle.backends.cpu import build_stamp
from treadle.checkpoints import ModelFiles
from treadle.checkpoints.held import HeldFile, hold
from treadle.config import ModelConfig
from treadle.errors import InputError, ModelError
from treadle.graph import Trace, fuse
from treadle.graph.prediction import PredictingTrace
from treadle.options import checks
from treadle.options.loading import LoadOptions
from treadle.weights import WEIGHT_TYPES, Progress, Tensor


@dataclass(frozen=True, eq=False, repr=False)
class TracedModel:
    """A checkpoint and its fused trace, with the files and options that they came from."""

    source: ModelFiles
    files: ModelFiles  # the source or, with `quantize`, its conversion
    options: LoadOptions
    checkpoint: Checkpoint
    trace: Trace
    stamps: str  # changes whenever the files do
    revision: str  # of a registered family
    weight_files: list[HeldFile]  # those that the checkpoint maps

    @staticmethod
    def open(
        source: ModelFiles, options: LoadOptions, progress: Progress | None = None
    ) -> "TracedModel":
        """Reads the files' headers and traces the model. With `quantize`, converts it first."""
        with source.snapshot.reading():
            return TracedModel._open(source, options, progress)

    @staticmethod
    def _open(source: ModelFiles, options: LoadOptions, progress: Progress | None) -> "TracedModel":
        files = source
        if options.quantize is not None:
            from treadle.conversion import cached_conversion

            files = cached_conversion(
                source, options.quantize, threads=options.threads, progress=progress
            )
        preset = source.manifest.context if source.manifest and not options.context else None
        checkpoint = open_checkpoint(
            files,
            architecture=options.architecture,
            rope_scaling=options.rope_scaling,
            context=options.context or preset,
            predictor=options.speculate == "auto" and options.tensor_parallel == 1,
        )
        if preset and preset < checkpoint.config.context:  # a ceiling: less may fit in memory
            checkpoint = replace(checkpoint, config=replace(checkpoint.config, context=preset))
        if 0 < (options.gpu_layers or 0) < checkpoint.config.num_layers:
            checkpoint = checkpoint.with_predictor({})  # its embedding and head would be apart
        _check_context(options.context, checkpoint.config)
        model_trace = fuse(checkpoint.trace())
        if files is source:
            weights = [hold(path) for path in source.weight_paths()]
        else:
            weights = [files.header.file.held]
        own = _registered_revision(source, checkpoint, model_trace)
        stamps = ascii((source.identity(), own)), own
        return TracedModel(source, files, options, checkpoint, model_trace, *stamps, weights)

    @property
    def has_predictor(self) -> bool:
        return isinstance(self.trace, PredictingTrace)

    def with_predictor(self, tensors: dict[str, Tensor]) -> "TracedModel":
        """The same model with these tensors for a prediction layer, or with no such layer."""
        checkpoint = self.checkpoint.with_predictor(tensors)
        return replace(self, checkpoint=checkpoint, trace=fuse(checkpoint.trace()))

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Wraps a block that reads the files, and raises if they changed meanwhile."""
        with self.source.snapshot.reading():
            yield
        for file in self.weight_files:
            file.check()

    def mapped_trace(self, progress: Progress | None) -> tuple[Trace, list[HeldFile]]:
        """A trace for `mmap`, all of whose matrices lie in files, and those files."""
        if self.source.replacements:
            return self.trace, self.weight_files
        from treadle.conversion import cached_rearrangement

        mapped, more = cached_rearrangement(self.files, self.checkpoint.tensors, progress)
        return fuse(replace(self.checkpoint, tensors=mapped).trace()), self.weight_files + more

    def identity(self) -> dict[str, Any]:
        """What tells this model from others, whatever its format, quantisation or machine."""
        config, tensors = self.checkpoint.config, self.checkpoint.tensors
        identity: dict[str, Any] = {
            "vocabulary": config.vocab_size,
            "width": config.hidden_size,
            "layers": config.num_layers,
        }
        if "final_norm" in tensors:  # it is never quantised
            identity["final norm"] = hashlib.sha256(
                tensors["final_norm"].floats().data
            ).hexdigest()[:16]
        return identity

    @cached_property
    def fingerprint(self) -> str:
        """A hash that two loads on this machine share only if they compute the same."""
        return self._hash(self.stamps)

    def digest(self) -> str:
        """A fingerprint by the files' contents. Names count only in a folder, for their roles."""
        from treadle.engine.loading.digests import digest_of

        source = self.source
        files = [file for path, file in source.snapshot.files.items() if path != source.mmproj]
        contents = [("" if source.gguf else f.path.name, digest_of(f)) for f in files]
        return self._hash(ascii((contents, self.revision)))

    def _hash(self, files: str) -> str:
        config = self.checkpoint.config
        facts = files, self.options.quantize and _recipe_stamp(self.options.quantize)
        rope = vars(config.rope) if config.rope else None
        digest = hashlib.sha256(ascii((facts, rope, config.windows, self.options.kv_type)).encode())
        if (s := self.options).backend == "torch":
            kind = s.device.partition(":")[0]
            digest.update(
                ascii((kind, s.dtype, s.kernels, s.gpu_layers, s.tensor_parallel)).encode()
            )
        for name, tensor in sorted(self.source.replacements.items()):
            digest.update(name.encode())
            digest.update(tensor.read().data)
        return digest.hexdigest()[:32]

    def numerics(self, *more: str) -> str:
        """A fingerprint for stored keys and values, which another build could round otherwise."""
        facts = self.fingerprint, build_stamp(), more
        return hashlib.sha256(ascii(facts).encode()).hexdigest()[:32]

    def updated(self, arrays: object) -> "TracedModel":
        """Traces the model again, with these arrays in place of the tensors of the same names."""
        pairs = arrays.items() if isinstance(arrays, Mapping) else arrays
        new = dict(map(_tensor, pairs if isinstance(pairs, Iterable) else [pairs]))
        vision = self.checkpoint.family.vision
        if towers := [name for name in new if vision and re.match(vision.prefix, name)]:
            raise InputError(
                f"the vision tower cannot be updated: leave out {towers[0]} and its like"
            )
        source = replace(self.source, replacements={**self.source.replacements, **new})
        updated = TracedModel.open(source, self.options)
        if source.snapshot.differs_from(self.source.snapshot):
            self._check_replaced_by(updated)
        if updated.has_predictor != self.has_predictor:  # the pool's pages have one size for good
            return updated.with_predictor(self.checkpoint.predictor_tensors)
        return updated

    def _check_replaced_by(self, new: "TracedModel") -> None:
        """Refuses an update that would take a weight or a setting from files that have changed."""
        changed = f"the files of {self.source.name} have changed since loading"
        stored = open_checkpoint(new.source) if self.options.quantize else new.checkpoint
        needed = stored.with_predictor({}).tensors.values()
        if any(tensor.name not in new.source.replacements for tensor in needed):
            raise ModelError(f"{changed}: pass every weight")
        before, now = (
            replace(each.checkpoint.config, weight_types={}, tied_head=False, predictor_layers=0)
            for each in (self, new)
        )
        if before != now:
            raise ModelError(f"{changed}, and so has its config: load it again")


def _check_context(context: int | None, config: ModelConfig) -> None:
    if context and context > config.context:
        scaled = config.context > config.trained_context
        raise InputError(
            f"context={context} exceeds the {config.context} positions that the model "
            f"{'reaches with this rope_scaling' if scaled else 'was trained on'}; "
            "going further needs a rope_scaling that reaches it"
        )


def _recipe_stamp(recipe: str) -> tuple[str, int]:
    from treadle.conversion.cache import QUANTIZER_VERSION

    return recipe.lower(), QUANTIZER_VERSION


def _registered_revision(files: ModelFiles, checkpoint: Checkpoint, trace: Trace) -> str:
    """Tells a registered family from the built-in one, and from one with another function."""
    if checkpoint.family.name not in families.REGISTERED:
        return ""
    from treadle.engine.loading.digests import trace_digest

    return revision(files) + trace_digest(trace, checkpoint.tensors)


def _tensor(pair: Any) -> tuple[str, Tensor]:
    """A copy of a named NumPy array or torch tensor, in its own float type."""
    if not (isinstance(pair, tuple) and len(pair) == 2 and isinstance(pair[0], str)):
        raise checks.refuse("weights", "a mapping, or pairs of a name and an array", pair)
    name, values = pair
    kind = str(getattr(values, "dtype", "")).removeprefix("torch.")
    if kind not in ("float16", "bfloat16", "float32", "float64"):
        raise checks.refuse(f"weight {name}", "an array of floats", kind or type(values).__name__)
    floats = np.array(
        values.detach().float().cpu().numpy() if hasattr(values, "detach") else values,
        np.float32,
        order="C",
    )
    if kind == "float16":
        stored, data = "F16", floats.astype(np.float16).tobytes()
    elif kind == "bfloat16":
        stored, data = "BF16", (floats.view(np.uint32) >> 16).astype(np.uint16).tobytes()
    else:
        return name, Tensor.of(floats, name)
    return name, Tensor(
        name, WEIGHT_TYPES[stored], floats.shape, lambda: np.frombuffer(data, np.uint8)
    )
