"""A reply's text, made token by token."""

from collections.abc import Sequence

from treadle.errors import InputError
from treadle.text.checks import checked_text
from treadle.text.tokenizer import Tokenizer

_CONTEXT = 4  # prompt tokens that can bear on the reply's text


class TextStream:
    """Decodes one reply in whole characters, and ends it before the first stop string.

    The reply continues the prompt's text, so it keeps a leading space. After a control token, or
    with no prompt, it is a new text and decodes as one.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt_ids: Sequence[int] = (),
        stop: Sequence[str] = (),
        skip_special_tokens: bool = False,
    ) -> None:
        self.stopped = False
        self._stops = [stop] if isinstance(stop, str) else list(stop)
        if not all(checked_text(text, "a stop string") for text in self._stops):
            raise InputError("a stop string cannot be empty")
        self._stop_initials = {text[0] for text in self._stops}
        self._held = ""  # text that may turn out to begin a stop string
        self._vocab_size = tokenizer.vocab_size
        self._skipped = tokenizer._control_ids if skip_special_tokens else frozenset()
        context = [int(i) for i in prompt_ids[-_CONTEXT:] if 0 <= i < self._vocab_size]
        starts_afresh = context and context[-1] in tokenizer._control_ids
        self._decoder = tokenizer._codec.decoder(() if starts_afresh else context)

    def push(self, token_id: int) -> str:
        """The text that this token makes certain, which may be none."""
        if self.stopped or token_id in self._skipped or not 0 <= token_id < self._vocab_size:
            return ""
        text = self._decoder.push(token_id)
        return self._release(text) if self._stops else text

    def finish(self) -> str:
        """The text that was kept back, now that no token follows."""
        if self.stopped:
            return ""
        text = self._release(self._decoder.finish())
        held, self._held = self._held, ""
        return text + held

    def _release(self, new: str) -> str:
        text, self._held = self._held + new, ""
        if self._stop_initials.isdisjoint(text):
            return text
        if starts := [start for stop in self._stops if (start := text.find(stop)) >= 0]:
            self.stopped = True
            return text[: min(starts)]
        for start, character in enumerate(text):
            if character in self._stop_initials:
                tail = text[start:]
                if any(stop.startswith(tail) for stop in self._stops):
                    self._held = tail
                    return text[:start]
        return text
