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
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np
from numpy.typing import NDArray

from treadle.backends import Backend, Storage
from treadle.backends.adapters import Adapter
from treadle.engine.engine import EngineThread
from treadle.engine.input_processor import InputProcessor, TokenIds
from treadle.engine.kv_transfer import HostKV
from treadle.engine.loading.model_loader import ModelLoader
from treadle.engine.request import LogitsRequest, RequestOptions, TokenizedPrompt
from treadle.engine.results import Delta, Generation
from treadle.engine.saving import session_file
from treadle.errors import InputError, ModelError, TreadleError
from treadle.options import checks
from treadle.options.generation import ReplyOptions, Tools
from treadle.scheduling import Limits, Row
from treadle.text import gather_images
from treadle.text.checks import plain_data

if TYPE_CHECKING:
    from treadle.engine.multimodal import MultimodalPrompt

OnToken = Callable[[Delta], object]


class Session:
    """Made by `model.session()`. For one thread at a time. A call that fails changes nothing."""

    def __init__(
        self,
        inputs: InputProcessor,
        thread: EngineThread,
        loader: ModelLoader,
        cache_salt: str | None,
        adapter: Adapter | None,
        saved: Path | None = None,
    ) -> None:
        self._inputs, self._thread, self._loader = inputs, thread, loader
        self._tokenizer, self._vocab_size = inputs.tokenizer, inputs.config.vocab_size
        self._salt, self._adapter = cache_salt, adapter
        if not thread.engine.scheduler.limits.prefix_cache:
            self._salt = uuid.uuid4().hex  # it still keeps its own work, but shares none
        self.reset()
        if saved is not None:
            self._load(saved)

    @property
    def token_ids(self) -> list[int]:
        """The whole history, as tokens."""
        return list(self._history.token_ids)

    @property
    def messages(self) -> list[dict[str, Any]]:
        """The chat so far."""
        return copy.deepcopy(list(self._history.messages))

    def reset(self) -> None:
        """Empties the history."""
        self._history = session_file.History()
        self._multimodal: MultimodalPrompt | None = None

    def fork(self) -> "Session":
        """Another session with the same history, and all that was computed for it."""
        return copy.copy(self)  # a history is never changed, only replaced

    def feed(self, token_ids: TokenIds | str) -> NDArray[np.float32]:
        """Adds tokens, and gives the logits for the token after them."""
        ids = self._extended(token_ids, add_special=True, parse_special=True)
        request = LogitsRequest(self._prompt(ids), len(ids) - 1, self._vocab_size)
        self._thread.run([request])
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
            ids = self._extended(
                "" if prompt is None else prompt,
                read.add_special_tokens,
                read.parse_special is not False,
            )
        out = self._answer(self._prompt(ids, is_reading=False), read, on_token, is_chat=False)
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
        tokenized = self._inputs.chat_prompt(messages, replace(read, images=images))
        out = self._answer(
            replace(tokenized, cache=True, salt=self._salt), read, on_token, is_chat=True
        )
        messages.append(_message(out, messages.pop() if read.continue_final_message else {}))
        self._remember(
            tokenized.multimodal,
            session_file.History(tokenized.token_ids + out.token_ids, messages, images),
        )
        return out

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the history and what was computed for it. The file appears whole or not at all."""
        file, engine, stored = checks.path("the session's path", path), self._thread.engine, None
        numerics = engine.runner.numerics
        if len(self._history.token_ids) > 1:
            export = KvExportRequest(self._prompt(self.token_ids), engine.scheduler.limits)
            with suppress(ModelError):  # its files have changed, and the tokens are enough
                self._thread.run([export])
                stored = export.exported if engine.runner.numerics == numerics else None
        spellings = session_file.spellings(self._tokenizer, self._history.token_ids)
        history = self._history._replace(spellings=spellings)
        loader = self._loader
        session_file.write(file, history, self._identity(), numerics, loader.footprint, stored)

    def _identity(self) -> dict[str, Any]:
        """What a file must have been saved with: this model, and this adapter or none."""
        return self._loader.identity | {"adapter": self._adapter and self._adapter.digest}

    def _load(self, path: Path) -> None:
        """Takes its history from a file, and puts what the file has computed in the cache."""
        engine, loader = self._thread.engine, self._loader
        history, stored = session_file.read(
            path,
            self._identity(),
            engine.runner.numerics,
            loader.footprint,
            engine.scheduler.limits,
        )
        ids = checks.token_ids(f"the session in {path}", history.token_ids, self._vocab_size)
        multimodal = None
        if tokenized := self._retokenized(path, history):
            ids, multimodal = tokenized.token_ids, tokenized.multimodal
        elif history.images:  # they are patched anew, perhaps to another number of tokens
            end = sum(history.image_spans[-1])
            vision = self._inputs.vision  # without one, the next line refuses the images
            prompt = vision.detach(ids[:end], history.image_spans) if vision else ids[:end]
            tokenized = self._inputs.prompt(prompt, history.images)
            ids, multimodal = tokenized.token_ids + ids[end:], tokenized.multimodal
        self._inputs.check_length(f"the session in {path} has", len(ids))
        self._remember(multimodal, history._replace(token_ids=ids, spellings=None))
        if stored and ids == history.token_ids:
            request = LogitsRequest(self._prompt(ids), stored.end, self._vocab_size)
            request.stored = stored
            self._thread.run([request])

    def _retokenized(self, path: Path, history: session_file.History) -> TokenizedPrompt | None:
        """Tokenises a chat anew if the tokenizer has changed. None if its tokens still hold."""
        tokenizer, ids, messages = self._tokenizer, history.token_ids, history.messages
        refusal = f"{path} was saved with another tokenizer"
        if history.spellings is not None:
            if change := session_file.changed_spelling(tokenizer, ids, history.spellings):
                raise InputError(f"{refusal}: {change}")
            return None
        # An early file has only its messages to go by, and a template may have left lines out.
        if not (missing := session_file.missing_lines(tokenizer, ids, messages)):
            return None
        options = self._inputs.options.read(
            {"chat_template_kwargs": {"add_generation_prompt": False}}
        )
        with suppress(TreadleError):
            tokenized = self._inputs.chat_prompt(messages, replace(options, images=history.images))
            if {*missing} <= {
                *session_file.missing_lines(tokenizer, tokenized.token_ids, messages)
            }:
                return None
            if history.is_chat:
                return tokenized
        raise InputError(f"{refusal}: its tokens no longer spell {missing[0]!r:.60}")

    def _remember(
        self, multimodal: "MultimodalPrompt | None", history: session_file.History
    ) -> None:
        spans = [(p.start, p.tokens) for p in multimodal.images] if multimodal else []
        self._multimodal, self._history = multimodal, history._replace(image_spans=spans)

    def _options(self, given: Mapping[str, Any]) -> RequestOptions:
        options = self._inputs.options.read(given)
        if options.n != 1 or options.cache_salt is not None:
            raise InputError(
                "a session has one history and one cache_salt: use fork() in place of n"
            )
        if options.adapter not in (None, self._adapter):
            raise InputError("a session has one adapter: give it to session() or load_session()")
        return replace(options, adapter=self._adapter)

    def _extended(self, given: object, add_special: bool, parse_special: bool) -> list[int]:
        known = self.token_ids
        ids = known + self._inputs.token_ids(
            "the prompt", given, add_special and not known, parse_special
        )
        self._inputs.check_length("the session would have", len(ids))
        return ids

    def _prompt(self, ids: list[int], *, is_reading: bool = True) -> TokenizedPrompt:
        """With `is_reading`, it keeps the state before the last token, to compute that again."""
        return TokenizedPrompt(
            ids, self._multimodal, [len(ids) - 1] if is_reading else [], True, self._salt
        ).with_adapter(self._adapter)

    def _answer(
        self,
        tokenized: TokenizedPrompt,
        options: RequestOptions,
        on_token: OnToken | None,
        *,
        is_chat: bool,
    ) -> Generation:
        [request] = self._inputs.requests_for(tokenized, options, is_chat=is_chat)
        request.on_token = on_token
        self._thread.run([request])
        return request.result()


class KvExportRequest(LogitsRequest):
    """Copies out the keys, values and state of all but the last token, to save a session.

    For a recurrent model, its prompt must have a checkpoint before the last token.
    """

    def __init__(self, prompt: TokenizedPrompt, limits: Limits) -> None:
        super().__init__(prompt, len(prompt.token_ids) - 1)
        self.exported: HostKV | None = None
        self._limits = limits
        self._state: NDArray[np.uint8] | None = None

    def before_step(self, storage: Storage, row: Row) -> None:
        """Takes the recurrent state, before the step of the last token moves it on."""
        if 0 < row.start == self.logits_from:
            self._state = storage.read_state(row.state_slot)

    def read(self, backend: Backend, row: Row, logit_rows: range) -> None:
        self.exported = HostKV.copy_out(
            backend.caches, self._limits, row.block_tables, self.logits_from, self._state
        )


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
