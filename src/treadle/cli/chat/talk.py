"""A conversation together with its loaded model."""

import os
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import treadle
from treadle.cli.chat.conversation import ChatRecord
from treadle.cli.flags import GenerationFlags, LoadFlags
from treadle.cli.replies import ReplyPrinter
from treadle.cli.terminal import complain, say
from treadle.options import check_given

# The flags that describe the first model, and would be wrong for another.
_OF_ONE_MODEL = {
    *("adapters", "architecture", "chat_template", "mmproj", "max_image_tokens", "quantize"),
    *("rope_scaling", "speculate", "tokenizer"),
    *("adapter", "eos_token_ids", "logit_bias", "stop_token_ids"),
}
_MORE_ROOM = "/set parameter num_ctx N changes the context, and /clear starts afresh"


class Talk:
    """Answers messages. A change that fails leaves the model and the conversation as they were."""

    def __init__(self, start: ChatRecord, loading: LoadFlags, flags: GenerationFlags) -> None:
        self._first_model, self._loading, self._flags = start.model, loading, flags
        self._model: treadle.Model | None = self._load(start)
        self._was_truncated = False
        self.conversation = start
        self.shows_speed = False
        self.file: Path | None = None  # which it was last read from or saved to
        self.contested: Path | None = None  # the file that the last turn declined to replace
        self._filed: bytes | None = None  # what `file` held then

    @property
    def model(self) -> treadle.Model:
        """The conversation's model, which is loaded again if it made way for one that failed."""
        self._model = self._model or self._load(self.conversation)
        return self._model

    def options(self, conversation: ChatRecord) -> dict[str, Any]:
        """The options of a reply."""
        options = {"truncate_history": True} | self._for(conversation, self._flags)
        return options | conversation.without(["context"]).options

    def change(self, new: ChatRecord) -> None:
        """Goes on with another conversation, which may have another model or other options."""
        old = self.conversation
        if (new.model, new.options.get("context")) == (old.model, old.options.get("context")):
            self._check(self.model, new)
        else:
            if new.model != old.model:
                treadle.describe(new.model)  # finds most faults while the old model is still here
            self.close()  # or the new one would be planned for the memory that is left
            try:
                self._model = self._load(new)
            except (treadle.TreadleError, KeyboardInterrupt):
                with suppress(treadle.TreadleError):
                    self._model = self._load(old)
                raise
        self.conversation, self._was_truncated = new, False

    def recall(self, path: Path) -> None:
        """Shows where a conversation that was read from this file left off."""
        self.file, self._filed = path, _contents(path)
        messages = self.conversation.messages
        say(f"Opened {path}, with {len(messages)} messages.")
        for message in messages[-2:]:
            say(f"\n[{message['role']}] {message.get('content', '')}")

    def save(self, path: Path) -> None:
        """Replaces a file that holds anything but this conversation only if asked twice running."""
        contested, self.contested = self.contested, None
        is_ours = path == self.file and _contents(path) == self._filed
        if os.path.lexists(path) and not (is_ours or path == contested):
            self.contested = path
            why = "has been changed from elsewhere" if path == self.file else "exists already"
            raise treadle.InputError(f"{path} {why}. The same command again replaces it")
        self.conversation.write(path)
        self.file, self._filed = path, _contents(path)

    def answer(self, text: str) -> None:
        """Shows the reply, and adds both to the conversation unless the message was refused."""
        self.contested = None
        model, options = self.model, self.options(self.conversation)
        asked = [*self.conversation.messages, {"role": "user", "content": text}]
        pieces, result, printer = [], None, ReplyPrinter()
        try:
            with suppress(KeyboardInterrupt), closing(model.stream(asked, **options)) as deltas:
                for delta in deltas:
                    pieces.append(delta.text)
                    result = delta.result
                    printer.show(delta)
        except treadle.InputError as error:
            if "the context is" not in str(error):
                raise
            raise treadle.InputError(f"{error}; {_MORE_ROOM}") from None
        reply = {"role": "assistant", "content": "".join(pieces)}
        self.conversation = replace(self.conversation, messages=[*asked, reply])
        print(flush=True)
        if result:
            self._report(result, self.count_tokens(asked))

    def count_tokens(self, messages: list[dict[str, Any]]) -> int:
        """The length of a prompt with all these messages, which need not fit."""
        options = self.options(self.conversation)
        options["truncate_history"] = False
        return self.model.count_tokens(messages, **options) if messages else 0

    def close(self) -> None:
        if self._model:
            self._model.close()
        self._model = None

    def _report(self, result: treadle.Generation, whole_prompt: int) -> None:
        context, count = self.model.config.context, len(result.token_ids)
        full = f"the context of {context} tokens is full"
        if result.finish_reason == "length" and result.prompt_tokens + count >= context:
            complain(
                f"the reply was cut short: {full}. If you go on, the oldest messages make way; "
                + _MORE_ROOM
            )
        elif result.finish_reason == "length":
            complain(f"the reply was cut short: it reached its limit of {count} tokens")
        if result.prompt_tokens < whole_prompt and not self._was_truncated:
            self._was_truncated = True
            complain(
                f"{full}, so the model no longer sees the oldest messages, which /save still "
                f"keeps; {_MORE_ROOM}"
            )
        if self.shows_speed and (timings := result.timings):
            say(
                f"{result.prompt_tokens} prompt tokens in {timings.time_to_first_token:.2f} s, "
                f"then {count} at {timings.tokens_per_second:.1f} tokens/s"
            )

    def _for(self, conversation: ChatRecord, flags: dict[str, Any]) -> dict[str, Any]:
        is_first = conversation.model == self._first_model
        return {k: v for k, v in flags.items() if is_first or k not in _OF_ONE_MODEL}

    def _load(self, conversation: ChatRecord) -> treadle.Model:
        loading = LoadFlags(self._for(conversation, self._loading))
        if "context" in conversation.options:
            loading["context"] = conversation.options["context"]
        model = loading.load(conversation.model)
        try:
            self._check(model, conversation)
        except BaseException:
            model.close()
            raise
        return model

    def _check(self, model: treadle.Model, conversation: ChatRecord) -> None:
        """Shows a missing template or a bad option now, and not after the user has typed."""
        options = self.options(conversation)
        check_given(treadle.GenerationOptions, dict.fromkeys(options), "load()")  # just the names
        if options.get("n") not in (None, 1):
            raise treadle.InputError("a conversation takes one reply at a time: leave --n out")
        model.stream([{"role": "user", "content": "Hello"}], **options).close()


def _contents(path: Path) -> bytes | None:
    try:
        return path.read_bytes()
    except OSError:
        return None
