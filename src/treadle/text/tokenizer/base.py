"""The public tokenizer, and the codec that it needs from the algorithm behind it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, Protocol

from treadle.text.checks import checked_id, checked_ids, checked_text
from treadle.text.detokenizer import REPLACEMENT, TokenBytes

# A model declares one end token but often has several, so control tokens count by name too.
END_OF_TURN = (
    "<|eot_id|>",
    "<|im_end|>",
    "<|end|>",
    "<|eot|>",
    "<end_of_turn>",
    "<turn|>",
    "<end_of_utterance>",
    "<|return|>",
    "<|EOT|>",
    "<EOT>",
)
END_OF_MESSAGE = ("<|eom_id|>", "<|eom|>", "<|call|>", "<|tool_response>")
_END_OF_TEXT = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "<｜end▁of▁sentence｜>")  # noqa: RUF001
_END_NAMES = END_OF_TURN + END_OF_MESSAGE + _END_OF_TEXT
# These are control tokens whatever a file says. Some vocabularies have "</s>" as an ordinary word.
UNMISTAKABLE_END_NAMES = frozenset(
    name for name in _END_NAMES if name.startswith(("<|", "<end_of_", "<turn|"))
)


class Affixes(NamedTuple):
    """The ids that `add_special_tokens` puts around a text."""

    prefix: tuple[int, ...] = ()
    suffix: tuple[int, ...] = ()

    @classmethod
    def between(cls, plain: list[int], framed: list[int]) -> "Affixes":
        """Finds the affixes from one text's ids without special tokens, and with them."""
        for start in reversed(range(len(framed) - len(plain) + 1)):
            if framed[start : start + len(plain)] == plain:
                return cls(tuple(framed[:start]), tuple(framed[start + len(plain) :]))
        return cls()


class Codec(Protocol):
    """A vocabulary and its rules. Arguments are already checked, and any thread may call."""

    size: int
    affixes: Affixes
    controls: dict[str, int]  # the special tokens, by spelling
    exact_bytes: TokenBytes | None  # if a text is just its tokens' bytes, joined
    strips_space: bool  # decoding drops a space at the start of a text

    def encode(self, text: str) -> list[int]:
        """The text's ids, without the affixes. A control token's spelling becomes that token."""

    def encode_parts(self, parts: Sequence[str | int]) -> list[int]:
        """The ids of one sequence of control ids and of texts, which stay text."""

    def decode(self, token_ids: list[int]) -> str:
        """The text of some ids, control tokens included."""

    def token_bytes(self, token_id: int) -> bytes:
        """What the token adds in the middle of a text. Empty if that cannot be told."""

    def id_to_token(self, token_id: int) -> str:
        """A token as the vocabulary spells it."""

    def token_to_id(self, token: str) -> int | None:
        """The id of a token as the vocabulary spells it, or None."""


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
        infill_ids: Sequence[int] = (),
    ) -> None:
        self.codec = codec
        self._named_tokens = named_tokens  # spellings by role, such as {"bos_token": "<s>"}
        self.chat_templates = templates  # by name: "default", "tool_use", ...
        self.template_refusal: str | None = None  # why there is no default, if one was stored
        self.infill_ids = infill_ids  # before a prefix, a suffix and a middle, if a file names them
        self.infill_layout: str | None = None  # of a template that fills in the middle
        self.control_ids = frozenset(codec.controls.values())
        bos, eos = (named_tokens.get(role) for role in ("bos_token", "eos_token"))
        self._bos_id = codec.token_to_id(bos) if bos else next(iter(codec.affixes.prefix), None)
        ends = [codec.token_to_id(eos) if eos else None, *end_ids]
        ends += map(codec.controls.get, _END_NAMES)
        if codec.token_to_id("[gMASK]") is not None and "<|observation|>" in codec.controls:
            # GLM has no end of a turn, and writes the start of the next.
            ends += map(codec.controls.get, ("<|user|>", "<|observation|>"))
        # In Harmony, "<|end|>" closes the reasoning, and the reply goes on.
        is_harmony = {"<|return|>", "<|call|>"} <= codec.controls.keys()
        self._inner_end = codec.controls.get("<|end|>") if is_harmony else None
        self._end_ids = self._ending(ends)

    def _ending(self, ids: Iterable[int | None]) -> tuple[int, ...]:
        return tuple(i for i in dict.fromkeys(ids) if i is not None and i != self._inner_end)

    def all_end_ids(self, declared: Iterable[int]) -> tuple[int, ...]:
        """The ids that end a reply, for a model whose files declare these."""
        return self._ending((*declared, *self._end_ids))

    @property
    def vocab_size(self) -> int:
        """One more than the highest id. A model's embedding may have more rows."""
        return self.codec.size

    @property
    def bos_token_id(self) -> int | None:
        """The id that begins a text, if there is one."""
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
        """The text of the default chat template, if there is one."""
        return self.chat_templates.get("default")

    def encode(
        self, text: str, add_special_tokens: bool = True, parse_special: bool = True
    ) -> list[int]:
        """The ids of a text.

        `add_special_tokens` adds the BOS (or EOS) that the model expects, unless the text has it.
        With `parse_special` off, the spelling of a control token is ordinary text.
        """
        text = checked_text(text, "the text to encode")
        ids = self.codec.encode(text) if parse_special else self.codec.encode_parts([text])
        if add_special_tokens:
            prefix, suffix = map(list, self.codec.affixes)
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
        return [self.codec.id_to_token(i) for i in ids]

    def decode(self, token_ids: Iterable[int], skip_special_tokens: bool = False) -> str:
        """The text of some ids. Bytes that are not UTF-8 become U+FFFD."""
        ids = checked_ids(token_ids, self.vocab_size)
        if skip_special_tokens:
            ids = [i for i in ids if i not in self.control_ids]
        return self.codec.decode(ids)

    def id_to_token(self, token_id: int) -> str:
        """A token as the vocabulary spells it."""
        return self.codec.id_to_token(checked_id(token_id, self.vocab_size))

    def token_bytes(self, token_id: int) -> bytes:
        """The bytes that a token adds in the middle of a text. An id beyond the last has none."""
        token_id = checked_id(token_id, 2**31)
        return self.codec.token_bytes(token_id) if token_id < self.vocab_size else b""

    def token_to_id(self, token: str) -> int | None:
        """The id of a token as the vocabulary spells it, or None if there is no such token."""
        return self.codec.token_to_id(checked_text(token, "a token"))


def bytes_by_trial(decode: Callable[[list[int]], str], anchor: list[int], token_id: int) -> bytes:
    """What a token adds to the text of the tokens `anchor`. Empty if that is no whole character."""
    before, text = decode(anchor), decode([*anchor, token_id])
    is_whole = text.startswith(before) and REPLACEMENT not in text
    return text[len(before) :].encode() if is_whole else b""
