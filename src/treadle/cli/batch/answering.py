"""The part of a job that runs beside the model, in this process or in a worker."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import treadle
from treadle.cli.batch.entries import Entry
from treadle.cli.formats import checked

_WINDOW = 2048  # entries handed to the engine at a time, which bounds a long job's memory


class Identity(NamedTuple):
    """What decides a model's replies."""

    digest: str
    chat_template: str | None
    room: int  # the most tokens of a prompt and its reply
    fingerprint: str  # which version 1 of the digests was made from


@dataclass(frozen=True)
class Answer:
    replies: Sequence[treadle.Generation]  # by prompt, and then by sample
    error: str | None = None
    response: Mapping[str, Any] | None = None  # to a call in OpenAI's format


Requests = Sequence[tuple[int, Entry]]  # each with its row's index
OnAnswer = Callable[[int, Answer], None]


@dataclass(frozen=True)
class Work:
    source: str
    options: treadle.GenerationOptions

    def identify(self, model: treadle.Model) -> Identity:
        """It also refuses a bad shared option."""
        digest, stats = model.digest(), model.stats()
        model.generate_batch([], **self.options)
        room = min(model.config.context, stats.pool_pages * stats.page_size)
        return Identity(digest, model.tokenizer.chat_template, room, model.fingerprint)

    def answer(self, model: treadle.Model, requests: Requests, on_answer: OnAnswer) -> None:
        """Reports each answer as soon as it is ready."""
        for first in range(0, len(requests), _WINDOW):
            self._answer_together(model, dict(requests[first : first + _WINDOW]), on_answer)

    def _answer_together(
        self, model: treadle.Model, entries: dict[int, Entry], on_answer: OnAnswer
    ) -> None:
        places = [(index, n) for index, entry in entries.items() for n in range(len(entry.prompts))]
        ready: dict[int, dict[int, treadle.Generation]] = {index: {} for index in entries}

        def report_if_whole(index: int) -> None:
            if len(results := ready[index]) == len(entries[index].prompts):
                replies = [sample for n in sorted(results) for sample in results[n].samples]
                on_answer(index, self._answer(model, entries[index], replies))

        def record(place: int, result: treadle.Generation) -> None:
            index, number = places[place]
            ready[index][number] = result
            report_if_whole(index)

        for index in entries:  # some have nothing to generate
            report_if_whole(index)
        prompts = [entries[index].prompts[n] for index, n in places]
        own = [self._own_options(model, entries[index]) for index, _ in places]
        model.generate_batch(prompts, own, on_result=record, **self.options)

    def _own_options(self, model: treadle.Model, entry: Entry) -> Any:
        limit = entry.merged(self.options).get("max_new_tokens")
        return entry.options | {"max_new_tokens": model.config.context if limit is None else limit}

    def _answer(
        self, model: treadle.Model, entry: Entry, replies: list[treadle.Generation]
    ) -> Answer:
        response, error = None, None
        if entry.call:
            from treadle.cli.batch.openai_format import respond

            response = respond(entry.call, self.source, model, replies)
            if response["status_code"] != 200:
                error = response["body"]["error"]["message"]
        replies = [checked(reply, entry.merged(self.options)) for reply in replies]
        return Answer(replies, error or next((r.error for r in replies if r.error), None), response)
