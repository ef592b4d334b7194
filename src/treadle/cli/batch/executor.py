"""Runs a batch job's requests on a model, in this process or in a Ray worker."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import treadle
from treadle.cli.batch.inputs import BatchRequest
from treadle.cli.replies import fail_if_cut

_WINDOW = 2048  # requests handed to the engine at a time, which bounds a long job's memory


class ModelIdentity(NamedTuple):
    """What a model's replies depend on."""

    digest: str
    chat_template: str | None
    room: int  # the most tokens of a prompt and its reply
    fingerprint: str  # what version 1 of the rows' digests hashed, in place of `digest`


@dataclass(frozen=True)
class BatchResult:
    """What came of one request."""

    replies: Sequence[treadle.Generation]  # by prompt, and then by sample
    error: str | None = None
    response: Mapping[str, Any] | None = None  # to a call in OpenAI's format


IndexedRequests = Sequence[tuple[int, BatchRequest]]  # each with its row's index
OnResult = Callable[[int, BatchResult], None]


@dataclass(frozen=True)
class BatchExecutor:
    """Answers requests with the options that they share. It is pickled for Ray's workers."""

    source: str
    options: dict[str, Any]

    def identify(self, model: treadle.Model) -> ModelIdentity:
        """The model's identity. It also refuses a bad shared option, before any file is made."""
        digest, stats = model.digest(), model.stats()
        model.generate_batch([], **self.options)
        room = min(model.config.context, stats.pool_pages * stats.page_size)
        return ModelIdentity(digest, model.tokenizer.chat_template, room, model.fingerprint)

    def answer(self, model: treadle.Model, requests: IndexedRequests, on_result: OnResult) -> None:
        """Answers the requests, and reports each result as soon as it is ready."""
        for first in range(0, len(requests), _WINDOW):
            self._answer_together(model, dict(requests[first : first + _WINDOW]), on_result)

    def _answer_together(
        self, model: treadle.Model, requests: dict[int, BatchRequest], on_result: OnResult
    ) -> None:
        places = [
            (index, n) for index, request in requests.items() for n in range(len(request.prompts))
        ]
        ready: dict[int, dict[int, treadle.Generation]] = {index: {} for index in requests}

        def report_if_whole(index: int) -> None:
            if len(results := ready[index]) == len(requests[index].prompts):
                replies = [sample for n in sorted(results) for sample in results[n].samples]
                on_result(index, self._result(model, requests[index], replies))

        def record(place: int, result: treadle.Generation) -> None:
            index, number = places[place]
            ready[index][number] = result
            report_if_whole(index)

        for index in requests:  # some have nothing to generate
            report_if_whole(index)
        prompts = [requests[index].prompts[n] for index, n in places]
        own = [self._own_options(model, requests[index]) for index, _ in places]
        model.generate_batch(prompts, own, on_result=record, **self.options)

    def _own_options(self, model: treadle.Model, request: BatchRequest) -> Any:
        """A row's options for the engine. With no limit, its reply may fill the context."""
        limit = request.options_over(self.options).get("max_new_tokens")
        limit = model.config.context if limit is None else limit
        return request.options | {"max_new_tokens": limit}

    def _result(
        self, model: treadle.Model, request: BatchRequest, replies: list[treadle.Generation]
    ) -> BatchResult:
        response, error = None, None
        if request.call:
            adapter = request.options_over(self.options).get("adapter")
            response = _openai_response(request.call, self.source, adapter, model, replies)
            if response["status_code"] != 200:
                error = response["body"]["error"]["message"]
        replies = [fail_if_cut(reply, request.options_over(self.options)) for reply in replies]
        error = error or next((reply.error for reply in replies if reply.error), None)
        return BatchResult(replies, error, response)


def _openai_response(
    call: tuple[str, bytes],
    name: str,
    adapter: str | None,
    model: treadle.Model,
    replies: list[treadle.Generation],
) -> Mapping[str, Any]:
    """The status and the body that the server would have sent."""
    import asyncio  # these are slow to import, and only this format needs them

    from treadle.server.api_error import as_api_error, failed_reply
    from treadle.server.protocols.openai_batch import translate

    try:
        request, formatter = translate(*call)
        if adapter:  # for the logprobs of an echoed prompt
            name, request = (
                adapter,
                replace(request, options=request.options | {"adapter": adapter}),
            )
        request.engine_prompts()  # which may refuse it
        if failed := next((reply for reply in replies if reply.error), None):
            has_begun = failed.prompt_tokens > 0
            raise (failed_reply if has_begun else treadle.InputError)(str(failed.error))
        asyncio.run(formatter.prepare(name, model, request))
        return {"status_code": 200, "body": formatter.response(replies)}
    except treadle.TreadleError as cause:
        error = as_api_error(cause)
        return {"status_code": error.status, "body": error.for_openai()}
