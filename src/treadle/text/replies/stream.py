"""A reply's text, made token by token."""

from collections.abc import Sequence, Set

from treadle.text.replies.stops import StopScanner
from treadle.text.tokenizing.codec import Decoder
from treadle.text.tokenizing.tokenizer import Tokenizer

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
        *,
        kept: Set[int] = frozenset(),
        decoder: Decoder | None = None,
    ) -> None:
        """`kept` holds control tokens that are never skipped. `decoder` replaces the usual one."""
        self.stopped = False
        self._stops = StopScanner(stop) if stop else None
        self._vocab_size = tokenizer.vocab_size
        skipped = tokenizer._control_ids if skip_special_tokens else frozenset()
        self._skipped = skipped - kept if kept else skipped
        context = [int(i) for i in prompt_ids[-_CONTEXT:] if 0 <= i < self._vocab_size]
        starts_afresh = context and context[-1] in tokenizer._control_ids
        self._decoder = decoder or tokenizer._codec.decoder(() if starts_afresh else context)

    @property
    def stop_string(self) -> str | None:
        return self._stops.found if self._stops else None

    def push(self, token_id: int) -> str:
        """The text that this token makes certain, which may be none."""
        if self.stopped or token_id in self._skipped or not 0 <= token_id < self._vocab_size:
            return ""
        text = self._decoder.push(token_id)
        return self._release(self._stops, text) if self._stops else text

    def finish(self) -> str:
        """The text that was kept back, now that no token follows."""
        text = "" if self.stopped else self._decoder.finish()
        return self._release(self._stops, text) + self._stops.flush() if self._stops else text

    def _release(self, stops: StopScanner, text: str) -> str:
        text = stops.push(text)
        self.stopped = stops.found is not None
        return text
