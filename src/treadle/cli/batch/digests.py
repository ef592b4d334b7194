"""Ties each answer to what it answers, so that a second run knows which answers still stand.

A digest is REQUEST[.IMAGES]-PROMPT-REPLY[-cut]. REQUEST is a hash of the model, the options and
the row, and IMAGES one of the row's image files. The token limit and the context are in neither:
PROMPT and REPLY count tokens, which tells whether another limit would change the reply.
"""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple

import treadle
from treadle.cli.batch.answering import Identity
from treadle.cli.batch.entries import Entry
from treadle.cli.flags import LoadFlags
from treadle.cli.formats import checked
from treadle.text import gather_images

_DIGEST = re.compile(r"(?P<key>(?P<request>\w+)(\.\w+)?)-(?P<prompt>\d{1,9})-(?P<reply>\d{1,9})")


class Claim(NamedTuple):
    row: int  # the index of the one that an earlier answer belongs to
    digest: str | None  # None if that answer no longer stands


class Digests:
    def __init__(
        self,
        entries: Sequence[Entry],
        options: Mapping[str, Any],
        model: Identity,
        loading: LoadFlags,
    ) -> None:
        self._entries, self._options, self._model, self._loading = entries, options, model, loading
        self._template = loading.chat_template or model.chat_template
        job = _hash([model.digest, self._template, _unlimited(options)])
        requests = list(_counted([job, entry.id, *_content(entry)] for entry in entries))
        self._indices = {request: index for index, request in enumerate(requests)}
        read = cache(_file_hash)
        images = (list(map(read, _image_paths(entry))) for entry in entries)
        self._keys = [
            f"{request}.{_hash([files, loading.max_image_tokens])}" if files else request
            for request, files in zip(requests, images, strict=True)
        ]

    def of(self, index: int, replies: Sequence[treadle.Generation]) -> str:
        """For a new answer. The reply that another limit would change first stands for all."""
        cut = [r for r in replies if r.finish_reason == "length" and not r.stopped_on_eos]
        if cut:
            reply = min(cut, key=lambda each: len(each.token_ids))
        else:
            none = treadle.Generation(finish_reason="error")
            reply = max(replies, key=lambda each: len(each.token_ids), default=none)
        sizes = f"{reply.prompt_tokens}-{len(reply.token_ids)}"
        return f"{self._keys[index]}-{sizes}{'-cut' * bool(cut)}"

    def claim(self, digest: str, fields: Mapping[str, Any]) -> Claim | None:
        """None for an answer to something else."""
        if not (parts := _DIGEST.fullmatch(digest.removesuffix("-cut"))):
            return self._claim_version_1(digest, fields)
        if (index := self._indices.get(parts["request"])) is None:
            return None
        limit, length = self._limit(index), int(parts["reply"])
        stands = parts["key"] == self._keys[index] and (limit is None or length <= limit)
        if stands and self.lacked_room(index, digest):
            stands = int(parts["prompt"]) + length >= self._model.room
        return Claim(index, digest if stands else None)

    def lacked_room(self, index: int, digest: str) -> bool:
        """Whether a reply was cut short of its own limit."""
        return digest.endswith("-cut") and not digest.endswith(f"-{self._limit(index)}-cut")

    def _limit(self, index: int) -> int | None:
        limit = self._entries[index].merged(self._options).get("max_new_tokens")
        return limit if isinstance(limit, int) else None

    def _claim_version_1(self, digest: str, fields: Mapping[str, Any]) -> Claim | None:
        """Those digests were one hash, which covered the names of images but not their content."""
        if (index := self._version_1_indices.get(digest)) is None:
            return None
        options = self._entries[index].merged(self._options)
        replies = list(map(_generation, fields.get("samples") or [fields]))
        if "." in self._keys[index] or any(checked(each, options).error for each in replies):
            return Claim(index, None)
        return self.claim(self.of(index, replies), fields)

    @cached_property
    def _version_1_indices(self) -> dict[str, int]:
        options = sorted(self._options.items())
        indices: dict[str, int] = {}
        rows = [
            [e.id, e.prompts[0], sorted(e.options.items())] if e.prompts and not e.call else []
            for e in self._entries
        ]
        for context in {self._loading.context, None}:
            job = _hash([self._model.fingerprint, context, self._template, options])
            digests = _counted([job, *row] for row in rows)
            indices |= {digest: index for index, digest in enumerate(digests)}
        return indices


def _content(entry: Entry) -> list[Any]:
    if entry.call:
        return [entry.call[0], entry.call[1].decode()]
    return [entry.prompts, _unlimited(entry.options)]


def _unlimited(options: Mapping[str, Any]) -> list[tuple[str, Any]]:
    return sorted(item for item in options.items() if item[0] != "max_new_tokens")


def _image_paths(entry: Entry) -> Iterator[str]:
    """An image that the row itself holds has no path, and gives an empty one."""
    given = entry.options.get("images")
    with suppress(treadle.TreadleError):  # the row fails when it runs
        for prompt in entry.prompts:
            for image in gather_images(prompt, given if isinstance(given, list) else [])[1]:
                yield image if isinstance(image, str) else ""


def _file_hash(name: str) -> str | None:
    with suppress(OSError, ValueError, RuntimeError):  # the row fails when it runs
        if (path := Path(name).expanduser()).is_file():
            with path.open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()
    return None


def _generation(record: Mapping[str, Any]) -> treadle.Generation:
    return treadle.Generation(
        text=record["text"],
        token_ids=record["generated_token_ids"],
        finish_reason=record["finish_reason"],
        stopped_on_eos=record["stopped_on_eos"],
        prompt_tokens=record["prompt_tokens"],
        tool_calls=record.get("tool_calls", []),
    )


def _counted(requests: Iterable[object]) -> Iterator[str]:
    """Each is the same wherever its row moves. Repeats are counted, as each has its own reply."""
    seen: Counter[str] = Counter()
    for request in map(_hash, requests):
        seen[request] += 1
        yield _hash([request, seen[request]])


def _hash(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]
