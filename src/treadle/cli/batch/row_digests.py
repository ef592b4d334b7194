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
from treadle.cli.batch.executor import ModelIdentity
from treadle.cli.batch.inputs import BatchRequest
from treadle.cli.replies import fail_if_cut
from treadle.text import gather_images

_DIGEST = re.compile(r"(?P<key>(?P<request>\w+)(\.\w+)?)-(?P<prompt>\d{1,9})-(?P<reply>\d{1,9})")


class RowMatch(NamedTuple):
    """The row of this job that an earlier answer belongs to."""

    row: int
    digest: str | None  # None if that answer no longer stands


class RowDigests:
    """Makes the digests of one job's rows, and finds the row that a saved digest belongs to."""

    def __init__(
        self,
        requests: Sequence[BatchRequest],
        options: Mapping[str, Any],
        model: ModelIdentity,
        loading: Mapping[str, Any],
    ) -> None:
        options = {"ignore_eos": False, **options}  # every saved digest covers this default
        self._requests, self._options = requests, options
        self._model, self._loading = model, loading
        self._template = loading.get("chat_template") or model.chat_template
        job = _hash([model.digest, self._template, _without_limit(options)])
        hashes = list(_distinct_hashes([job, each.id, *_content(each)] for each in requests))
        self._indices = {hashed: index for index, hashed in enumerate(hashes)}
        read = cache(_file_hash)
        images = (list(map(read, _image_paths(request))) for request in requests)
        self._keys = [
            f"{hashed}.{_hash([files, loading.get('max_image_tokens')])}" if files else hashed
            for hashed, files in zip(hashes, images, strict=True)
        ]

    def of(self, index: int, replies: Sequence[treadle.Generation]) -> str:
        """A new answer's digest. It counts the reply that another limit would change first."""
        cut = [r for r in replies if r.finish_reason == "length" and not r.stopped_on_eos]
        if cut:
            reply = min(cut, key=lambda each: len(each.token_ids))
        else:
            none = treadle.Generation(finish_reason="error")
            reply = max(replies, key=lambda each: len(each.token_ids), default=none)
        sizes = f"{reply.prompt_tokens}-{len(reply.token_ids)}"
        return f"{self._keys[index]}-{sizes}{'-cut' * bool(cut)}"

    def match(self, digest: str, fields: Mapping[str, Any]) -> RowMatch | None:
        """The row that a saved answer belongs to. None if it answers something else."""
        if not (parts := _DIGEST.fullmatch(digest.removesuffix("-cut"))):
            return self._match_version_1(digest, fields)
        if (index := self._indices.get(parts["request"])) is None:
            return None
        limit, length = self._limit(index), int(parts["reply"])
        stands = parts["key"] == self._keys[index] and (limit is None or length <= limit)
        if stands and self.lacked_room(index, digest):
            stands = int(parts["prompt"]) + length >= self._model.room
        return RowMatch(index, digest if stands else None)

    def lacked_room(self, index: int, digest: str) -> bool:
        """Whether a reply was cut short of its own limit."""
        return digest.endswith("-cut") and not digest.endswith(f"-{self._limit(index)}-cut")

    def _limit(self, index: int) -> int | None:
        limit = self._requests[index].options_over(self._options).get("max_new_tokens")
        return limit if isinstance(limit, int) else None

    def _match_version_1(self, digest: str, fields: Mapping[str, Any]) -> RowMatch | None:
        """Matches a digest of version 1: one hash, of images' names but not of their content."""
        if (index := self._version_1_indices.get(digest)) is None:
            return None
        options = self._requests[index].options_over(self._options)
        replies = list(map(_generation, fields.get("samples") or [fields]))
        if "." in self._keys[index] or any(fail_if_cut(each, options).error for each in replies):
            return RowMatch(index, None)
        return self.match(self.of(index, replies), fields)

    @cached_property
    def _version_1_indices(self) -> dict[str, int]:
        options = sorted(self._options.items())
        indices: dict[str, int] = {}
        rows = [
            [e.id, e.prompts[0], sorted(e.options.items())] if e.prompts and not e.call else []
            for e in self._requests
        ]
        for context in {self._loading.get("context"), None}:
            job = _hash([self._model.fingerprint, context, self._template, options])
            digests = _distinct_hashes([job, *row] for row in rows)
            indices |= {digest: index for index, digest in enumerate(digests)}
        return indices


def _content(request: BatchRequest) -> list[Any]:
    if request.call:
        return [request.call[0], request.call[1].decode()]
    return [request.prompts, _without_limit(request.options)]


def _without_limit(options: Mapping[str, Any]) -> list[tuple[str, Any]]:
    return sorted(item for item in options.items() if item[0] != "max_new_tokens")


def _image_paths(request: BatchRequest) -> Iterator[str]:
    """The paths of a request's images. One that the row itself holds gives an empty path."""
    given = request.options.get("images")
    with suppress(treadle.TreadleError):  # the row fails when it runs
        for prompt in request.prompts:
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


def _distinct_hashes(requests: Iterable[object]) -> Iterator[str]:
    """Hashes that do not depend on a row's place. Repeats differ, as each has its own reply."""
    seen: Counter[str] = Counter()
    for request in map(_hash, requests):
        seen[request] += 1
        yield _hash([request, seen[request]])


def _hash(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]
