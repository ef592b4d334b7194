"""Turns what callers pass as a prompt into requests that fit the model."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.config import ModelConfig
from treadle.engine import checks
from treadle.engine.options import Options
from treadle.engine.requests import Reading, Reply, Scoring
from treadle.errors import InputError
from treadle.text import ChatFormat, TextStream, Tokenizer

TokenIds = Sequence[int] | NDArray[np.integer]
Messages = Sequence[Mapping[str, Any]]
Tools = Sequence[Mapping[str, Any]]
Prompt = str | TokenIds | Messages

_RAW_REPLY_TOKENS = 128  # raw text may never reach an end token


class RequestBuilder:
    def __init__(
        self, config: ModelConfig, pool_tokens: int, tokenizer: Tokenizer, chat: ChatFormat
    ) -> None:
        self._config, self._tokenizer, self._chat = config, tokenizer, chat
        self._max_length = min(config.context, pool_tokens)
        self._limit = f"the context is {config.context} tokens"
        if pool_tokens <= config.context:
            self._limit = f"the whole KV pool holds {pool_tokens} tokens (kv_cache_mib)"
            self._limit += f" and the context is {config.context}"

    def replies(self, prompt: object, options: Options) -> list[Reply]:
        """One request for each sample, from text, token ids or messages."""
        if isinstance(prompt, Sequence) and len(prompt) > 0 and isinstance(prompt[0], Mapping):
            return self.chat_replies(prompt, None, options)
        parse_special = options.parse_special is not False
        ids = self._ids("the prompt", prompt, options.add_special_tokens, parse_special)
        return self._replies(ids, options, is_chat=False)

    def chat_replies(
        self, messages: Messages, tools: Tools | None, options: Options
    ) -> list[Reply]:
        arguments, parse_special = options.chat_template_kwargs, bool(options.parse_special)
        ids = self._ids("the prompt", self._chat.encode(messages, tools, arguments, parse_special))
        return self._replies(ids, options, is_chat=True)

    def reading(self, token_ids: object) -> Reading:
        ids = self._ids("token_ids", checks.items("token_ids", token_ids, "a list of token ids"))
        self._check_length("the prompt has", len(ids))
        return Reading(ids, 0, self._config.vocab_size)

    def scoring(self, prompt: object, continuation: object) -> Scoring:
        prompt_ids = self._ids("a prompt", prompt)
        if isinstance(prompt, str) and isinstance(continuation, str):
            # Encoded alone, a continuation may gain a space that it would not have in the text.
            joined = self._tokenizer.encode(prompt + continuation)
            if joined[: len(prompt_ids)] == prompt_ids:
                continuation = joined[len(prompt_ids) :]
        ids = self._ids("a continuation", continuation, add_special=False)
        self._check_length("a prompt and its continuation have", len(prompt_ids) + len(ids))
        return Scoring(prompt_ids, ids)

    def _ids(
        self, name: str, given: object, add_special: bool = True, parse_special: bool = True
    ) -> list[int]:
        if isinstance(given, str):
            given = self._tokenizer.encode(given, add_special, parse_special) if given else []
        given = checks.items(name, given, "text or a list of token ids")
        if not given:
            raise InputError(f"{name} is empty")
        return checks.token_ids(name, given, self._config.vocab_size)

    def _check_length(self, subject: str, length: int) -> None:
        if length > self._max_length:
            raise InputError(f"{subject} {length} tokens, but {self._limit}")

    def _replies(self, ids: list[int], options: Options, *, is_chat: bool) -> list[Reply]:
        self._check_length("the prompt has", len(ids))
        wanted = options.max_new_tokens or (self._max_length if is_chat else _RAW_REPLY_TOKENS)
        room = min(wanted, self._max_length - len(ids))
        if room == 0:
            raise InputError(f"the prompt's {len(ids)} tokens leave none to reply: {self._limit}")

        def text() -> TextStream:
            continued = () if is_chat else ids  # an answer is a new text, with no leading space
            return TextStream(self._tokenizer, continued, options.stop, options.skip_special_tokens)

        return [Reply(ids, options, sample, room, text()) for sample in range(options.n)]
