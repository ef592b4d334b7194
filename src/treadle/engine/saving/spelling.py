"""Whether a saved session's token ids still stand for the text that they stood for."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from treadle.text import Tokenizer


def spellings(tokenizer: Tokenizer, token_ids: Iterable[int]) -> dict[str, str]:
    """What each id stands for, the same from a folder and from its GGUF file. It suits JSON."""
    return {
        str(token): tokenizer.token_bytes(token).decode(errors="backslashreplace")
        for token in sorted(set(token_ids))
    }


def respelled(tokenizer: Tokenizer, token_ids: Iterable[int], saved: Mapping[str, Any]) -> str:
    """Tells of a token that means something else now, if there is one."""
    for token, now in spellings(tokenizer, token_ids).items():
        if (before := saved.get(token)) != now:
            return f"token {token} was {before!r:.60}, and is now {now!r:.60}"
    return ""


def missing_lines(tokenizer: Tokenizer, token_ids: Sequence[int], messages: Any) -> list[str]:
    """The lines of the messages that the tokens do not spell."""
    known = [token for token in token_ids if token < tokenizer.vocab_size]
    # A reply may be given with its control tokens or without.
    texts = [tokenizer.decode(known, skip_special_tokens=skip) for skip in (True, False)]
    return [line for line in _lines(messages) if not any(line in text for text in texts)]


def _lines(messages: Iterable[Mapping[str, Any]]) -> Iterator[str]:
    for message in messages:
        if message.get("tool_calls"):  # which may have stood amid its text
            continue
        content = message.get("content")
        for part in content if isinstance(content, list) else [content]:
            text = part.get("text") if isinstance(part, dict) else part
            if isinstance(text, str):
                # A reply may end inside a character, which later tokens finished.
                yield from map(str.strip, text.replace("\ufffd", "\n").splitlines())
