"""A loaded model, as callers see it."""

from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import asdict, replace
from typing import Any, Self, Unpack

import numpy as np
from numpy.typing import NDArray

from treadle.config import ModelConfig
from treadle.engine import checks
from treadle.engine.loop import Engine
from treadle.engine.options import GenerationOptions, OptionReader
from treadle.engine.prompts import Messages, Prompt, RequestBuilder, TokenIds, Tools
from treadle.engine.requests import Reply, Request
from treadle.engine.results import Delta, Generation, Stats
from treadle.errors import InputError, TreadleError
from treadle.text import ChatFormat, Tokenizer


class Model:
    """Made by `treadle.load`. Any thread may call it, and concurrent calls share each step."""

    def __init__(
        self,
        config: ModelConfig,
        tokenizer: Tokenizer,
        chat: ChatFormat,
        options: OptionReader,
        engine: Engine,
        setup: Mapping[str, Any],
    ) -> None:
        self.config, self.tokenizer = config, tokenizer
        self._chat, self._options, self._engine, self._setup = chat, options, engine, setup
        self._build = RequestBuilder(config, engine.scheduler.limits.pool_tokens, tokenizer, chat)

    def generate(self, prompt: Prompt, **options: Unpack[GenerationOptions]) -> Generation:
        """Continues text or token ids as they are, without the chat template."""
        return self._answer(self._build.replies(prompt, self._options.read(options)))

    def chat(
        self, messages: Messages, tools: Tools | None = None, **options: Unpack[GenerationOptions]
    ) -> Generation:
        """Answers OpenAI-style messages."""
        return self._answer(self._build.chat_replies(messages, tools, self._options.read(options)))

    def stream(self, prompt: Prompt, **options: Unpack[GenerationOptions]) -> Generator[Delta]:
        """A reply to text, token ids or messages, token by token. Closing the iterator cancels."""
        replies = self._build.replies(prompt, self._options.read(options))
        for reply in replies:
            reply.streaming = True
        return self._deltas(replies)

    def generate_batch(
        self,
        prompts: Sequence[Prompt],
        per_prompt: Sequence[GenerationOptions | None] | None = None,
        *,
        on_result: Callable[[int, Generation], None] | None = None,
        **options: Unpack[GenerationOptions],
    ) -> list[Generation]:
        """Answers many prompts together, in their order. A bad prompt fails only its own row.

        `per_prompt` overrides the shared options. `on_result` gets each index and result as soon as
        it is ready, on the caller's thread.
        """
        self._options.read(options)  # a bad shared option is no single row's fault
        rows = checks.items("prompts", prompts)
        own = [None] * len(rows) if per_prompt is None else checks.items("per_prompt", per_prompt)
        if len(own) != len(rows):
            raise InputError(f"there are {len(rows)} prompts, but options for {len(own)}")

        results: dict[int, Generation] = {}
        groups: dict[int, list[Reply]] = {}

        def report(index: int, result: Generation) -> None:
            results[index] = result
            if on_result:
                on_result(index, result)

        for index, (prompt, overrides) in enumerate(zip(rows, own, strict=True)):
            try:
                groups[index] = self._build.replies(prompt, self._options.read(options, overrides))
            except TreadleError as error:
                report(index, Generation(finish_reason="error", error=str(error)))
        index_of = {reply.id: index for index, group in groups.items() for reply in group}
        pending = {index: len(group) for index, group in groups.items()}
        with closing(self._engine.run([r for group in groups.values() for r in group])) as events:
            for index in (index_of[event.id] for event in events if isinstance(event, Request)):
                pending[index] -= 1
                if not pending[index]:
                    report(index, _gather(groups[index]))
        return [results[index] for index in range(len(rows))]

    def logits(
        self, token_ids: TokenIds, images: Sequence[object] | None = None
    ) -> NDArray[np.float32]:
        """[positions, vocabulary]: row i predicts the token after token_ids[i]."""
        self._options.check_images("images", images)
        request = self._build.reading(token_ids)
        self._wait([request])
        return request.values

    def score(
        self, prompts: Sequence[str | TokenIds], continuations: Sequence[str | TokenIds]
    ) -> list[NDArray[np.float32]]:
        """For each pair, the logprob of every token of the continuation, given the prompt."""
        firsts = checks.items("prompts", prompts)
        seconds = checks.items("continuations", continuations)
        if len(firsts) != len(seconds):
            raise InputError(f"there are {len(firsts)} prompts, but {len(seconds)} continuations")
        requests = [self._build.scoring(*pair) for pair in zip(firsts, seconds, strict=True)]
        self._wait(requests)
        return [request.values for request in requests]

    def render_chat(
        self,
        messages: Messages,
        add_generation_prompt: bool = True,
        tools: Tools | None = None,
        **template_args: Any,
    ) -> str:
        """The text that the model's chat template makes of the messages."""
        return self._chat.render(messages, add_generation_prompt, tools, **template_args)

    def stats(self) -> Stats:
        scheduler = self._engine.scheduler
        return Stats(
            **self._setup,
            **asdict(scheduler.stats),
            pool_pages=scheduler.pool.size,
            page_size=scheduler.limits.page_size,
            free_pages=scheduler.pool.free,
            peak_pages=scheduler.pool.peak,
        )

    def close(self) -> None:
        """Frees the weights and the cache. Requests that are still running fail."""
        self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _answer(self, replies: Sequence[Reply]) -> Generation:
        self._wait(replies)
        return _gather(replies)

    def _wait(self, requests: Sequence[Request]) -> None:
        for _ in self._deltas(requests):
            pass

    def _deltas(self, requests: Sequence[Request]) -> Generator[Delta]:
        with closing(self._engine.run(requests)) as events:
            for event in events:
                if isinstance(event, Delta):
                    yield event
                elif event.error:
                    raise event.error


def _gather(replies: Sequence[Reply]) -> Generation:
    first, *others = (reply.outcome() for reply in replies)
    return replace(first, _others=tuple(others))
