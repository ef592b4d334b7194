"""What a model's headers say, kept in the user's cache so that a listing reads each only once."""

import hashlib
import json
import math
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import cache
from pathlib import Path

from treadle.architectures import families
from treadle.architectures.vision import find_tower
from treadle.backends.cpu import footprint
from treadle.checkpoints import ModelFiles, layout
from treadle.checkpoints.contents import read_contents
from treadle.conversion.cache import cache_folder
from treadle.engine.loading.budget import USEFUL_CONTEXT, context_bytes, working_bytes
from treadle.engine.loading.traced import TracedModel
from treadle.engine.tasks import Task, tasks_of
from treadle.errors import ModelError, TreadleError
from treadle.options.loading import LoadOptions
from treadle.system.atomic import atomic_file


@dataclass(frozen=True, kw_only=True)
class HeaderFacts:
    """Of a model that cannot run, whatever was found before its `problem`."""

    format: str = ""  # gguf, safetensors or pytorch
    architecture: str = ""  # as the format spells it
    weight_type: str = ""
    parameters: int = 0
    vocab_size: int = 0
    context: int = 0  # the longest that it is meant for
    memory: int = 0  # bytes, with the weights in memory and a context of 2,048 tokens
    tasks: tuple[Task, ...] = ()
    has_vision: bool = False
    problem: str | None = None  # why it cannot run
    chat_problem: str | None = None  # why the template in its manifest cannot be followed


def header_facts(source: str, digest: str, files: ModelFiles) -> HeaderFacts:
    """The facts of the model that `source` names, read anew only if its files have changed."""
    if families.REGISTERED:  # they would be true of this process alone
        return _read(files)[0]
    entry = cache_folder() / "catalogue" / hashlib.sha256(ascii(source).encode()).hexdigest()
    stamp = ascii((_code_stamp(), digest, files.identity()))
    with suppress(OSError, ValueError, LookupError, TypeError):
        kept = json.loads(entry.read_bytes())[stamp]
        return HeaderFacts(**kept | {"tasks": tuple(kept["tasks"])})
    facts, is_lasting = _read(files)
    if is_lasting:
        with suppress(OSError, TreadleError):  # they are only read again next time
            entry.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with atomic_file(entry, 0) as file:
                file.write(json.dumps({stamp: asdict(facts)}).encode())
    return facts


def _read(files: ModelFiles) -> tuple[HeaderFacts, bool]:
    """The facts, and whether they follow from the files alone."""
    facts, options = HeaderFacts(), LoadOptions.read({"speculate": None})
    try:
        facts = replace(facts, format=_format(files))
        facts = replace(facts, weight_type=_stated_type(files), architecture=_architecture(files))
        traced = TracedModel.open(files, options)
        _check_other_parts(files)
        has_vision = find_tower(files) is not None
    except TreadleError as error:
        is_lasting = not isinstance(error.__cause__, OSError | ImportError)
        return replace(facts, problem=str(error)), is_lasting
    config, need = traced.checkpoint.config, footprint(traced.trace, options.kv_type)
    pool = context_bytes(need, min(config.text_limit(), USEFUL_CONTEXT))
    if has_vision:
        from treadle.architectures.towers import tower_for

        has_vision = tower_for(traced.checkpoint.family, files.mmproj) is not None
    return replace(
        facts,
        weight_type=facts.weight_type or next(iter(config.weight_types)),
        parameters=sum(math.prod(tensor.shape) for tensor in traced.checkpoint.tensors.values()),
        vocab_size=config.vocab_size,
        context=config.text_limit(),
        memory=need.weights + working_bytes(need, options.max_batch_tokens) + pool,
        tasks=tasks_of(config, traced.trace),
        has_vision=has_vision,
        chat_problem=_chat_problem(files),
    ), True


def _check_other_parts(files: ModelFiles) -> None:
    """Refuses a tokenizer or a manifest's adapter, as far as headers can tell."""
    from treadle.checkpoints.adapter_files import open_adapter
    from treadle.text.tokenizer.gguf import check_supported

    if files.gguf:
        check_supported(files.metadata)
    elif not layout.has_vocabulary(layout.list_folder(files.folder)):
        raise ModelError(f"{files.name} has no {' or '.join(layout.VOCABULARY_FILES)}")
    if files.manifest and files.manifest.adapter:
        open_adapter(files.manifest.adapter)


def _chat_problem(files: ModelFiles) -> str | None:
    if files.manifest is None:
        return None
    from treadle.text.chat.ollama import template_refusal

    return template_refusal(files.manifest, files.metadata)


def _format(files: ModelFiles) -> str:
    if files.gguf:
        return "gguf"
    is_safetensors = any(path.suffix == ".safetensors" for path in files.weight_paths())
    return "safetensors" if is_safetensors else "pytorch"


def _architecture(files: ModelFiles) -> str:
    if files.gguf:
        return str(files.metadata.get("general.architecture", ""))
    return read_contents(files).model_type or ""


def _stated_type(files: ModelFiles) -> str:
    """The mix of types that a GGUF file's name or header states, such as Q4_K_M."""
    if files.gguf and (named := layout.type_in_name(files.gguf[0].name)):
        return named
    if isinstance(number := files.metadata.get("general.file_type"), int):
        from gguf import LlamaFileType

        with suppress(ValueError):
            return LlamaFileType(number).name.partition("_")[2]
    return ""


@cache
def _code_stamp() -> int:
    """Changes with an upgrade, after which more models may run."""
    return max(path.stat().st_mtime_ns for path in Path(__file__).parents[2].rglob("*.py"))
