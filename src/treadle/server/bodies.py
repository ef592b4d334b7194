"""From the bytes of a request to checked fields."""

import asyncio
import json
import math
from typing import Any, ClassVar, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from starlette.requests import ClientDisconnect, Request

from treadle.server.errors import ApiError, unsupported
from treadle.server.settings import MAX_JSON_DEPTH, ServerSettings

INLINE_BYTES = 2**17  # a larger body is parsed on a thread, so that streams keep flowing


class Part(BaseModel):
    """An object inside a body. Clients hang notes on these, so unknown fields are dropped."""

    model_config = ConfigDict(strict=True, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _read(cls, given: Any) -> Any:
        return cls.wanted(given) if isinstance(given, dict) else given

    @classmethod
    def wanted(cls, given: dict[str, Any]) -> dict[str, Any]:
        """Null means the default."""
        return {name: value for name, value in given.items() if value is not None}


def _describe_the_rest(schema: dict[str, Any], kind: type["Body"]) -> None:
    """Adds to OpenAPI the parameters that are accepted without being fields."""
    meanings = {
        **dict.fromkeys(sorted(kind.notes), "Accepted, and changes nothing."),
        **{alias: f"Another name for {name}." for alias, name in kind.aliases.items()},
        **{name: f"Not supported: {reason}." for name, (reason, *_) in kind.refused.items()},
    }
    schema["properties"] |= {name: {"description": text} for name, text in meanings.items()}


class Body(Part):
    """An unknown parameter might have changed the result, so it is refused."""

    model_config = ConfigDict(extra="forbid", json_schema_extra=_describe_the_rest)
    notes: ClassVar[frozenset[str]] = frozenset()  # parameters that change no result
    # Those that we cannot honour: why not, and then the values that ask for nothing.
    refused: ClassVar[dict[str, tuple[Any, ...]]] = {}
    aliases: ClassVar[dict[str, str]] = {}  # what other servers' clients call our parameters

    model: str | None = None

    @classmethod
    def wanted(cls, given: dict[str, Any]) -> dict[str, Any]:
        given = super().wanted(given)
        for alias, name in cls.aliases.items():
            if alias in given and given.setdefault(name, given[alias]) != given.pop(alias):
                raise ApiError(f"{alias} is another name for {name}, but they differ", param=alias)
        for name, (reason, *harmless) in cls.refused.items():
            if name in given and given.pop(name) not in harmless:
                raise unsupported(name, reason)
        return {name: value for name, value in given.items() if name not in cls.notes}


_B = TypeVar("_B", bound=Body)


async def read_body(request: Request, kind: type[_B], settings: ServerSettings) -> _B:
    limit = int(settings.max_body_mib * 2**20)
    too_large = ApiError(f"the body is over the limit of {limit:,} bytes (--max-body-mib)", 413)
    declared = request.headers.get("content-length", "")
    if declared.isdecimal() and (len(declared) > 18 or int(declared) > limit):
        raise too_large
    data = bytearray()
    try:
        async for chunk in request.stream():
            data += chunk
            if len(data) > limit:
                raise too_large
    except ClientDisconnect:
        raise ApiError("the client left before its body was whole", 499) from None
    if len(data) > INLINE_BYTES:
        return await asyncio.to_thread(_parse, data, kind)
    return _parse(data, kind)


def _parse(data: bytearray, kind: type[_B]) -> _B:
    value = parse_json(data or "{}", "the body")
    if not isinstance(value, dict):
        raise ApiError("the body must be a JSON object")
    try:
        return kind.model_validate(value)
    except ValidationError as error:
        # Of a union's branches, the one that got furthest is the one that was meant.
        problem = max(error.errors(include_url=False), key=lambda each: len(each["loc"]))
    names = [str(name)[:60] for name in problem["loc"]]
    param = ".".join(name for name in names if "[" not in name and name not in ("str", "int"))
    if problem["type"] == "extra_forbidden":
        raise unsupported(param, "this server does not know it")
    message = problem["msg"].removeprefix("Value error, ")[:300]
    raise ApiError(f"{param or 'the body'}: {message}", param=param or None)


def parse_json(text: str | bytearray, name: str) -> Any:
    too_deep = ApiError(f"{name} is nested more than {MAX_JSON_DEPTH} levels deep")
    try:
        value = json.loads(text, parse_float=_finite, parse_constant=_finite)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise ApiError(f"{name} is not valid JSON: {error}") from None
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(MAX_JSON_DEPTH):
        level = [
            child
            for parent in level
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(child, (dict, list))
        ]
        if not level:
            return value
    raise too_deep


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text:.20} is not a finite number")
    return number
