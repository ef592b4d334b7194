"""Turns a reply's tokens into text as they arrive, and ends it at a stop string."""

import codecs
import re
from collections.abc import Callable, Collection, Mapping, Sequence, Set
from typing import TYPE_CHECKING, Protocol

from treadle.errors import InputError
from treadle.text.checks import checked_text

if TYPE_CHECKING:  # tokenizers are built on this module
    from treadle.text.tokenizer.base import Tokenizer

_CONTEXT = 4  # prompt tokens that can bear on the reply's text


# These bracket a control token's spelling, since no decoded text has a lone surrogate.
_OPEN, _CLOSE = "\ud800", "\ud801"


_LONGEST_CHARACTER = 4  # bytes of UTF-8, and so tokens


SPACE_MARK = "▁"  # how SentencePiece writes a space
BYTE_PIECE = re.compile(r"<0x([0-9A-Fa-f]{2})>")
REPLACEMENT = "\ufffd"


# Byte-level BPE writes each byte as one visible character: itself, or the next free from U+0100.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_INVISIBLE = sorted(set(range(256)).difference(_VISIBLE))
_BYTE_OF = {chr(b): b for b in _VISIBLE} | {chr(256 + i): b for i, b in enumerate(_INVISIBLE)}
_CHARACTER_OF = {byte: character for character, byte in _BYTE_OF.items()}


class Detokenizer:
    """Decodes one reply in whole characters, and ends it before the first stop string.

    The reply continues the prompt's text, so it keeps a leading space. After a control token, or
    with no prompt, it is a new text and decodes as one.
    """

    def __init__(
        self,
        tokenizer: "Tokenizer",
        prompt_ids: Sequence[int] = (),
        stop: Sequence[str] = (),
        skip_special_tokens: bool = False,
        *,
        keep_special: Collection[str] = (),
        decoder: "IncrementalDecoder | None" = None,
        min_tokens: int = 0,
        controls_only: bool = False,
    ) -> None:
        """`keep_special` spells control tokens that are never skipped.

        A stop string that ends within the first `min_tokens` is ordinary text. With
        `controls_only`, only stop strings that spell control tokens are found here, and the caller
        looks for the others. `decoder` replaces the tokenizer's own.
        """
        stop = [stop] if isinstance(stop, str) else stop
        if not all(checked_text(text, "a stop string") for text in stop):
            raise InputError("a stop string cannot be empty")
        self.stopped = False
        self._tokens_due = min_tokens
        self._vocab_size = tokenizer.vocab_size
        codec = tokenizer.codec
        skipped = tokenizer.control_ids if skip_special_tokens else frozenset()
        kept = {codec.controls[text] for text in keep_special if text in codec.controls}
        self.skipped = skipped - kept if kept else skipped  # the ids that add no text
        spellings = _controls_in(stop, tokenizer)
        self._controls = _ControlStopChecker(stop, spellings, self.skipped) if spellings else None
        plain = StopChecker(stop) if stop and not controls_only else None
        self._checkers = [checker for checker in (self._controls, plain) if checker]  # in a chain
        context = [int(i) for i in prompt_ids[-_CONTEXT:] if 0 <= i < self._vocab_size]
        if context and context[-1] in tokenizer.control_ids:
            context = []
        self._decoder = decoder or (
            ByteDecoder(codec.exact_bytes.__getitem__, codec.strips_space and not context)
            if codec.exact_bytes is not None
            else _WindowDecoder(codec.decode, context)
        )

    @property
    def stop_string(self) -> str | None:
        """The stop string that ended the text, if one has."""
        return next((each.found for each in reversed(self._checkers) if each.found), None)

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
        return self._release(text, is_last=False) if self._checkers else text

    def finish(self) -> str:
        """The text that was kept back, now that no token follows."""
        return self._release("" if self.stopped else self._decoder.finish(), is_last=True)

    def _release(self, text: str, *, is_last: bool) -> str:
        for checker in self._checkers:
            checker.is_armed = self.may_stop
            text = checker.push(text) + (checker.flush() if is_last else "")
            self.stopped |= checker.found is not None
        return text


def _controls_in(stop: Sequence[str], tokenizer: "Tokenizer") -> dict[int, str]:
    """The control tokens that these strings spell, by id."""
    joined = "\0".join(stop)
    controls = tokenizer.codec.controls.items() if stop else ()
    return {token_id: spelling for spelling, token_id in controls if spelling in joined}


class StopChecker:
    """Passes text on up to the first stop string, holding back what may begin one."""

    def __init__(self, stop: Sequence[str]) -> None:
        self.found: str | None = None
        self.is_armed = True  # or else a stop string that ends now is ordinary text
        self._stops = [stop] if isinstance(stop, str) else stop
        self._initials = {text[0] for text in self._stops}
        self._held = ""  # text that may turn out to begin a stop string

    def push(self, new: str) -> str:
        """The text that is now certain to come before any stop string."""
        if self.found:
            return ""
        text, seen, self._held = self._held + new, len(self._held), ""
        if self._initials.isdisjoint(text):
            return text
        places = ((text.find(stop, max(seen - len(stop) + 1, 0)), stop) for stop in self._stops)
        if self.is_armed and (starts := [place for place in places if place[0] >= 0]):
            start, self.found = min(starts)
            return text[:start]
        for start, character in enumerate(text):
            if character in self._initials:
                tail = text[start:]
                if any(stop.startswith(tail) and stop != tail for stop in self._stops):
                    self._held = tail
                    return text[:start]
        return text

    def flush(self) -> str:
        """The text that was kept back, now that nothing follows it."""
        held, self._held = self._held, ""
        return held


class _ControlStopChecker(StopChecker):
    """Finds the stop strings that spell control tokens, where those very tokens were drawn.

    It sees them even if the text leaves them out. No other stop string can match a part of one.
    """

    def __init__(
        self, stop: Sequence[str], spellings: Mapping[int, str], skipped: Set[int]
    ) -> None:
        """`spellings` has the control tokens that any stop string holds, by id."""
        self.spellings = spellings
        longest_first = sorted(spellings.values(), key=len, reverse=True)
        self._control = re.compile("|".join(map(re.escape, longest_first)))
        self._shown = {self.mark(s): "" if i in skipped else s for i, s in spellings.items()}
        self._given = {marked: text for text in stop if (marked := self.mark(text)) != text}
        super().__init__(list(self._given))

    def mark(self, text: str) -> str:
        """Brackets each control token's spelling in the text."""
        return self._control.sub(rf"{_OPEN}\g<0>{_CLOSE}", text)

    def push(self, new: str) -> str:
        """Passes text on, as the base class does. A control token's text must come from `mark`."""
        text = self._unmark(super().push(new))
        self.found = self.found and self._given.get(self.found, self.found)
        return text

    def flush(self) -> str:
        return self._unmark(super().flush())

    def _unmark(self, text: str) -> str:
        for marked, shown in self._shown.items() if _OPEN in text else ():
            text = text.replace(marked, shown)
        return text


class IncrementalDecoder(Protocol):
    """Decodes one sequence token by token, in whole characters."""

    def push(self, token_id: int) -> str:
        """The characters that this token completes."""

    def finish(self) -> str:
        """What is left: U+FFFD for the bytes of an unfinished character."""


class ByteDecoder:
    """Joins the tokens' bytes, keeping back those of an unfinished character."""

    def __init__(self, bytes_of: Callable[[int], bytes], strip_space: bool) -> None:
        self._bytes_of = bytes_of
        self._strip_space = strip_space
        self._unfinished = b""

    def push(self, token_id: int) -> str:
        data = self._unfinished + self._bytes_of(token_id)
        if self._strip_space and data:
            data, self._strip_space = data.removeprefix(b" "), False
        text, used = codecs.utf_8_decode(data, "replace", False)
        self._unfinished = data[used:]
        return text

    def finish(self) -> str:
        data, self._unfinished = self._unfinished, b""
        return data.decode(errors="replace")


class _WindowDecoder:
    """For tokens whose bytes are unknown: decodes the last few together, and takes what is new."""

    def __init__(self, decode: Callable[[list[int]], str], context: Sequence[int]) -> None:
        self._decode = decode
        tails = (list(context[-n:]) for n in range(1, _LONGEST_CHARACTER + 1)) if context else ()
        self._window = next((tail for tail in tails if REPLACEMENT not in decode(tail)), [])
        self._settled = len(self._window)  # tokens of the window that end on a whole character
        self._sent = len(decode(self._window)) if self._window else 0  # characters of its text

    def push(self, token_id: int) -> str:
        self._window.append(token_id)
        text = self._decode(self._window)
        whole = text.rstrip(REPLACEMENT)
        new = whole[self._sent :]
        self._sent += len(new)
        if new and whole == text:
            del self._window[: self._settled]
            self._settled = len(self._window)
            self._sent = len(self._decode(self._window))
        return new

    def finish(self) -> str:
        rest = self._decode(self._window)[self._sent :] if self._window else ""
        self._sent += len(rest)
        return rest


class TokenBytes(dict[int, bytes]):
    """Each token's bytes by its id, worked out from its spelling when it is first met."""

    def __init__(
        self, id_to_token: Callable[[int], str | None], bytes_of: Callable[[str], bytes]
    ) -> None:
        self._id_to_token, self._bytes_of = id_to_token, bytes_of

    def spelled_by(self, id_to_token: Callable[[int], str | None]) -> "TokenBytes":
        """A copy that gets the same spellings from elsewhere."""
        copy = TokenBytes(id_to_token, self._bytes_of)
        copy.update(self)
        return copy

    def __missing__(self, token_id: int) -> bytes:
        data = self[token_id] = self._bytes_of(self._id_to_token(token_id) or "")
        return data


def byte_level_token(data: bytes) -> str:
    """Spells bytes as byte-level BPE does."""
    return data.decode("latin-1").translate(_CHARACTER_OF)


def byte_level_bytes(token: str) -> bytes:
    """The bytes that a token of byte-level BPE stands for."""
    try:
        return bytes(_BYTE_OF[character] for character in token)
    except KeyError:  # added to the vocabulary as plain text
        return token.encode()


def sentencepiece_bytes(token: str) -> bytes:
    """The bytes that a SentencePiece token stands for."""
    byte = BYTE_PIECE.fullmatch(token)
    return bytes.fromhex(byte[1]) if byte else token.replace(SPACE_MARK, " ").encode()
