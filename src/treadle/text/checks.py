"""Checks what callers pass in, and words other libraries' errors."""

import dataclasses
import hashlib
import operator
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from treadle.errors import InputError

_LONGEST_QUOTE = 300  # characters

_DEEPEST = 64  # levels of nesting
_LONGEST_INTEGER = 4096  # bits: Python prints few more


def one_line(error: BaseException) -> str:
    """Another library's error as one short line that is safe to print."""
    text = " ".join(str(error).split()) or type(error).__name__
    # It may quote a stranger's file, whose control characters must not reach a terminal.
    shown = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text[:_LONGEST_QUOTE])
    return shown if len(text) <= _LONGEST_QUOTE else shown + "..."


@contextmanager
def library_errors(kind: type[Exception], lead: str) -> Iterator[None]:
    """Raises any failure inside as `kind`, with `lead` before its message.

    `tokenizers` raises a bare Exception or, when Rust panics, a BaseException.
    """
    try:
        yield
    except BaseException as error:
        if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
            raise
        raise kind(f"{lead}: {one_line(error)}") from error


def checked_text(text: object, what: str) -> str:
    """The text, if it is a string of valid Unicode. `what` names it in the error."""
    if not isinstance(text, str):
        raise InputError(f"{what} must be a string, not {type(text).__name__}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(
            f"{what} is not valid Unicode: it has the lone surrogate "
            f"U+{ord(text[error.start]):04X} at character {error.start}"
        ) from None
    return text


def checked_id(value: Any, vocab_size: int) -> int:
    """A token id as an int, if it is within the vocabulary."""
    try:
        token_id = operator.index(value)
    except TypeError:
        token_id = None
    if token_id is None or isinstance(value, bool):
        raise InputError(f"a token id must be an integer, not {type(value).__name__}")
    if not 0 <= token_id < vocab_size:
        raise InputError(f"token id {token_id} is outside the vocabulary (0 to {vocab_size - 1})")
    return token_id


def checked_ids(values: Iterable[int], vocab_size: int) -> list[int]:
    """Token ids as a list of ints, if all are within the vocabulary."""
    try:
        items = iter(values)
    except TypeError:
        items = None
    if items is None or isinstance(values, str | bytes):
        raise InputError(f"token ids must be a list of integers, not {type(values).__name__}")
    return [checked_id(value, vocab_size) for value in items]


def is_model_class(value: object) -> bool:
    """Whether it is a Pydantic class, which stands for its JSON schema."""
    return isinstance(value, type) and hasattr(value, "model_json_schema")


def digest_of(data: Any) -> bytes:
    """A hash of plain data. The order of keys counts."""
    return hashlib.sha256(repr(data).encode()).digest()


def plain_data(value: Any, where: str, depth: int = 0) -> Any:
    """A copy in JSON's types, since a chat template is untrusted and could call other objects."""
    if depth > _DEEPEST:
        raise InputError(f"{where} is nested more than {_DEEPEST} levels deep")
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, str):
        return str.__str__(checked_text(value, f"text in {where}"))
    if isinstance(value, int) and value.bit_length() > _LONGEST_INTEGER:
        raise InputError(f"{where} holds an integer of more than {_LONGEST_INTEGER} bits")
    if isinstance(value, int | float):
        return int(value) if isinstance(value, int) else float(value)
    if isinstance(value, list | tuple):
        items = [plain_data(item, where, depth + 1) for item in value]
        return items if isinstance(value, list) else tuple(items)
    fields = json_schema_of(value) if is_model_class(value) else fields_of(value)
    if fields is None:
        raise InputError(f"{where} holds a {type(value).__name__}, which is not JSON data")
    return {
        plain_data(key, where, depth + 1): plain_data(item, where, depth + 1)
        for key, item in fields.items()
    }


def json_schema_of(model: Any) -> dict[str, Any]:
    """The JSON schema of a Pydantic class, adjusted for generation."""
    from pydantic import PydanticUserError
    from pydantic.json_schema import GenerateJsonSchema

    class Generator(GenerateJsonSchema):
        def set_schema(self, schema: Any) -> dict[str, Any]:
            """Drops `uniqueItems`, which no grammar enforces. Pydantic removes repeats itself."""
            return {k: v for k, v in super().set_schema(schema).items() if k != "uniqueItems"}

        frozenset_schema = set_schema

        def model_schema(self, schema: Any) -> dict[str, Any]:
            """Forbids the fields that the class would ignore, which only waste tokens."""
            made = super().model_schema(schema)
            if "properties" in made:
                made.setdefault("additionalProperties", False)
            return made

    try:
        return dict(model.model_json_schema(schema_generator=Generator))
    except PydanticUserError as error:
        raise InputError(f"{model.__name__} has no JSON schema: {one_line(error)}") from error


def fields_of(value: Any) -> Mapping[Any, Any] | None:
    """The fields of a dict, a dataclass, or a Pydantic model such as the OpenAI client's."""
    if isinstance(value, Mapping):
        return value
    if isinstance(value, type):
        return None
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return dict(value.model_dump()) if callable(getattr(value, "model_dump", None)) else None
