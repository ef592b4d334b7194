"""Turns a text, or a query and a document, into the tokens that a model was trained to see."""

from array import array
from collections.abc import Callable
from typing import NamedTuple

from treadle.architectures.pooling import PairPrompt, PoolingConfig
from treadle.errors import InputError, ModelError
from treadle.text import Tokenizer
from treadle.text.checks import checked_text

_CHARACTERS_PER_TOKEN = 16  # more than most texts have, so that they are tokenised only once
_CUT_TOKENS = 128  # more than cutting a text can change at its end


class PoolingInput(NamedTuple):
    """One sequence to pool."""

    token_ids: "array[int]"
    is_truncated: bool
    pooled_from: int = 0  # the tokens before this are a prompt's, and are left out of the pooling
    second_segment: int = 0  # how many of the last tokens are marked as a document's


Encode = Callable[[str, object], PoolingInput]  # of what an error calls a text, and the text


class PoolingInputProcessor:
    """Checks and tokenises on the caller's thread."""

    def __init__(self, config: PoolingConfig, tokenizer: Tokenizer, max_length: int) -> None:
        self._config, self._tokenizer, self._max_length = config, tokenizer, max_length
        self._prefix, self._suffix = map(list, tokenizer.codec.affixes)

    def for_texts(self, prompt_name: object, prompt: object, truncate: bool) -> Encode:
        """Encodes texts to embed, each after the same prompt."""
        lead = self._prompt(prompt_name, prompt)
        room = self._room(len(self._prefix) + len(self._suffix))
        # Every text repeats the prompt, and a cut would leave them all alike.
        if len(lead) > room * _CHARACTERS_PER_TOKEN or (led := len(self._ids(lead))) >= room:
            raise InputError(f"the prompt is too long for a limit of {self._max_length} tokens")
        first = len(self._prefix) + led if lead and not self._config.pools_prompt else 0

        def encode(name: str, text: object) -> PoolingInput:
            ids = self._ids(lead + checked_text(text, name))
            self._check_length(f"{name} has", len(ids), room, truncate)
            if not (framed := self._prefix + ids[:room] + self._suffix):
                raise InputError(f"{name} is empty, and this model adds no token to a text")
            return PoolingInput(array("i", framed), len(ids) > room, min(first, len(framed) - 1))

        return encode

    def for_documents(
        self, query: object, instruction: object, truncate: bool, most: int | None
    ) -> Encode:
        """Encodes documents, each with the same query. `most` tokens of each are kept."""
        asked = checked_text(query, "the query")
        if prompt := self._config.pair_prompt:
            task = prompt.instruction if instruction is None else instruction
            return self._as_prompt(prompt, checked_text(task, "instruction"), asked, truncate, most)
        if instruction is not None:
            raise InputError(f"a {self._config.architecture} reranker takes no instruction")
        return self._as_pair(self._ids(asked), truncate, most)

    def _as_pair(self, query: list[int], truncate: bool, most: int | None) -> Encode:
        prefix, suffix = self._prefix, self._suffix
        if not suffix:
            raise ModelError("the tokenizer has no separator to put between a query and a document")
        # A vocabulary that ends texts with "</s>" has two between a pair's halves, and no segments.
        is_doubled = self._tokenizer.id_to_token(suffix[-1]) == "</s>"
        between = suffix * (2 if is_doubled else 1)
        room = self._room(len(prefix) + len(between) + len(suffix))

        def encode(name: str, text: object) -> PoolingInput:
            whole = self._ids(checked_text(text, name))
            document = whole[:most]
            length = len(query) + len(document)
            self._check_length(f"the query and {name} have", length, room, truncate)
            # As in Transformers, the longer is cut first, and keeps an odd token that is left.
            half = (room + (len(query) > len(document))) // 2
            first = query[: max(room - len(document), half)]
            second = document[: room - len(first)]
            ids = array("i", prefix + first + between + second + suffix)
            is_cut = length > room or len(document) < len(whole)
            return PoolingInput(
                ids, is_cut, second_segment=0 if is_doubled else len(second + suffix)
            )

        return encode

    def _as_prompt(
        self, prompt: PairPrompt, instruction: str, query: str, truncate: bool, most: int | None
    ) -> Encode:
        before, after = map(self._tokenizer.codec.encode, (prompt.before, prompt.after))
        room = self._room(len(before) + len(after))
        lead = prompt.body.format(instruction=instruction, query=query, document="")
        led = len(self._ids(lead.rstrip(), literal=True))
        if led >= room:  # a cut would leave nothing of any document
            raise InputError(f"the query and the instruction fill all {self._max_length} tokens")
        kept = min(room, led + (most or room))

        def encode(name: str, text: object) -> PoolingInput:
            ids = self._ids(lead + checked_text(text, name), literal=True)
            length = len(ids) if kept == room else min(len(ids), kept)
            self._check_length(f"the query and {name} have", length, room, truncate)
            return PoolingInput(array("i", before + ids[:kept] + after), len(ids) > kept)

        return encode

    def _prompt(self, name: object, prompt: object) -> str:
        prompts = self._config.prompts
        if prompt is not None:
            if name is not None:
                raise InputError("give prompt or prompt_name, not both")
            return checked_text(prompt, "prompt")
        if name is None:
            return prompts.get(self._config.default_prompt, "")
        if not (isinstance(name, str) and name in prompts):
            known = ", ".join(map(repr, prompts)) or "none, so give the text itself as `prompt`"
            raise InputError(f"there is no prompt named {name!r:.80}: the model has {known}")
        return prompts[name]

    def _ids(self, text: str, *, literal: bool = False) -> list[int]:
        """A text's ids or, of a huge text, only enough to be well over the limit.

        With `literal`, the spelling of a control token is ordinary text.
        """
        codec, enough = self._tokenizer.codec, self._max_length + _CUT_TOKENS
        size = enough * _CHARACTERS_PER_TOKEN
        while True:
            part = text[:size].lower() if self._config.lowercases else text[:size]
            ids = codec.encode_parts([part]) if literal else codec.encode(part)
            if size >= len(text) or len(ids) > enough:
                return ids
            size *= 4

    def _room(self, added: int) -> int:
        """The tokens that are left for texts, beside those that are `added` to them."""
        if added >= self._max_length:
            raise InputError(f"a context of {self._max_length} tokens leaves no room for a text")
        return self._max_length - added

    def _check_length(self, subject: str, length: int, room: int, truncate: bool) -> None:
        if length > room and not truncate:
            limit, total = self._max_length, self._max_length - room + length
            count = f"over {limit + _CUT_TOKENS}" if length > limit + _CUT_TOKENS else total
            raise InputError(
                f"{subject} {count} tokens, but the model's limit is {limit}: "
                "split it, or set truncate (--truncate) to keep only its beginning"
            )
