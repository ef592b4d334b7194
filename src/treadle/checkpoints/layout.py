"""Which files make up a model. It goes by names, so that folders and hub listings share it."""

import os
import re
from collections.abc import Collection
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

from treadle.errors import ModelError
from treadle.system.textfiles import read_json

CONFIG_FILES = ("config.json", "params.json")
VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "tekken.json")
INDEX_SUFFIX = ".index.json"

# In order of preference, since a repository often holds the same weights in several formats.
_WEIGHT_PATTERNS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "*.safetensors",
    "pytorch_model*.bin",
    "model.bin",
    "*.pth",
)
_PART = re.compile(r"(.+)-\d{5}-of-(\d{5})(\.gguf)", re.IGNORECASE)
# llama.cpp's names for what goes with a model: drafters, and statistics for quantising.
_COMPANION_WORD = re.compile(r"(?<![a-z])(mtp|eagle3|dflash|dspark|imatrix)(?![a-z])")
_TYPE_WORD = re.compile(r"(?<![a-z])([it]?q\d|b?fp?(16|32))")
_QUANTIZED_WORD = re.compile(r"(?<![a-z])[it]?q\d_")
_TYPE = re.compile(
    r"(?<![a-z0-9])(?:[it]?q|mxfp|nvfp|b?fp?(?=16|32))(\d\d?)((?:_[a-z0-9]{1,3}(?![a-z0-9]))*)",
    re.IGNORECASE,
)
# The endings of the types that have the same bits, from the most like Q4_K_M to the least.
_ENDINGS = ("_K_M", "_K", "_K_L", "_K_XL", "_K_S", "_NL", "_XS", "_M", "_S", "_1", "_0", "")
_GENERIC_WORDS = re.compile(r"mmproj|model|b?fp?(16|32)|q\d_\w+|\.gguf|[\W_]")


def weight_entries(names: Collection[str]) -> list[str]:
    """A Hugging Face folder's weight files, or their index. Empty if it is no such folder."""
    if any(name in names for name in CONFIG_FILES):
        for pattern in _WEIGHT_PATTERNS:
            if found := [name for name in names if "/" not in name and fnmatchcase(name, pattern)]:
                return sorted(found)
    return []


def weight_files(folder: Path, names: Collection[str]) -> list[str]:
    """A Hugging Face folder's weight files. If it has an index of shards, that is read."""
    entries = weight_entries(names)
    if not entries or not entries[0].endswith(INDEX_SUFFIX):
        return entries
    index = folder / entries[0]
    shards = read_json(index, error=ModelError).get("weight_map")
    if not (isinstance(shards, dict) and shards and all(type(s) is str for s in shards.values())):
        raise ModelError(f"{index} needs a weight_map from tensor names to file names")
    files = sorted(set(shards.values()))
    for name in files:
        if name not in names:
            raise ModelError(f"{index} lists the shard {name!r:.80}, which is not in its folder")
    return files


def has_vocabulary(names: Collection[str]) -> bool:
    """Whether a folder with these files has a tokenizer."""
    return any(name in names for name in VOCABULARY_FILES)


def gguf_stem(name: str) -> str:
    """The name of the model that a GGUF file is, or is a part of."""
    part = _PART.fullmatch(name)
    return part[1] if part else re.sub(r"(?i)\.gguf$", "", name)


def gguf_parts(name: str) -> list[str]:
    """The names of all the parts of a model, given any one of them."""
    part = _PART.fullmatch(name)
    if part is None or int(part[2]) == 0:
        return [name]
    return [f"{part[1]}-{n:05}-of-{part[2]}{part[3]}" for n in range(1, int(part[2]) + 1)]


def gguf_models(names: Collection[str]) -> list[str]:
    """One file for each GGUF model.

    `m-mtp-Q8_0.gguf` may be a model or only its drafter. It counts unless another name is plainer.
    """
    doubts = {name: _doubts(name) for name in gguf_variants(names)}
    fewest = min(doubts.values(), default=0)
    return [name for name, count in doubts.items() if count == fewest]


def gguf_variants(names: Collection[str]) -> list[str]:
    """One file for each GGUF model that some tag can choose, however doubtful its name."""
    return [name for name in _first_parts(names) if not _is_companion(name)]


def type_in_name(name: str) -> str:
    """The weight type that a file's name states, in capitals. Empty if it states none."""
    found = [each[0] for each in _TYPE.finditer(PurePosixPath(name).name)]
    return found[-1].upper() if found else ""


def is_same_model(first: str, second: str) -> bool:
    """Whether two GGUF files are named alike but for their types."""
    stems = (gguf_stem(PurePosixPath(name).name) for name in (first, second))
    # Unsloth puts UD before the types of its own mixes.
    return len({re.sub(r"\bud\b|[\W_]", "", _TYPE.sub("", stem).lower()) for stem in stems}) == 1


def distance_from_default(name: str) -> tuple[float, int]:
    """Sorts files by how far their types are from Q4_K_M. A bit more is nearer than a bit less."""
    found = _TYPE.fullmatch(type_in_name(name))
    if not found:
        return float("inf"), 0
    return abs(int(found[1]) - 4.4), (*_ENDINGS, found[2]).index(found[2])


def default_gguf(names: Collection[str]) -> str | None:
    """Of several GGUF models, the one in Q4_K_M or the nearest type, unless two are as near."""
    ranked = sorted(gguf_models(names), key=distance_from_default)
    is_clear = len({*map(distance_from_default, ranked[:2])}) == 2
    return ranked[0] if is_clear else None


def tag_for(names: Collection[str], file: str) -> str:
    """A tag that chooses this GGUF file: its type, if that is enough, and else its name."""
    kind, stem = type_in_name(file), gguf_stem(file)
    with suppress(ModelError):
        if kind and gguf_stem(choose_gguf(names, kind, "")) == stem:
            return kind
    return stem


def choose_gguf(names: Collection[str], tag: str | None, where: str) -> str:
    """A file of the only GGUF model, or of the one that `tag` names: a type, file or folder."""
    files, models = _first_parts(names), gguf_models(names)
    if tag and (exact := [name for name in files if gguf_stem(name) == gguf_stem(tag)]):
        return exact[0]
    chosen = models
    if tag and not (chosen := _tagged(models, tag)) and _doubts(tag):
        chosen = _tagged(gguf_variants(names), tag)
    if not chosen:
        others = [name for name in files if name not in models and not is_mmproj(name)]
        wanted = f" for {tag}" if tag else ", nor a config.json with safetensors or PyTorch weights"
        found = f"; it has {', '.join(models)}" if models else ""
        aside = f" (not taken for models: {', '.join(others)})" if others else ""
        raise ModelError(f"{where} has no GGUF model{wanted}{found}{aside}")
    if len(chosen) > 1:
        raise ModelError(
            f"{where} has {len(chosen)} GGUF models; choose one by its type or file name, "
            f"as in {where}:{chosen[0]}, from {', '.join(chosen)}"
        )
    return chosen[0]


def is_mmproj(name: str) -> bool:
    """Whether a GGUF file is named as one that holds a vision tower."""
    return "mmproj" in PurePosixPath(name).name.lower()


def own_mmproj(model: str) -> str:
    """The name that a conversion to the GGUF file `model` gives its mmproj file."""
    return f"mmproj-{gguf_stem(model)}.gguf"


def choose_mmproj(names: Collection[str], model: str) -> str | None:
    """The mmproj file that is named after `model`, or else after no model. F16 is preferred."""

    def rank(name: str) -> tuple[int, bool, str]:
        return -len(_subject(name)), not re.search(r"(?i)(?<!b)f16", name), name

    if own_mmproj(model) in names:
        return own_mmproj(model)
    files = [name for name in names if _is_gguf(name) and is_mmproj(name) and name != model]
    named = (name for name in files if _subject(name) in _subject(model))
    return min(named, key=rank, default=None)


def is_mtp(name: str) -> bool:
    """Whether a GGUF file is named as one that holds only a prediction layer."""
    return PurePosixPath(name).name.lower().startswith("mtp-")


def choose_mtp(names: Collection[str], model: str) -> str | None:
    """The `mtp-` file that is named after `model`, or else after no model. Four bits are preferred.

    Rounding only costs a draft now and then, while every draft pays for reading the weights.
    """

    def subject(name: str) -> str:
        return _subject(re.sub(r"(?i)^mtp-|[it](?=q\d_)", "", gguf_stem(PurePosixPath(name).name)))

    def rank(name: str) -> tuple[int, int, str]:
        bits = re.findall(r"(?i)(?<![a-z])(?:[it]?q|b?fp?)(\d{1,2})", name) or ["32"]
        return -len(subject(name)), abs(int(bits[-1]) - 4), name

    files = _first_parts([name for name in names if is_mtp(name)]) if not is_mtp(model) else ()
    return min((name for name in files if subject(name) in subject(model)), key=rank, default=None)


def list_folder(folder: Path) -> set[str]:
    """The names of a folder's files, without hidden ones such as macOS's `._NAME` companions."""
    try:
        with os.scandir(folder) as entries:  # these know their kinds, without a `stat` each
            return {
                entry.name
                for entry in entries
                if entry.name[0] != "." and (Path(entry) if entry.is_symlink() else entry).is_file()
            }
    except OSError as cause:
        raise ModelError(f"cannot read {folder}: {cause.strerror}") from cause


def _subject(name: str) -> str:
    """What is left of a file's name without the words that any model's may have."""
    return _GENERIC_WORDS.sub("", PurePosixPath(name).name.lower())


def _is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")


def _first_parts(names: Collection[str]) -> list[str]:
    ggufs = sorted(filter(_is_gguf, names), reverse=True)
    return sorted({gguf_stem(name): name for name in ggufs}.values())


def _tagged(names: Collection[str], tag: str) -> list[str]:
    # An underscore does not end a tag, or Q4_K would match Q4_K_M.
    pattern = re.compile(rf"(^|[-._/]){re.escape(tag)}($|[-./])", re.IGNORECASE)
    inside = [name for name in names if name.startswith(f"{tag}/")]
    return inside or [name for name in names if pattern.search(name)]


def _doubts(name: str) -> int:
    """How many words suggest a companion. `m-Q4_0-imatrix` has none: it was quantised with one."""
    name = PurePosixPath(name).name.lower()
    words = _COMPANION_WORD.findall(name)
    return len(words) - (words.count("imatrix") if _QUANTIZED_WORD.search(name) else 0)


def _is_companion(name: str) -> bool:
    name = PurePosixPath(name).name.lower()
    is_statistics = "imatrix" in name and not _TYPE_WORD.search(name)
    return is_mmproj(name) or is_statistics or bool(_COMPANION_WORD.match(name))
