"""The public tokenizer."""

from collections.abc import Iterable, Mapping

from treadle.text.checks import checked_id, checked_ids, checked_text
from treadle.text.tokenizing.codec import Codec

# A model declares one end token but often has several, so control tokens count by name too.
END_OF_TURN = (
    "<|eot_id|>",
    "<|im_end|>",
    "<|end|>",
    "<|eot|>",
    "<end_of_turn>",
    "<|EOT|>",
    "<EOT>",
)
END_OF_MESSAGE = ("<|eom_id|>", "<|eom|>")
_END_OF_TEXT = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<｜end▁of▁sentence｜>")  # noqa: RUF001
_END_NAMES = END_OF_TURN + END_OF_MESSAGE + _END_OF_TEXT
# These are control tokens whatever a file says. Some vocabularies have "</s>" as an ordinary word.
UNMISTAKABLE_END_NAMES = frozenset(name for name in _END_NAMES if name.startswith("<|"))


class Tokenizer:
    """Turns text into token ids and back. Safe to share between threads.

    Get one from `treadle.load_tokenizer` or `model.tokenizer`.
    """

    def __init__(
        self,
        codec: Codec,
        named_tokens: Mapping[str, str],
        templates: Mapping[str, str],
        end_ids: Iterable[int] = (),
    ) -> None:
        # The rest of this package reads the first three, which are no part of the public interface.
        self._codec = codec
        self._named_tokens = named_tokens  # spellings by role, such as {"bos_token": "<s>"}
        self._templates = templates  # by name: "default", "tool_use", ...
        self._control_ids = frozenset(codec.controls.values())
        bos, eos = (named_tokens.get(role) for role in ("bos_token", "eos_token"))
        self._bos_id = codec.token_to_id(bos) if bos else next(iter(codec.frame.prefix), None)
        ends = [codec.token_to_id(eos) if eos else None, *end_ids]
        ends += map(codec.controls.get, _END_NAMES)
        self._end_ids = tuple(i for i in dict.fromkeys(ends) if i is not None)

    @property
    def vocab_size(self) -> int:
        """One more than the highest id. A model's embedding may have more rows."""
        return self._codec.size

    @property
    def bos_token_id(self) -> int | None:
        return self._bos_id

    @property
    def eos_token_ids(self) -> tuple[int, ...]:
        """Every id that ends a text, a turn or a message, the declared EOS first."""
        return self._end_ids

    @property
    def special_tokens(self) -> dict[str, str]:
        """The tokens that have a role, such as {"bos_token": "<s>"}."""
        return dict(self._named_tokens)

    @property
    def chat_template(self) -> str | None:
        return self._templates.get("default")

    def encode(
        self, text: str, add_special_tokens: bool = True, parse_special: bool = True
    ) -> list[int]:
        """The ids of a text.

        `add_special_tokens` adds the BOS (or EOS) that the model expects, unless the text has it.
        With `parse_special` off, the spelling of a control token is ordinary text.
        """
        text = checked_text(text, "the text to encode")
        ids = self._codec.encode(text) if parse_special else self._codec.encode_parts([text])
        if add_special_tokens:
            prefix, suffix = map(list, self._codec.frame)
            if ids[: len(prefix)] != prefix:
                ids = prefix + ids
            if ids[len(prefix) :][-len(suffix) :] != suffix:
                ids += suffix
        return ids

    def tokenize(
        self, text: str, add_special_tokens: bool = True, parse_special: bool = True
    ) -> list[str]:
        """The tokens of `encode`, as the vocabulary spells them."""
        ids = self.encode(text, add_special_tokens, parse_special)
        return [self._codec.id_to_token(i) for i in ids]

    def decode(self, token_ids: Iterable[int], skip_special_tokens: bool = False) -> str:
        """The text of some ids. Bytes that are not UTF-8 become U+FFFD."""
        ids = checked_ids(token_ids, self.vocab_size)
        if skip_special_tokens:
            ids = [i for i in ids if i not in self._control_ids]
        return self._codec.decode(ids)

    def id_to_token(self, token_id: int) -> str:
        return self._codec.id_to_token(checked_id(token_id, self.vocab_size))

    def token_bytes(self, token_id: int) -> bytes:
        """The bytes that a token adds in the middle of a text. An id beyond the last has none."""
        token_id = checked_id(token_id, 2**31)
        return self._codec.token_bytes(token_id) if token_id < self.vocab_size else b""

    def token_to_id(self, token: str) -> int | None:
        """The id of a token as the vocabulary spells it, or None if there is no such token."""
        return self._codec.token_to_id(checked_text(token, "a token"))
