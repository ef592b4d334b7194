"""Turns a caller's prompt and options into requests that fit the model."""

import os
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import fields, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from treadle.backends import Sampling
from treadle.backends.adapters import Adapter
from treadle.config import ModelConfig
from treadle.engine.request import (
    GenerateRequest,
    LogitsRequest,
    LogprobsRequest,
    RequestOptions,
    RequestOutput,
    ScoreRequest,
    TokenizedPrompt,
)
from treadle.engine.tasks import Task, wrong_task
from treadle.engine.truncation import latest_messages
from treadle.errors import InputError, TreadleError
from treadle.options import check_given, checks, declared
from treadle.options.generation import EFFORT_BUDGETS, GenerationOptions
from treadle.scheduling import Limits
from treadle.scheduling.prefix import common_length
from treadle.text import ChatTemplate, Detokenizer, Tokenizer, gather_images
from treadle.text.grammar.masks import Mask, mask_of
from treadle.text.grammar.response_format import read_response_format
from treadle.text.infill import InfillFormat
from treadle.text.tools import ToolChoice, checked_tools, read_tool_choice

if TYPE_CHECKING:
    from treadle.engine.multimodal import MultimodalProcessor, MultimodalPrompt
    from treadle.engine.structured_output import ParsedOutputFactory

TokenIds = Sequence[int] | NDArray[np.integer]
Messages = Sequence[Mapping[str, Any]]
Prompt = str | TokenIds | Messages

_RAW_REPLY_TOKENS = 128  # raw text may never reach an end token
_REPLY_SHARE = 4  # a truncated history leaves up to a quarter of the context for the reply
_PIECE = 2**14  # characters that are counted at a time
_CUT_TOKENS = 64  # more than a cut can add to a count
_LAST_CHARACTERS = 16  # of a text, which are enough to decode what continues it
_TOOLS_NEED_MESSAGES = "tools go with messages, not with a raw prompt"
_SUFFIX_NEEDS_TEXT = "a suffix goes with a text prompt, not with token ids, messages or a session"

_DEFAULTS = {name: option.default for name, option in declared(GenerationOptions).items()}
_SAMPLING = [each.name for each in fields(Sampling) if each.name in _DEFAULTS]
# A prompt with only these of its own can share all that was built from the other options.
_LIGHT = {*_SAMPLING, "max_new_tokens", "stop", "n", "images", "adapter"} - {"logit_bias"}
# The options whose structure only `text` understands.
_PARSERS: dict[str, Callable[[Any], object]] = {
    "tools": lambda tools: checked_tools(tools) or None,
    "response_format": read_response_format,
    "tool_choice": read_tool_choice,
}


class _HugeTextError(InputError):
    """A text is so far beyond the context that it was not tokenised to its end."""


class InputProcessor:
    """Checks, templates and tokenises on the caller's thread, so that no step waits for it."""

    def __init__(
        self,
        config: ModelConfig,
        limits: Limits,
        tokenizer: Tokenizer,
        chat: ChatTemplate,
        vision: "MultimodalProcessor | None",
        options: "OptionReader",
        tasks: tuple[Task, ...] = ("generate",),
    ) -> None:
        self.options, self.tasks = options, tasks
        self.config, self.tokenizer, self.chat, self.vision = config, tokenizer, chat, vision
        self._is_recurrent, self._check_span = limits.state_slots > 0, limits.check_span
        self.max_length = min(config.context, limits.pool_context)
        self._limit = f"the context is {config.context} tokens"
        if limits.pool_context <= config.context:
            self._limit = f"the whole KV pool holds {limits.pool_context} tokens (kv_cache_mib)"
            self._limit += f" and the context is {config.context}"

    def require(self, task: Task) -> None:
        """Refuses a task that the model cannot do."""
        if task not in self.tasks:
            raise wrong_task(task, self.tasks, self.config.architecture)

    def requests(
        self, prompt: Any, options: RequestOptions, *, streaming: bool = False
    ) -> list[GenerateRequest]:
        """One request for each of the `n` replies to text, token ids or messages."""
        if options.suffix is not None:
            filled = self.prompt(self._infill_ids(prompt, options, bounded=True), options.images)
            before = self.tokenizer.encode(prompt[-_LAST_CHARACTERS:], False, False)
            options = replace(options, suffix=None)
            requests = self.requests_for(filled, options, is_chat=False, continued=before)
        elif _is_chat(prompt):
            requests = self.chat_requests(prompt, options)
        elif isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], str | list):
            raise InputError(
                "the prompt must be text, token ids or messages: for several, use generate_batch"
            )
        else:
            ids = self.token_ids("the prompt", prompt, *_raw_settings(options))
            requests = self.requests_for(self.prompt(ids, options.images), options, is_chat=False)
        for request in requests:
            request.streaming = streaming
        return requests

    def chat_requests(self, messages: Messages, options: RequestOptions) -> list[GenerateRequest]:
        """One request for each of the `n` replies to messages."""
        return self.requests_for(self.chat_prompt(messages, options), options, is_chat=True)

    def requests_for(
        self,
        prompt: TokenizedPrompt,
        options: RequestOptions,
        *,
        is_chat: bool,
        continued: Sequence[int] = (),
    ) -> list[GenerateRequest]:
        """One request for each of the `n` replies to a prompt that is already tokenised.

        A reply's text goes on from the `continued` tokens, if those are not the prompt's last.
        """
        if options.suffix is not None:
            raise InputError(_SUFFIX_NEEDS_TEXT)
        ids = prompt.token_ids
        room = self._room(len(ids), options, is_chat=is_chat)
        if options.cache_salt is not None:
            prompt = replace(prompt, salt=options.cache_salt)
        prompt = prompt if prompt.adapter else prompt.with_adapter(options.adapter)
        if options.tools and not is_chat:
            raise InputError(_TOOLS_NEED_MESSAGES)
        capabilities = self.chat.capabilities(options.tools) if is_chat else None
        # An answer is a new text, with no leading space.
        continued = () if is_chat and not options.continue_final_message else continued or ids
        outputs: Sequence[RequestOutput] = ()
        has_demands = options.response_format or options.tool_choice.mode == "required"
        has_markup = capabilities and (capabilities.thinking or capabilities.reply_lead)
        if has_demands or options.tools or has_markup:
            options = self._structured.ban_unwanted_calls(options, capabilities)
            outputs = self._structured.outputs(ids, options, room, capabilities, continued)
        outputs = outputs or [self._text_output(options, room, continued) for _ in range(options.n)]
        return [GenerateRequest(prompt, output, sample) for sample, output in enumerate(outputs)]

    def logits_request(
        self, token_ids: object, images: object, adapter: Adapter | None
    ) -> LogitsRequest:
        """A request for the logits at every position."""
        prompt = self.prompt(
            self._listed_ids(token_ids), [] if images is None else checks.items("images", images)
        )
        return LogitsRequest(prompt.with_adapter(adapter), 0, self.config.vocab_size)

    def logprobs_request(
        self, token_ids: object, top: object, salt: Hashable, adapter: Adapter | None
    ) -> LogprobsRequest | None:
        """A request for a prompt's own logprobs. None for one token, which nothing predicts."""
        ids = self._listed_ids(token_ids)
        self.check_length("the prompt has", len(ids))
        count = checks.integer("top", top, 0, self.config.vocab_size)
        if len(ids) == 1:
            return None
        prompt = TokenizedPrompt(ids[:-1], salt=salt).with_adapter(adapter)
        return LogprobsRequest(prompt, ids[1:], count)

    def score_request(
        self, prompt: object, continuation: object, salt: Hashable, adapter: Adapter | None
    ) -> ScoreRequest:
        """A request for the logprobs of a continuation."""
        prompt_ids = self.token_ids("a prompt", prompt)
        if isinstance(prompt, str) and isinstance(continuation, str):
            # Encoded alone, a continuation may gain a space that it would not have in the text.
            self._refuse_huge(continuation)
            joined = self.tokenizer.encode(prompt + continuation)
            if joined[: len(prompt_ids)] == prompt_ids:
                continuation = joined[len(prompt_ids) :]
        ids = self.token_ids("a continuation", continuation, add_special=False)
        self.check_length("a prompt and its continuation have", len(prompt_ids) + len(ids))
        whole = TokenizedPrompt(prompt_ids + ids[:-1], salt=salt)
        return ScoreRequest(whole.with_adapter(adapter), ids)

    def count_tokens(self, prompt: Any, options: RequestOptions) -> int:
        """The length of a prompt, which need not fit."""
        self.require("generate")
        images = options.images
        if options.suffix is not None:
            prompt = self._infill_ids(prompt, options, bounded=False)
        elif _is_chat(prompt):
            messages, images = gather_images(self._history(prompt, options), images)
            prompt = self._chat_ids(messages, options)
        elif isinstance(prompt, str) and prompt:
            prompt = self._with_margins(self.tokenizer.encode(prompt, *_raw_settings(options)))
        ids = self.token_ids("the prompt", prompt)
        multimodal = self._attach_images(ids, images, bounded=False)
        return len(multimodal.token_ids if multimodal else ids)

    def cache_salt(self, given: object) -> str | None:
        """Checks a `cache_salt` that comes without other options."""
        return self.options.read({"cache_salt": given}).cache_salt

    def chat_prompt(self, given: Messages, options: RequestOptions) -> TokenizedPrompt:
        """Renders and tokenises messages, with their images."""
        self.require("generate")
        messages, images = gather_images(self._history(given, options), options.images)
        for message in messages if isinstance(messages, list) else ():
            if isinstance(message, Mapping) and isinstance(content := message.get("content"), str):
                self._refuse_huge(content)
        ids = self.token_ids("the prompt", self._chat_ids(messages, options, bounded=True))
        prompt = self.prompt(ids, images)
        if not self._is_recurrent:
            return prompt
        # Later prompts leave this one after the system message, and before the generation prompt,
        # which a template may render otherwise once the reply is history.
        forks, options = [], replace(options, continue_final_message=False)
        try:
            history = self._chat_ids(messages, options, add_generation_prompt=False)
            before_reply = common_length(ids, history)
            forks.append(before_reply + len(prompt.token_ids) - len(ids))
            if isinstance(messages[0], Mapping) and messages[0].get("role") in (
                "system",
                "developer",
            ):
                other_question = [messages[0], {"role": "user", "content": "\x01"}]
                other_ids = self._chat_ids(other_question, options)
                forks.append(common_length(prompt.token_ids, other_ids))
        except TreadleError:
            pass  # a template that refuses these costs only a snapshot
        return replace(prompt, checkpoints=forks)

    def prompt(self, ids: list[int], images: Sequence[object]) -> TokenizedPrompt:
        """Puts images in the places that the ids keep for them, and checks that it all fits."""
        multimodal = self._attach_images(ids, images, bounded=True)
        ids = multimodal.token_ids if multimodal else ids
        self.check_length("the prompt has", len(ids))
        for span in multimodal.spans if multimodal else ():
            self._check_span(span)
        return TokenizedPrompt(ids, multimodal)

    def token_ids(
        self, name: str, given: object, add_special: bool = True, parse_special: bool = True
    ) -> list[int]:
        """The checked ids of text or ids. `name` is what an error calls them."""
        self.require("generate")
        if isinstance(given, str):
            self._refuse_huge(given)
            ids = self.tokenizer.encode(given, add_special, parse_special) if given else []
            given = self._with_margins(ids)
        given = checks.items(name, given, "text or a list of token ids")
        if not given:
            raise InputError(f"{name} is empty")
        return checks.token_ids(name, given, self.config.vocab_size)

    def check_length(self, subject: str, length: int) -> None:
        """Refuses a sequence that is too long, with a message that begins with `subject`."""
        if length > self.max_length:
            raise InputError(f"{subject} {length} tokens, but {self._limit}")

    @cached_property
    def _structured(self) -> "ParsedOutputFactory":
        # Plain text needs no parser.
        from treadle.engine.structured_output import ParsedOutputFactory

        return ParsedOutputFactory(self.tokenizer, self.config.vocab_size)

    def _room(self, length: int, options: RequestOptions, *, is_chat: bool) -> int:
        """The most tokens that a reply to a prompt of this length may have."""
        usual = self.max_length if is_chat else options.min_tokens + _RAW_REPLY_TOKENS
        room = min(options.max_new_tokens or usual, self.max_length - length)
        if room == 0:
            raise InputError(f"the prompt's {length} tokens leave none to reply: {self._limit}")
        if room < options.min_tokens:
            raise InputError(
                f"the prompt's {length} tokens leave {room} to reply, and min_tokens is "
                f"{options.min_tokens}: {self._limit}"
            )
        return room

    def _text_output(
        self, options: RequestOptions, room: int, continued: Sequence[int]
    ) -> RequestOutput:
        """The output of a plain reply, whose text goes on from the `continued` tokens."""
        detokenizer = Detokenizer(
            self.tokenizer,
            continued,
            options.stop,
            options.skip_special_tokens,
            min_tokens=options.min_tokens,
        )
        return RequestOutput(options, room, self.tokenizer, detokenizer)

    def _listed_ids(self, given: object) -> list[int]:
        return self.token_ids("token_ids", checks.items("token_ids", given, "a list of token ids"))

    def _infill_ids(self, prefix: object, options: RequestOptions, *, bounded: bool) -> list[int]:
        self.require("generate")
        if not isinstance(prefix, str):
            raise InputError(_SUFFIX_NEEDS_TEXT)
        infill, suffix = self.options.infill, options.suffix or ""
        if infill is None:
            raise InputError(
                "this model cannot fill in the middle, as neither its vocabulary nor its template "
                "has the tokens for it: leave suffix out, or use a code model"
            )
        if bounded:
            self._refuse_huge(prefix + suffix)
        ids = infill.encode(prefix, suffix, options.add_special_tokens, bool(options.parse_special))
        return self.token_ids("the prompt", ids)

    def _history(self, given: Messages, options: RequestOptions) -> Messages:
        """The messages to answer: all, or with `truncate_history` those that leave room to."""
        if not (options.truncate_history and isinstance(given, list | tuple)):
            return given
        share = self.max_length // _REPLY_SHARE
        most = self.max_length - max(
            min(options.max_new_tokens or share, share), options.min_tokens
        )

        def fits(some: Messages) -> bool:
            messages, images = gather_images(some, options.images)
            try:
                ids = self._chat_ids(messages, options, bounded=True)
            except _HugeTextError:
                return False
            if len(ids) > most:  # so its images need not be decoded
                return False
            multimodal = self._attach_images(ids, images, bounded=False)
            return len(multimodal.token_ids if multimodal else ids) <= most

        return latest_messages(given, fits)

    def _chat_ids(
        self, messages: Any, options: RequestOptions, *, bounded: bool = False, **more: Any
    ) -> list[int]:
        tools = options.tools
        capabilities = self.chat.capabilities(tools)
        is_unwanted = tools and options.tool_choice.mode == "none"
        if is_unwanted and self._structured.opener_id(capabilities) is None:
            tools = None  # calls cannot be banned, so the model must not hear of the tools
        thinking = capabilities.thinking_arguments(
            options.reasoning_effort, options.thinking_budget
        )
        arguments = {**thinking, **options.chat_template_kwargs, **more}
        settings = bool(options.parse_special), options.continue_final_message
        check = self._refuse_huge if bounded else lambda text: None
        return self._with_margins(self.chat.encode(messages, tools, arguments, *settings, check))

    def _with_margins(self, ids: list[int]) -> list[int]:
        return self.vision.with_margins(ids) if self.vision else ids

    def _attach_images(
        self, ids: list[int], images: Sequence[object], *, bounded: bool
    ) -> "MultimodalPrompt | None":
        if images and not self.vision:
            raise InputError(f"a {self.config.architecture} model takes no images")
        return self.vision.attach(ids, images, bounded=bounded) if self.vision else None

    def _refuse_huge(self, text: str) -> None:
        """A megabyte takes a second to tokenise, so a text unlikely to fit is counted in pieces."""
        if len(text.encode(errors="replace")) <= 6 * self.max_length + 2**16:
            return
        count = 0
        for pieces, end in enumerate(range(_PIECE, len(text), _PIECE), start=1):
            count += len(self.tokenizer.encode(text[end - _PIECE : end]))
            if count - _CUT_TOKENS * pieces > self.max_length:
                raise _HugeTextError(
                    f"the prompt's {len(text):,} characters are too many, at about "
                    f"{count * len(text) // end} tokens: {self._limit}"
                )


class OptionReader:
    """Checks options against one model, whose own generation config supplies the defaults."""

    def __init__(
        self,
        config: ModelConfig,
        model_defaults: Mapping[str, Any],
        find_adapter: Callable[[object], Adapter | None],
        infill: InfillFormat | None,
    ) -> None:
        self._vocab_size, self._find_adapter, self.infill = config.vocab_size, find_adapter, infill
        own = {"eos_token_ids": config.eos_token_ids, "tool_choice": ToolChoice()}
        self.model_defaults = model_defaults
        self._defaults = _DEFAULTS | own | self._checked(model_defaults)

    def read(
        self, given: Mapping[str, Any], overrides: Mapping[str, Any] | None = None
    ) -> RequestOptions:
        """The options of one prompt."""
        return self._options(self._checked({**given, **(overrides or {})}), {})

    def use_adapter(self, adapter: Adapter | None) -> None:
        """Makes an adapter that of every request which names none."""
        self._defaults["adapter"] = adapter

    def share(self, given: Mapping[str, Any]) -> Callable[[object], RequestOptions]:
        """Checks the options of many prompts. The result gives one prompt's, from its overrides."""
        shared = self._checked(given)
        if shared.get("images"):
            from treadle.images.processor import SharedImage

            shared["images"] = [SharedImage(image) for image in shared["images"]]
        built = self._options(shared, {}).built

        def read(overrides: object) -> RequestOptions:
            own = {} if overrides is None else overrides
            if not isinstance(own, Mapping):
                raise checks.refuse("a prompt's options", "a mapping", overrides)
            kept = {name: value for name, value in shared.items() if name not in own}
            return self._options(kept | self._checked(own), built if set(own) <= _LIGHT else {})

        return read

    def _checked(self, given: Mapping[str, Any]) -> dict[str, Any]:
        values = check_given(GenerationOptions, given, "load()", self._vocab_size)
        values |= {name: parse(values[name]) for name, parse in _PARSERS.items() if name in values}
        if "adapter" in values:
            values["adapter"] = self._find_adapter(values["adapter"])
        return {name: value for name, value in values.items() if value is not None}

    def _options(self, checked: Mapping[str, Any], built: dict[Hashable, Any]) -> RequestOptions:
        values: dict[str, Any] = {**self._defaults, **checked}
        if values["penalty_window"] == 0:
            values |= {"repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}
        if values["seed"] is None:
            values["seed"] = int.from_bytes(os.urandom(8))
        if values["reasoning_effort"] and values["thinking_budget"] is None:
            values["thinking_budget"] = EFFORT_BUDGETS[values["reasoning_effort"]]
        values["top_k"] = min(values["top_k"], self._vocab_size)
        sampling = Sampling(**{name: values.pop(name) for name in _SAMPLING})

        ends, more_ends = values.pop("eos_token_ids"), values.pop("stop_token_ids")
        if values["suffix"] is not None and self.infill and "eos_token_ids" not in checked:
            ends = self.infill.end_ids.union(ends)
        if values.pop("ignore_eos"):
            ends = ()
        if "ends" not in built:
            built["ends"] = frozenset(more_ends).union(ends)
        options = RequestOptions(
            sampling=sampling, eos_token_ids=built["ends"], built=built, **values
        )
        return self._with_minimum(options) if options.min_tokens else options

    def _with_minimum(self, options: RequestOptions) -> RequestOptions:
        least, most, size = options.min_tokens, options.max_new_tokens, self._vocab_size
        if most is not None and least > most:
            raise InputError(f"min_tokens is {least}, but the reply may have at most {most} tokens")

        def not_ending() -> Mask:
            return mask_of(slice(size), size) & ~mask_of(list(options.eos_token_ids), size)

        return replace(options, not_ending=options.once("not ending", not_ending))


def _is_chat(prompt: object) -> bool:
    return isinstance(prompt, Sequence) and len(prompt) > 0 and isinstance(prompt[0], Mapping)


def _raw_settings(options: RequestOptions) -> tuple[bool, bool]:
    """Whether raw text gets special tokens, and whether it can spell them."""
    if options.tools:
        raise InputError(_TOOLS_NEED_MESSAGES)
    return options.add_special_tokens, options.parse_special is not False
