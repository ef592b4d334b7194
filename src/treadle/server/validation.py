"""The Pydantic bases of every request body, and the parser that applies them."""

from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from treadle.server.api_error import ApiError, unsupported
from treadle.server.json_text import parse_json, to_json
from treadle.server.keep_alive import requested_keep_alive
from treadle.server.settings import MAX_FIELDS
from treadle.text.chat.messages import media_refusal
from treadle.text.limits import MOST_MESSAGES, MOST_TOOLS

_T = TypeVar("_T")


def at_most(most: int) -> BeforeValidator:
    """Limits a length before the items are validated, which Pydantic's `max_length` does not."""

    def check(given: Any) -> Any:
        if isinstance(given, list | dict) and len(given) > most:
            raise ValueError(f"there are {len(given):,}, and the limit is {most:,}")
        return given

    return BeforeValidator(check)


# Every list in a body is one of these. A plain one would describe each of a million faults.
BoundedList = Annotated[list[_T], Field(fail_fast=True), at_most(MOST_MESSAGES)]
ToolList = Annotated[list[_T], Field(fail_fast=True), at_most(MOST_TOOLS)]
TokenIds = Annotated[list[int], Field(fail_fast=True)]
KeepAlive = Annotated[
    float | None,
    BeforeValidator(requested_keep_alive, float | str),
    Field(description="How long a model that is loaded on demand stays: seconds, 5m, or -1."),
]


class ProtocolModel(BaseModel):
    """An object inside a body. Clients hang notes on these, so unknown fields are dropped."""

    model_config = ConfigDict(strict=True, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _read(cls, given: Any) -> Any:
        return cls.normalize(given) if isinstance(given, dict) else given

    @classmethod
    def normalize(cls, given: dict[str, Any]) -> dict[str, Any]:
        """Rewrites the fields before they are validated. A null means the default."""
        if len(given) > MAX_FIELDS:
            raise ValueError(f"there are {len(given):,} fields, and the limit is {MAX_FIELDS:,}")
        return {name: value for name, value in given.items() if value is not None}


def _describe_other_parameters(schema: dict[str, Any], kind: type["RequestBody"]) -> None:
    """Adds to OpenAPI the parameters that are accepted without being fields."""
    meanings = {
        **dict.fromkeys(sorted(kind.ignored), "Accepted, and changes nothing."),
        **{alias: f"Another name for {name}." for alias, name in kind.aliases.items()},
        **{name: f"Not supported: {reason}." for name, (reason, *_) in kind.unsupported.items()},
    }
    schema["properties"] |= {name: {"description": text} for name, text in meanings.items()}


class RequestBody(ProtocolModel):
    """A whole body. An unknown parameter might have changed the result, so it is refused."""

    model_config = ConfigDict(extra="forbid", json_schema_extra=_describe_other_parameters)
    ignored: ClassVar[frozenset[str]] = frozenset()  # parameters that change no result
    # Parameters that we cannot honour: why not, and then the values that ask for nothing.
    unsupported: ClassVar[dict[str, tuple[Any, ...]]] = {}
    aliases: ClassVar[dict[str, str]] = {}  # what other servers' clients call our parameters

    model: str | None = None
    keep_alive: KeepAlive = None
    _size: int = 0
    _owner: bytes = b""

    @property
    def size(self) -> int:
        """The body's length in bytes."""
        return self._size

    @property
    def owner(self) -> bytes:
        """A hash of the API key that the request came with."""
        return self._owner

    @classmethod
    def normalize(cls, given: dict[str, Any]) -> dict[str, Any]:
        given = super().normalize(given)
        for alias, name in cls.aliases.items():
            if alias in given and given.setdefault(name, given[alias]) != given.pop(alias):
                raise ApiError(f"{alias} is another name for {name}, but they differ", param=alias)
        for name in [name for name in given if name in cls.unsupported]:
            reason, *harmless = cls.unsupported[name]
            if given.pop(name) not in harmless:
                unless = f" unless it is {to_json(harmless[0])}" if harmless else ""
                raise unsupported(name, reason, unless)
        return {name: value for name, value in given.items() if name not in cls.ignored}


_B = TypeVar("_B", bound=RequestBody)


def parse_body(data: bytes | bytearray, kind: type[_B], owner: bytes = b"") -> _B:
    """Validates a JSON body. An `ApiError` names the parameter that is wrong."""
    value = parse_json(data or "{}", "the body")
    if not isinstance(value, dict):
        raise ApiError("the body must be a JSON object")
    try:
        body = kind.model_validate(value)
    except ValidationError as error:
        # Of a union's branches, the one that got furthest is the one that was meant.
        problem = max(
            error.errors(include_url=False),
            key=lambda each: (len(each["loc"]), each["type"] == "value_error"),
        )
    else:
        body._size, body._owner = len(data), owner
        return body
    names = [str(name)[:60] for name in problem["loc"]]
    param = ".".join(name for name in names if "[" not in name and name not in ("str", "int"))
    if problem["type"] == "extra_forbidden":
        raise unsupported(param, "this server does not know it")
    if problem["type"] == "union_tag_invalid" and (refusal := media_refusal(problem["input"])):
        raise ApiError(f"{param} {refusal}", param=param)
    message = problem["msg"].removeprefix("Value error, ")[:300]
    raise ApiError(f"{param or 'the body'}: {message}", param=param or None)
