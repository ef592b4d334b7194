"""What a tokenizer needs from the algorithm behind it."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol


class Frame(NamedTuple):
    """The ids that `add_special_tokens` puts around a text."""

    prefix: tuple[int, ...] = ()
    suffix: tuple[int, ...] = ()

    @classmethod
    def between(cls, plain: list[int], framed: list[int]) -> "Frame":
        """Reads the frame from one text, encoded without and with special tokens."""
        for start in reversed(range(len(framed) - len(plain) + 1)):
            if framed[start : start + len(plain)] == plain:
                return cls(tuple(framed[:start]), tuple(framed[start + len(plain) :]))
        return cls()


class Decoder(Protocol):
    """Decodes one sequence token by token, in whole characters."""

    def push(self, token_id: int) -> str: ...

    def finish(self) -> str:
        """What is left: U+FFFD for the bytes of an unfinished character."""


class Codec(Protocol):
    """A vocabulary and its rules. Arguments are already checked, and any thread may call."""

    size: int
    frame: Frame
    controls: dict[str, int]  # the special tokens, by spelling

    def encode(self, text: str) -> list[int]:
        """The text's ids, without the frame. A control token's spelling becomes that token."""

    def encode_parts(self, parts: Sequence[str | int]) -> list[int]:
        """The ids of one sequence of control ids and of texts, which stay text."""

    def decode(self, token_ids: list[int]) -> str: ...

    def decoder(self, context: Sequence[int]) -> Decoder:
        """A decoder for the text that follows these tokens, or that starts afresh if none."""

    def token_bytes(self, token_id: int) -> bytes:
        """What the token adds in the middle of a text. Empty if that cannot be told."""

    def id_to_token(self, token_id: int) -> str: ...

    def token_to_id(self, token: str) -> int | None: ...
