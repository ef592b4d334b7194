"""A history that can be continued, forked and saved.

A session holds tokens and never pages. What it has computed lives in the prefix cache, so an idle
one starves nobody, a fork shares everything, and whatever is evicted is simply computed again.
"""

import copy
import io
import os
import uuid
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack

import numpy as np
from numpy.typing import NDArray

from treadle.engine.core import Core
from treadle.engine.request import Context, Export, Reading
from treadle.engine.requests.builder import TokenIds
from treadle.engine.results import Delta, Generation
from treadle.engine.saving import session_file, spelling
from treadle.errors import InputError, ModelError, TreadleError
from treadle.images.prompt import MultimodalPrompt
from treadle.options import checks
from treadle.options.generation import Options, ReplyOptions, Tools
from treadle.text import Tokenizer, gather_images
from treadle.text.prompts.messages import plain_data

OnToken = Callable[[Delta], object]


class Session:
    """Made by `model.session()`. For one thread at a time. A call that fails changes nothing."""

    def __init__(
        self, core: Core, tokenizer: Tokenizer, vocab_size: int, cache_salt: str | None
    ) -> None:
        self._core, self._tokenizer, self._vocab_size = core, tokenizer, vocab_size
        self._salt = core.options.read({"cache_salt": cache_salt}).cache_salt
        if not core.limits.prefix_cache:
            self._salt = uuid.uuid4().hex  # it still keeps its own work, but shares none
        self.reset()

    @property
    def token_ids(self) -> list[int]:
        return list(self._history.token_ids)

    @property
    def messages(self) -> list[dict[str, Any]]:
        return copy.deepcopy(list(self._history.messages))

    def reset(self) -> None:
        self._history = session_file.History()
        self._illustrated: MultimodalPrompt | None = None

    def fork(self) -> "Session":
        return copy.copy(self)  # a history is never changed, only replaced

    def feed(self, token_ids: TokenIds | str) -> NDArray[np.float32]:
        """Adds tokens, and gives the logits for the token after them."""
        ids = self._with(token_ids, add_special=True, parse_special=True)
        request = Reading(self._context(ids), len(ids) - 1, self._vocab_size)
        self._core.wait([request])
        self._history = self._history._replace(token_ids=ids, is_chat=False)
        logits: NDArray[np.float32] = request.values[0]
        return logits

    def generate(
        self,
        prompt: TokenIds | str | None = None,
        *,
        on_token: OnToken | None = None,
        **options: Unpack[ReplyOptions],
    ) -> Generation:
        """Adds any prompt, and then a reply. `on_token` sees each delta; False from it halts."""
        read = self._options(options)
        if read.images:
            raise InputError("a session takes images through chat()")
        ids = self.token_ids
        if prompt is not None or not ids:
            ids = self._with(
                "" if prompt is None else prompt,
                read.add_special_tokens,
                read.parse_special is not False,
            )
        out = self._answer(self._context(ids, is_reading=False), read, on_token, is_chat=False)
        self._history = self._history._replace(token_ids=ids + out.token_ids, is_chat=False)
        return out

    def chat(
        self,
        message: str | Mapping[str, Any] | Sequence[Mapping[str, Any]],
        tools: Tools | None = None,
        *,
        on_token: OnToken | None = None,
        **options: Unpack[ReplyOptions],
    ) -> Generation:
        """Adds a user's text, or any messages, and then the model's answer."""
        if not self._history.is_chat:
            raise InputError("a chat cannot follow feed() or generate(): reset() the session first")
        read = self._options({**options, "tools": tools})
        if isinstance(message, str):
            message = {"role": "user", "content": message}
        new = [message] if isinstance(message, Mapping) else checks.items("messages", message)
        added, found = gather_images(new, read.images)
        messages = [
            *self._history.messages,
            *plain_data([*map(_without_images, added)], "messages"),
        ]
        images = [*self._history.images, *map(_image_file, found)]
        context = self._core.build.chat_context(messages, replace(read, images=images))
        out = self._answer(
            replace(context, cache=True, salt=self._salt), read, on_token, is_chat=True
        )
        messages.append(_message(out, messages.pop() if read.continue_final_message else {}))
        self._remember(
            context.illustrated,
            session_file.History(context.token_ids + out.token_ids, messages, images),
        )
        return out

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the history and what was computed for it. The file appears whole or not at all."""
        file, core, stored = checks.path("the session's path", path), self._core, None
        numerics = core.numerics()
        if len(self._history.token_ids) > 1:
            export = Export(self._context(self.token_ids), core.limits)
            with suppress(ModelError):  # its files have changed, and the tokens are enough
                core.wait([export])
                stored = export.exported if core.numerics() == numerics else None
        spellings = spelling.spellings(self._tokenizer, self._history.token_ids)
        history = self._history._replace(spellings=spellings)
        session_file.write(file, history, core.identity, numerics, stored)

    def _load(self, path: Path) -> None:
        core = self._core
        history, stored = session_file.read(
            path,
            core.identity,
            core.numerics(),
            core.footprint,
            core.limits,
        )
        ids = checks.token_ids(f"the session in {path}", history.token_ids, self._vocab_size)
        illustrated = None
        if context := self._retokenized(path, history):
            ids, illustrated = context.token_ids, context.illustrated
        elif history.images:  # they are patched anew, perhaps to another number of tokens
            end = sum(history.image_spans[-1])
            prompt = ids[:end]
            for start, count in reversed(history.image_spans):
                del prompt[start + 1 : start + count]
            context = core.build.context(prompt, history.images)
            ids, illustrated = context.token_ids + ids[end:], context.illustrated
        core.build.check_length(f"the session in {path} has", len(ids))
        self._remember(illustrated, history._replace(token_ids=ids, spellings=None))
        if stored and ids == history.token_ids:
            request = Reading(self._context(ids), stored.end, self._vocab_size)
            request.stored = stored
            core.wait([request])

    def _retokenized(self, path: Path, history: session_file.History) -> Context | None:
        """None if the tokens mean what they did. If not, the messages' tokens or a refusal."""
        tokenizer, ids, messages = self._tokenizer, history.token_ids, history.messages
        refusal = f"{path} was saved with another tokenizer"
        if history.spellings is not None:
            if change := spelling.respelled(tokenizer, ids, history.spellings):
                raise InputError(f"{refusal}: {change}")
            return None
        # An early file has only its messages to go by, and a template may have left lines out.
        if not (missing := spelling.missing_lines(tokenizer, ids, messages)):
            return None
        options = self._core.options.read(
            {"chat_template_kwargs": {"add_generation_prompt": False}}
        )
        with suppress(TreadleError):
            context = self._core.build.chat_context(
                messages, replace(options, images=history.images)
            )
            if {*missing} <= {*spelling.missing_lines(tokenizer, context.token_ids, messages)}:
                return None
            if history.is_chat:
                return context
        raise InputError(f"{refusal}: its tokens no longer spell {missing[0]!r:.60}")

    def _remember(
        self, illustrated: MultimodalPrompt | None, history: session_file.History
    ) -> None:
        spans = [(p.start, p.tokens) for p in illustrated.images] if illustrated else []
        self._illustrated, self._history = illustrated, history._replace(image_spans=spans)

    def _options(self, given: Mapping[str, Any]) -> Options:
        options = self._core.options.read(given)
        if options.n != 1 or options.cache_salt is not None:
            raise InputError(
                "a session has one history and one cache_salt: use fork() in place of n"
            )
        return options

    def _with(self, given: object, add_special: bool, parse_special: bool) -> list[int]:
        known = self.token_ids
        ids = known + self._core.build.ids(
            "the prompt", given, add_special and not known, parse_special
        )
        self._core.build.check_length("the session would have", len(ids))
        return ids

    def _context(self, ids: list[int], *, is_reading: bool = True) -> Context:
        """To go on from a last token, its logits are computed again, from the state before it."""
        return Context(
            ids, self._illustrated, [len(ids) - 1] if is_reading else [], True, self._salt
        )

    def _answer(
        self, context: Context, options: Options, on_token: OnToken | None, *, is_chat: bool
    ) -> Generation:
        [reply] = self._core.build.replies_to(context, options, is_chat=is_chat)
        reply.on_token = on_token
        return self._core.answer([reply])


def _message(reply: Generation, begun: Mapping[str, Any]) -> dict[str, Any]:
    """The reply as history. It may go on from a message that the caller began."""
    before = begun.get("content") or ""
    part = {"type": "text", "text": reply.text}
    content = before + reply.text if isinstance(before, str) else [*before, part]
    message = {**begun, "role": "assistant", "content": content}
    if reply.reasoning:
        message["reasoning_content"] = reply.reasoning
    if reply.tool_calls:
        message["tool_calls"] = copy.deepcopy(reply.tool_calls)
    return message


def _without_images(message: Any) -> Any:
    if not (isinstance(message, Mapping) and isinstance(message.get("content"), list | tuple)):
        return message

    def is_image(part: object) -> bool:
        return isinstance(part, Mapping) and part.get("type") in ("image", "image_url")

    return {
        **message,
        "content": [{"type": "image"} if is_image(p) else p for p in message["content"]],
    }


def _image_file(image: object) -> bytes:
    """A copy that can be saved, and that changes to the caller's file or array leave alone."""
    from treadle.images.decoding import decode  # imports Pillow

    picture, file = decode(image, "an image"), io.BytesIO()
    if isinstance(image, str | os.PathLike):
        return Path(image).expanduser().read_bytes()
    if isinstance(image, bytes):
        return image
    picture.save(file, "PNG", compress_level=1, exif=b"")
    return file.getvalue()
