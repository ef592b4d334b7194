"""Turns what callers pass as a prompt into requests that fit the model."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from treadle.config import ModelConfig
from treadle.engine.request import Context, Echo, Reading, Scoring
from treadle.engine.requests.reply import Reply, plain_replies
from treadle.errors import InputError, TreadleError
from treadle.images.prompt import MultimodalPrompt
from treadle.options import checks
from treadle.options.generation import Options
from treadle.scheduling import Limits
from treadle.scheduling.prefix import common_length
from treadle.text import ChatFormat, Tokenizer, gather_images

if TYPE_CHECKING:
    from treadle.engine.requests.shaper import Shaper
    from treadle.engine.vision.attaching import Vision

TokenIds = Sequence[int] | NDArray[np.integer]
Messages = Sequence[Mapping[str, Any]]
Prompt = str | TokenIds | Messages

_RAW_REPLY_TOKENS = 128  # raw text may never reach an end token
_PIECE = 2**14  # characters that are counted at a time
_CUT_TOKENS = 64  # more than a cut can add to a count
_TOOLS_NEED_MESSAGES = "tools go with messages, not with a raw prompt"


class RequestBuilder:
    def __init__(
        self,
        config: ModelConfig,
        limits: Limits,
        tokenizer: Tokenizer,
        chat: ChatFormat,
        vision: "Vision | None",
    ) -> None:
        self._config, self._tokenizer, self._chat, self.vision = config, tokenizer, chat, vision
        self._is_recurrent = limits.state_slots > 0
        self.max_length = min(config.context, limits.pool_tokens)
        self._limit = f"the context is {config.context} tokens"
        if limits.pool_tokens <= config.context:
            self._limit = f"the whole KV pool holds {limits.pool_tokens} tokens (kv_cache_mib)"
            self._limit += f" and the context is {config.context}"

    def replies(self, prompt: Any, options: Options, *, streaming: bool = False) -> list[Reply]:
        """One request for each sample, from text, token ids or messages."""
        if _is_chat(prompt):
            replies = self.chat_replies(prompt, options)
        elif isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], str | list):
            raise InputError(
                "the prompt must be text, token ids or messages: for several, use generate_batch"
            )
        else:
            ids = self.ids("the prompt", prompt, *_raw_settings(options))
            replies = self.replies_to(self.context(ids, options.images), options, is_chat=False)
        for reply in replies:
            reply.streaming = streaming
        return replies

    def count(self, prompt: Any, options: Options) -> int:
        """The length of a prompt, which need not fit."""
        images = options.images
        if _is_chat(prompt):
            messages, images = gather_images(prompt, images)
            prompt = self._chat_ids(messages, options)
        elif isinstance(prompt, str) and prompt:
            prompt = self._tokenizer.encode(prompt, *_raw_settings(options))
        ids = self.ids("the prompt", prompt)
        illustrated = self._illustrated(ids, images, bounded=False)
        return len(illustrated.token_ids if illustrated else ids)

    def chat_replies(self, messages: Messages, options: Options) -> list[Reply]:
        return self.replies_to(self.chat_context(messages, options), options, is_chat=True)

    def replies_to(self, context: Context, options: Options, *, is_chat: bool) -> list[Reply]:
        ids = context.token_ids
        usual = self.max_length if is_chat else options.min_tokens + _RAW_REPLY_TOKENS
        room = min(options.max_new_tokens or usual, self.max_length - len(ids))
        if room == 0:
            raise InputError(f"the prompt's {len(ids)} tokens leave none to reply: {self._limit}")
        if room < options.min_tokens:
            raise InputError(
                f"the prompt's {len(ids)} tokens leave {room} to reply, and min_tokens is "
                f"{options.min_tokens}: {self._limit}"
            )
        if options.cache_salt is not None:
            context = replace(context, salt=options.cache_salt)
        if options.tools and not is_chat:
            raise InputError(_TOOLS_NEED_MESSAGES)
        traits = self._chat.traits(options.tools) if is_chat else None
        # An answer is a new text, with no leading space.
        continued = () if is_chat and not options.continue_final_message else ids
        has_demands = options.response_format or options.tool_choice.mode == "required"
        if has_demands or options.tools or (traits and traits.thinking):
            replies = self._shaper.replies(context, options, room, traits, continued)
        else:
            replies = plain_replies(context, options, room, self._tokenizer, continued)
        for reply in replies if options.logprobs is not None else ():
            reply.align(self._tokenizer)
        return replies

    def reading(self, token_ids: object, images: object) -> Reading:
        ids = self.ids("token_ids", checks.items("token_ids", token_ids, "a list of token ids"))
        context = self.context(ids, [] if images is None else checks.items("images", images))
        return Reading(context, 0, self._config.vocab_size)

    def echo(self, token_ids: object, top: object, salt: Hashable) -> Echo | None:
        """None for a single token, which nothing predicts."""
        ids = self.ids("token_ids", checks.items("token_ids", token_ids, "a list of token ids"))
        self.check_length("the prompt has", len(ids))
        count = checks.integer("top", top, 0, self._config.vocab_size)
        return Echo(Context(ids[:-1], salt=salt), ids[1:], count) if len(ids) > 1 else None

    def scoring(self, prompt: object, continuation: object, salt: Hashable) -> Scoring:
        prompt_ids = self.ids("a prompt", prompt)
        if isinstance(prompt, str) and isinstance(continuation, str):
            # Encoded alone, a continuation may gain a space that it would not have in the text.
            self._refuse_huge(continuation)
            joined = self._tokenizer.encode(prompt + continuation)
            if joined[: len(prompt_ids)] == prompt_ids:
                continuation = joined[len(prompt_ids) :]
        ids = self.ids("a continuation", continuation, add_special=False)
        self.check_length("a prompt and its continuation have", len(prompt_ids) + len(ids))
        return Scoring(Context(prompt_ids + ids[:-1], salt=salt), ids)

    def chat_context(self, given: Messages, options: Options) -> Context:
        messages, images = gather_images(given, options.images)
        for message in messages if isinstance(messages, list) else ():
            if isinstance(message, Mapping) and isinstance(content := message.get("content"), str):
                self._refuse_huge(content)
        ids = self.ids("the prompt", self._chat_ids(messages, options, bounded=True))
        context = self.context(ids, images)
        if not self._is_recurrent:
            return context
        # Later prompts leave this one after the system message, and before the generation prompt,
        # which a template may render otherwise once the reply is history.
        forks, options = [], replace(options, continue_final_message=False)
        try:
            history = self._chat_ids(messages, options, add_generation_prompt=False)
            before_reply = common_length(ids, history)
            forks.append(before_reply + len(context.token_ids) - len(ids))
            if isinstance(messages[0], Mapping) and messages[0].get("role") in (
                "system",
                "developer",
            ):
                other_question = [messages[0], {"role": "user", "content": "\x01"}]
                other_ids = self._chat_ids(other_question, options)
                forks.append(common_length(context.token_ids, other_ids))
        except TreadleError:
            pass  # a template that refuses these costs only a snapshot
        return replace(context, checkpoints=forks)

    def context(self, ids: list[int], images: Sequence[object]) -> Context:
        illustrated = self._illustrated(ids, images, bounded=True)
        ids = illustrated.token_ids if illustrated else ids
        self.check_length("the prompt has", len(ids))
        return Context(ids, illustrated)

    def ids(
        self, name: str, given: object, add_special: bool = True, parse_special: bool = True
    ) -> list[int]:
        if isinstance(given, str):
            self._refuse_huge(given)
            given = self._tokenizer.encode(given, add_special, parse_special) if given else []
        given = checks.items(name, given, "text or a list of token ids")
        if not given:
            raise InputError(f"{name} is empty")
        return checks.token_ids(name, given, self._config.vocab_size)

    def check_length(self, subject: str, length: int) -> None:
        if length > self.max_length:
            raise InputError(f"{subject} {length} tokens, but {self._limit}")

    @cached_property
    def _shaper(self) -> "Shaper":
        from treadle.engine.requests.shaper import Shaper  # plain replies need no parser

        return Shaper(self._tokenizer, self._config.vocab_size)

    def _chat_ids(
        self, messages: Any, options: Options, *, bounded: bool = False, **more: Any
    ) -> list[int]:
        tools = options.tools
        traits = self._chat.traits(tools)
        if tools and options.tool_choice.mode == "none" and self._shaper.opener_id(traits) is None:
            tools = None  # calls cannot be banned, so the model must not hear of the tools
        thinking = traits.thinking_arguments(options.reasoning_effort, options.thinking_budget)
        arguments = {**thinking, **options.chat_template_kwargs, **more}
        settings = bool(options.parse_special), options.continue_final_message
        check = self._refuse_huge if bounded else lambda text: None
        return self._chat.encode(messages, tools, arguments, *settings, check)

    def _illustrated(
        self, ids: list[int], images: Sequence[object], *, bounded: bool
    ) -> MultimodalPrompt | None:
        if images and not self.vision:
            raise InputError(f"a {self._config.architecture} model takes no images")
        return self.vision.attach(ids, images, bounded=bounded) if self.vision else None

    def _refuse_huge(self, text: str) -> None:
        """A megabyte takes a second to tokenise, so a text unlikely to fit is counted in pieces."""
        if len(text.encode(errors="replace")) <= 6 * self.max_length + 2**16:
            return
        count = 0
        for pieces, end in enumerate(range(_PIECE, len(text), _PIECE), start=1):
            count += len(self._tokenizer.encode(text[end - _PIECE : end]))
            if count - _CUT_TOKENS * pieces > self.max_length:
                raise InputError(
                    f"the prompt's {len(text):,} characters are too many, at about "
                    f"{count * len(text) // end} tokens: {self._limit}"
                )


def _is_chat(prompt: object) -> bool:
    return isinstance(prompt, Sequence) and len(prompt) > 0 and isinstance(prompt[0], Mapping)


def _raw_settings(options: Options) -> tuple[bool, bool]:
    """Whether raw text gets special tokens, and whether it can spell them."""
    if options.tools:
        raise InputError(_TOOLS_NEED_MESSAGES)
    return options.add_special_tokens, options.parse_special is not False
