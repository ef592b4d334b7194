"""A reply's text, made token by token."""

from collections.abc import Sequence, Set

from treadle.errors import InputError
from treadle.text.checks import checked_text
from treadle.text.replies.stops import ControlStopScanner, StopScanner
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
        min_tokens: int = 0,
        controls_only: bool = False,
    ) -> None:
        """`kept` holds control tokens that are never skipped. `decoder` replaces the usual one.

        A stop string that ends within the first `min_tokens` is ordinary text. With
        `controls_only`, the caller looks for those that come as text, and this one for the rest.
        """
        stop = [stop] if isinstance(stop, str) else stop
        if not all(checked_text(text, "a stop string") for text in stop):
            raise InputError("a stop string cannot be empty")
        self.stopped = False
        self._tokens_due = min_tokens
        self._vocab_size = tokenizer.vocab_size
        skipped = tokenizer._control_ids if skip_special_tokens else frozenset()
        self.skipped = skipped - kept if kept else skipped
        spellings = _controls_in(stop, tokenizer)
        self._controls = ControlStopScanner(stop, spellings, self.skipped) if spellings else None
        plain = StopScanner(stop) if stop and not controls_only else None
        self._scanners = [scanner for scanner in (self._controls, plain) if scanner]  # in a chain
        context = [int(i) for i in prompt_ids[-_CONTEXT:] if 0 <= i < self._vocab_size]
        starts_afresh = context and context[-1] in tokenizer._control_ids
        self._decoder = decoder or tokenizer._codec.decoder(() if starts_afresh else context)

    @property
    def stop_string(self) -> str | None:
        return next((each.found for each in reversed(self._scanners) if each.found), None)

    @property
    def may_stop(self) -> bool:
        """Whether the last token came after the first `min_tokens`."""
        return self._tokens_due < 0

    def push(self, token_id: int) -> str:
        """The text that this token makes certain, which may be none."""
        self._tokens_due -= 1
        if self.stopped or not 0 <= token_id < self._vocab_size:
            return ""
        is_skipped = token_id in self.skipped
        text = "" if is_skipped else self._decoder.push(token_id)
        if self._controls and (spelling := self._controls.spellings.get(token_id)):
            text = self._controls.mark(spelling if is_skipped else text)
        return self._release(text, is_last=False) if self._scanners else text

    def finish(self) -> str:
        """The text that was kept back, now that no token follows."""
        return self._release("" if self.stopped else self._decoder.finish(), is_last=True)

    def _release(self, text: str, *, is_last: bool) -> str:
        for scanner in self._scanners:
            scanner.is_armed = self.may_stop
            text = scanner.push(text) + (scanner.flush() if is_last else "")
            self.stopped |= scanner.found is not None
        return text


def _controls_in(stop: Sequence[str], tokenizer: Tokenizer) -> dict[int, str]:
    """The control tokens that these strings spell, by id."""
    joined = "\0".join(stop)
    controls = tokenizer._codec.controls.items() if stop else ()
    return {token_id: spelling for spelling, token_id in controls if spelling in joined}
