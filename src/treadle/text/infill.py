"""Fill-in-the-middle: the prompt that asks for the text between a prefix and a suffix."""

import re
from collections.abc import Sequence

from treadle.text.tokenizer.base import Tokenizer

# Where a layout takes the two texts. Unicode keeps these code points out of all text.
PREFIX, SUFFIX = "\ufdd0", "\ufdd1"

# The tokens before the prefix, the suffix and the middle, as each vocabulary spells them.
_SPELLINGS = (
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, CodeGemma, Granite 4
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder, Granite 3
    ("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),  # SantaCoder
    ("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),  # DeepSeek  # noqa: RUF001
    ("▁<PRE>", "▁<SUF>", "▁<MID>"),  # Code Llama
    ("<PRE>", "<SUF>", "<MID>"),
    ("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),  # GLM
)
_LAYOUTS = [
    *((first, PREFIX, second, SUFFIX, third) for first, second, third in _SPELLINGS),
    ("[SUFFIX]", SUFFIX, "[PREFIX]", PREFIX),  # Codestral
]
# What follows a middle in training: padding, or the start of another file or repository.
_ENDS = (
    *("<|fim_pad|>", "<fim_pad>", "<fim-pad>", "▁<EOT>", "[MIDDLE]"),
    *("<|file_sep|>", "<file_sep>", "<|file_separator|>", "<filename>"),
    *("<|repo_name|>", "<repo_name>", "<reponame>"),
)
_ANCHOR = "☺"  # merges with no text that follows it


class InfillFormat:
    """One model's layout of such a prompt: token ids, and texts that hold PREFIX and SUFFIX."""

    def __init__(self, tokenizer: Tokenizer, layout: Sequence[int | str]) -> None:
        self._tokenizer, self._layout = tokenizer, layout
        ends = (tokenizer.token_to_id(name) for name in _ENDS)
        marks = {part for part in layout if isinstance(part, int)}
        self.end_ids = frozenset(i for i in ends if i is not None) | marks

    def encode(self, prefix: str, suffix: str, add_bos: bool, parse_special: bool) -> list[int]:
        """The prompt's ids. Unless `parse_special`, the two texts cannot spell a token of it."""
        start = list(self._tokenizer.codec.affixes.prefix)
        ids: list[int] = []
        for index, part in enumerate(self._layout):
            if isinstance(part, int):
                ids.append(part)
                continue
            text = part.translate({ord(PREFIX): prefix, ord(SUFFIX): suffix})
            ids += self._encode(text, parse_special, begins_text=part == PREFIX or index == 0)
        return start + ids if add_bos and ids[: len(start)] != start else ids

    def _encode(self, text: str, parse_special: bool, *, begins_text: bool) -> list[int]:
        """SentencePiece begins a text with a space, which the rest of a file must not get."""
        tokenizer = self._tokenizer
        anchor = tokenizer.encode(_ANCHOR, False)
        if begins_text or not tokenizer.token_bytes(anchor[0]).startswith(b" "):
            found = tokenizer.encode(text, False, parse_special) if text else []
        else:
            found = tokenizer.encode(_ANCHOR + text, False, parse_special)[len(anchor) :]
        ids = []
        for token in found:
            if token in self.end_ids and not parse_special:  # not all are control tokens
                for letter in tokenizer.token_bytes(token).decode():
                    ids += self._encode(letter, True, begins_text=False)
            else:
                ids.append(token)
        return ids


def infill_format(tokenizer: Tokenizer) -> InfillFormat | None:
    """The format of a model's template, or else of its vocabulary. None if neither has one."""
    stated = tokenizer.infill_layout
    for names in _LAYOUTS:
        layout = [
            name if name in (PREFIX, SUFFIX) else tokenizer.token_to_id(name) for name in names
        ]
        found = [part for part in layout if part is not None]
        # A template spells the spaces that SentencePiece's tokens hold.
        if found == layout and (not stated or _unspaced(stated) == _unspaced("".join(names))):
            return InfillFormat(tokenizer, found)
    if stated:
        controls = tokenizer.codec.controls
        spellings = "|".join(map(re.escape, sorted(controls, key=len, reverse=True)))
        parts = re.split(f"({spellings or '(?!)'})", stated)
        return InfillFormat(tokenizer, [controls.get(part, part) for part in parts if part])
    if tokenizer.infill_ids:
        first, second, third = tokenizer.infill_ids
        return InfillFormat(tokenizer, (first, PREFIX, second, SUFFIX, third))
    return None


def _unspaced(layout: str) -> str:
    return layout.replace(" ", "").replace("▁", "")
