"""A tokenizer from the files of a Hugging Face folder."""

import base64
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tokenizers

from treadle.errors import ModelError
from treadle.system.textfiles import is_damaged, read_json, read_text
from treadle.text.checks import library_errors, one_line
from treadle.text.tokenizer.base import UNMISTAKABLE_END_NAMES, Affixes, Tokenizer
from treadle.text.tokenizer.library import LibraryCodec, own_affixes, steps_of
from treadle.text.tokenizer.tokenizer_model import check_character_map, read_tokenizer_model
from treadle.text.tokenizer.vocabulary import TOKEN_FLAGS, check_lengths, padding_token

_TOKEN_FLAGS = ("special", *TOKEN_FLAGS)
# In Transformers 4, these classes make their affixes from the config, whatever tokenizer.json has.
_BOS_CLASSES = ("Llama", "CodeLlama", "Gemma", "Cohere")  # with a BOS unless it says otherwise
_FRAMING_CLASSES = (*_BOS_CLASSES, "GPTNeoX")
_TEKKEN = "tekken.json"
_MOST_PADDING = 65_536  # unused ids before and among the added tokens; more means a corrupt file
_SCORED_PIECES = re.compile(r':\s*\[\s*\[\s*"(?:[^"\\]|\\.)*+"\s*,\s*[-\d]')  # : [["piece", -1


def vocabulary_file(folder: Path) -> Path:
    """The folder's `tokenizer.json`, or else its `tokenizer.model` or `tekken.json`."""
    for name in ("tokenizer.json", "tokenizer.model", _TEKKEN):
        if (folder / name).is_file():
            return folder / name
    raise ModelError(
        f"{folder} has neither tokenizer.json nor tokenizer.model; "
        "add one, or pass a tokenizer through tokenizer="
    )


def tokenizer_from_file(path: Path) -> Tokenizer:
    """Reads a `vocabulary_file`, with the settings and templates beside it."""
    folder = path.parent
    config = read_optional(folder / "tokenizer_config.json")
    if "added_tokens_decoder" not in config:  # the older layout, in which this file wins
        config |= read_optional(folder / "special_tokens_map.json")
    is_json, templates = path.suffix == ".json" and path.name != _TEKKEN, dict[str, str]()
    if path.name == _TEKKEN:
        from treadle.text.tokenizer.tekken import read_tekken

        with library_errors(ModelError, f"{path} is not a valid tokenizer"):
            (backend, named_tokens), templates = read_tekken(path)
    else:
        backend, named_tokens = (_read_json(path), {}) if is_json else _read_model(path, config)
    padding = _add_listed_tokens(backend, folder, config)
    named_tokens = _ids_in_model_config(backend, folder) | named_tokens
    named_tokens = _add_named_tokens(backend, named_tokens, config)
    with library_errors(ModelError, f"{path} is not a valid tokenizer"):  # it tries a text
        affixes = _affixes(backend, named_tokens, config, is_json)
        codec = LibraryCodec(backend, affixes, padding)
    return Tokenizer(codec, named_tokens, _read_templates(folder, config) or templates)


def read_optional(path: Path) -> dict[str, Any]:
    """A JSON object, which is empty if there is no such file."""
    return read_json(path, error=ModelError) if path.is_file() else {}


def templates_by_name(value: Any) -> dict[str, str]:
    """Chat templates by name, from any of Transformers' layouts: one, a mapping, or a list."""
    if isinstance(value, list) and all(isinstance(entry, dict) for entry in value):
        value = {str(entry.get("name")): entry.get("template") for entry in value}
    templates = value if isinstance(value, dict) else {"default": value} if value else {}
    if not all(isinstance(text, str) for text in templates.values()):
        raise ModelError("chat_template must be a template's text or a list of named templates")
    return dict(templates)


def _check_unigram_pieces(members: list[tuple[str, Any]]) -> None:
    """Checks any JSON object's `vocab`: the library builds a model even if a later replaces it."""
    for key, value in members:
        if key == "vocab" and isinstance(value, list):
            check_lengths([str(pair[0]) for pair in value if pair and isinstance(pair, list)])


def _read_json(path: Path) -> tokenizers.Tokenizer:
    return parse_tokenizer_json(read_text(path, error=ModelError), str(path))


def parse_tokenizer_json(text: str, origin: str) -> tokenizers.Tokenizer:
    """Builds a backend from the text of a `tokenizer.json`. `origin` names it in errors."""
    with library_errors(ModelError, f"{origin} is not a valid tokenizer"):
        if _SCORED_PIECES.search(text):  # parsing every file twice would delay the start
            json.loads(text, object_pairs_hook=_check_unigram_pieces)
        backend: tokenizers.Tokenizer = tokenizers.Tokenizer.from_str(text)
        for step in steps_of(backend.normalizer):
            if step["type"] == "Precompiled":
                check_character_map(base64.b64decode(step["precompiled_charsmap"]))
    if backend.get_vocab_size(False) == 0:
        raise ModelError(f"{origin} has an empty vocabulary")
    return backend


def _read_model(path: Path, config: dict[str, Any]) -> tuple[tokenizers.Tokenizer, dict[str, str]]:
    try:
        return read_tokenizer_model(path.read_bytes(), config)
    except (OSError, ModelError) as error:
        raise ModelError(f"cannot read {path}: {one_line(error)}") from error


def _add_listed_tokens(
    backend: tokenizers.Tokenizer, folder: Path, config: Mapping[str, Any]
) -> list[int]:
    """Adds the tokens that the settings list by id, and returns the ids that had to be filled."""
    try:
        listed = config.get("added_tokens_decoder") or {
            i: {"content": text} for text, i in read_optional(folder / "added_tokens.json").items()
        }
        tokens = {int(i): _added_token(entry) for i, entry in listed.items()}
    except (AttributeError, KeyError, OverflowError, TypeError, ValueError) as error:
        raise ModelError(f"the added tokens in {folder} are malformed: {error!r:.80}") from error
    present = backend.get_added_tokens_decoder()
    size = next_id = max(backend.get_vocab_size(False), max(present, default=-1) + 1)
    padding: list[int] = []
    new: list[tokenizers.AddedToken | str] = []
    for i, token in sorted(tokens.items()):
        known_id = backend.token_to_id(token.content)
        if not 0 <= i <= next_id + _MOST_PADDING - len(padding):
            raise ModelError(f"{folder} adds a token with id {i} to a vocabulary of {size}")
        if known_id is None and i >= next_id:
            padding += range(next_id, i)
            new += [*map(padding_token, range(next_id, i)), token]
            next_id = i + 1
        elif known_id == i and (i not in present or "added_tokens_decoder" in config):
            new.append(token)
    backend.add_tokens(new)
    return padding


def _added_token(entry: Mapping[str, Any]) -> tokenizers.AddedToken:
    flags = {"normalized": False} | {flag: entry[flag] for flag in _TOKEN_FLAGS if flag in entry}
    return tokenizers.AddedToken(entry["content"], **flags)


def _ids_in_model_config(backend: tokenizers.Tokenizer, folder: Path) -> dict[str, str]:
    """The BOS and EOS in `config.json`, for a tokenizer that names none itself, like GPT-2's."""
    config = read_optional(folder / "config.json")
    added = backend.get_added_tokens_decoder()
    ids = {role: config.get(f"{role}_id") for role in ("bos_token", "eos_token")}
    return {role: added[i].content for role, i in ids.items() if isinstance(i, int) and i in added}


def _add_named_tokens(
    backend: tokenizers.Tokenizer, defaults: dict[str, str], config: Mapping[str, Any]
) -> dict[str, str]:
    """Makes control tokens of those that the settings call special, and returns them by role."""

    def spelling(entry: Any) -> str | None:
        content = entry.get("content") if isinstance(entry, dict) else entry
        return content if isinstance(content, str) else None

    extra = config.get("extra_special_tokens") or config.get("additional_special_tokens")
    entries = {**defaults, **config, **(extra if isinstance(extra, dict) else {})}
    named = {k: text for k, v in entries.items() if k.endswith("_token") and (text := spelling(v))}
    unnamed = map(spelling, extra if isinstance(extra, list) else ())
    present = {token.content: token for token in backend.get_added_tokens_decoder().values()}
    ends = [name for name in UNMISTAKABLE_END_NAMES if name in present]
    for text in filter(None, [*named.values(), *unnamed, *ends]):
        if is_damaged(text):
            raise ModelError(f"the special token {text!a:.80} is not valid Unicode")
        if text not in present or not present[text].special:
            backend.add_special_tokens([present.get(text, text)])
    return named


def _affixes(
    backend: tokenizers.Tokenizer,
    named_tokens: Mapping[str, str],
    config: Mapping[str, Any],
    is_json: bool,
) -> Affixes:
    """The ids around a text.

    `add_bos_token` and `add_eos_token` add a token in any class, and remove one in some.
    """
    own = own_affixes(backend)
    kind = str(config.get("tokenizer_class"))
    # Transformers 5 writes "backend", and saves the affixes in tokenizer.json alone.
    adds_bos = not is_json or (kind.startswith(_BOS_CLASSES) and "backend" not in config)

    def side(role: str, ids: tuple[int, ...], default: bool) -> tuple[int, ...]:
        wanted = config.get(f"add_{role}", default or bool(ids))
        token_id = backend.token_to_id(named_tokens.get(role, ""))
        if wanted and not ids and token_id is not None:
            return (token_id,)
        return ids if wanted or not kind.startswith(_FRAMING_CLASSES) else ()

    return Affixes(side("bos_token", own.prefix, adds_bos), side("eos_token", own.suffix, False))


def _read_templates(folder: Path, config: Mapping[str, Any]) -> dict[str, str]:
    paths = {path.stem: path for path in sorted(folder.glob("additional_chat_templates/*.jinja"))}
    if (folder / "chat_template.jinja").is_file():
        paths["default"] = folder / "chat_template.jinja"
    if paths:
        return {name: read_text(path, error=ModelError) for name, path in paths.items()}
    value = config.get("chat_template")
    return templates_by_name(
        value or read_optional(folder / "chat_template.json").get("chat_template")
    )
