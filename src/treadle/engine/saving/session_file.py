"""A saved session: a record (see records.py) with no pickle in it.

The header has the tokens, messages and images, which are all that any release needs. The parts are
the keys and values of each cache group, from the token that `first_stored` gives for it, and then
any recurrent state. They are used only where `numerics` is the same. `spellings` says what each
token stood for. The earliest files lack it.

Version 1 kept all layers in one part, and its `first_stored` was one number.
"""

import base64
import reprlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from treadle.backends import Footprint
from treadle.engine.kv_transfer import HostKV, Segment, window_starts
from treadle.engine.saving.records import (
    PREDICTOR_BYTES,
    DamagedError,
    read_caches,
    read_header,
    write_record,
)
from treadle.errors import InputError
from treadle.scheduling import Limits
from treadle.system.atomic import atomic_file
from treadle.text import Tokenizer
from treadle.text.checks import plain_data

_MAGIC, _VERSION = b"TRDLSESS", 2


class History(NamedTuple):
    """All that a session is. What was computed for it can be computed again."""

    token_ids: Sequence[int] = ()
    messages: Sequence[Any] = ()  # their image parts are bare
    images: Sequence[bytes] = ()  # image files
    image_spans: Sequence[Sequence[int]] = ()  # where each image's tokens start, and how many
    is_chat: bool = True  # whether the messages account for all the tokens
    spellings: Mapping[str, str] | None = None  # only on the way to a file, or from one


def write(
    path: Path,
    history: History,
    model: Mapping[str, Any],
    numerics: str,
    footprint: Footprint,
    stored: HostKV | None,
) -> None:
    """Writes a session whole or not at all. `model` has the facts that identify its model."""
    header = {
        "model": model,
        "token_ids": history.token_ids,
        "spellings": history.spellings,
        "messages": plain_data(history.messages, "the messages"),
        "images": [base64.b64encode(image).decode() for image in history.images],
        "image_spans": history.image_spans,
        "first_stored": [segment.start for segment in stored.segments] if stored else None,
        "is_chat": history.is_chat,
        "numerics": numerics if stored else None,
        PREDICTOR_BYTES: footprint.predictor_token_bytes,
    }
    parts = [segment.data for segment in stored.segments] if stored else []
    if stored and stored.state is not None:
        parts.append(stored.state)
    with atomic_file(path, sum(part.size for part in parts)) as file:
        write_record(file, _MAGIC, _VERSION, header, parts)


def read(
    path: Path, model: Mapping[str, Any], numerics: str, footprint: Footprint, limits: Limits
) -> tuple[History, HostKV | None]:
    """A file's history, and its keys and values if this model can use them."""
    try:
        with path.open("rb") as file:
            header = read_header(file, _MAGIC, _VERSION)
            history = _history(header)
            if header["model"].get("adapter") != model.get("adapter"):  # early files had none
                had = "another adapter" if model.get("adapter") else "an adapter"
                had = had if header["model"].get("adapter") else "no adapter"
                raise InputError(f"{path} was saved with {had}: open it with the same adapter=")
            for fact, value in model.items():
                if (theirs := header["model"].get(fact, value)) != value:
                    raise InputError(
                        f"{path} is from another model: its {fact} is {reprlib.repr(theirs)}, "
                        f"not {value!r}"
                    )
            if header.get("numerics") != numerics:
                return history, None
            return history, _computed(file, header, footprint, limits)
    except DamagedError as error:
        raise InputError(f"{path} cannot be opened as a session: {error}") from None
    except OSError as cause:
        raise InputError(f"cannot read {path}: {cause.strerror}") from cause


def _computed(
    file: BinaryIO, header: Mapping[str, Any], footprint: Footprint, limits: Limits
) -> HostKV | None:
    """None if the parts are damaged, or lack what a cache group needs: the tokens are enough."""
    end, saved = len(header["token_ids"]) - 1, header.get("first_stored")
    starts = [saved] if isinstance(saved, int) else saved  # a number is version 1
    needed = window_starts(limits, end)
    if not (isinstance(starts, list) and [*map(type, starts)] == [int] * len(needed)):
        return None
    if not all(0 <= start <= at for start, at in zip(starts, needed, strict=True)):
        return None
    sizes = [(end - at) * footprint.token_bytes(limits, group) for group, at in enumerate(starts)]
    sizes += [footprint.per_state] * bool(footprint.per_state)
    try:
        parts = read_caches(file, header, sizes, end - starts[0], footprint.predictor_token_bytes)
    except DamagedError:
        return None
    segments = [Segment(start, end, parts[group], group) for group, start in enumerate(starts)]
    return HostKV(end, segments, parts[-1] if footprint.per_state else None, header["numerics"])


def _history(header: Mapping[str, Any]) -> History:
    """The history in a header, whose types are checked."""
    kinds = {
        "model": dict,
        "token_ids": list,
        "messages": list,
        "images": list,
        "image_spans": list,
        "is_chat": bool,
    }
    for key, kind in kinds.items():
        if not isinstance(header.get(key), kind):
            raise DamagedError(f"its header has no {key}")
    if not all(isinstance(message, dict) for message in header["messages"]):
        raise DamagedError("its messages are not objects")
    try:
        images = [base64.b64decode(image, validate=True) for image in header["images"]]
    except (TypeError, ValueError):
        raise DamagedError("its images are not base64") from None
    spans = header["image_spans"]
    if len(spans) != len(images) or not all(
        isinstance(s, list) and [*map(type, s)] == [int, int] for s in spans
    ):
        raise DamagedError("its images have no places")
    if not isinstance(header.get("spellings"), dict | None):
        raise DamagedError("its spellings are not an object")
    ids, messages = header["token_ids"], header["messages"]
    return History(ids, messages, images, spans, header["is_chat"], header.get("spellings"))


def spellings(tokenizer: Tokenizer, token_ids: Iterable[int]) -> dict[str, str]:
    """What each id stands for, the same from a folder and from its GGUF file. It suits JSON."""
    return {
        str(token): tokenizer.token_bytes(token).decode(errors="backslashreplace")
        for token in sorted(set(token_ids))
    }


def changed_spelling(
    tokenizer: Tokenizer, token_ids: Iterable[int], saved: Mapping[str, Any]
) -> str:
    """Describes a token whose text differs from the saved spelling. Empty if there is none."""
    for token, now in spellings(tokenizer, token_ids).items():
        if (before := saved.get(token)) != now:
            return f"token {token} was {before!r:.60}, and is now {now!r:.60}"
    return ""


def missing_lines(tokenizer: Tokenizer, token_ids: Sequence[int], messages: Any) -> list[str]:
    """The lines of the messages that the tokens do not spell."""
    known = [token for token in token_ids if token < tokenizer.vocab_size]
    # A reply may be given with its control tokens or without.
    texts = [tokenizer.decode(known, skip_special_tokens=skip) for skip in (True, False)]
    return [line for line in _lines(messages) if not any(line in text for text in texts)]


def _lines(messages: Iterable[Mapping[str, Any]]) -> Iterator[str]:
    """The lines of text that the messages' tokens should spell."""
    for message in messages:
        if message.get("tool_calls"):  # which may have stood amid its text
            continue
        content = message.get("content")
        for part in content if isinstance(content, list) else [content]:
            text = part.get("text") if isinstance(part, dict) else part
            if isinstance(text, str):
                # A reply may end inside a character, which later tokens finished.
                yield from map(str.strip, text.replace("\ufffd", "\n").splitlines())
