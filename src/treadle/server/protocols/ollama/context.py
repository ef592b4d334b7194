"""The `context` of `/api/generate`: token ids that a client sends back to continue a chat.

After plain text they are that text and its reply. After a chat they are the system message and then
each question and answer, with an end token after each. So the next request is a chat again, which
the template lays out and whose oldest turns can be dropped.
"""

from itertools import chain, cycle

import treadle
from treadle.server.protocols.interface import Message


class GenerateContext:
    """Reads the context that a request came with, and writes the one for its reply."""

    def __init__(self, given: list[int], model: treadle.Model) -> None:
        self._tokenizer, self._most = model.tokenizer, model.config.context
        self._end = next(iter(model.config.eos_token_ids), 0)
        self._given = given[-self._most :]
        # Texts are tokenised only for the reply, once the engine has found that they fit.
        self._system = self._prompt = ""
        self._turns: list[list[int]] | None = None  # of a chat, before the prompt

    def text(self, prompt: str) -> str:
        """Plain text, after all that came before."""
        self._prompt = self._tokenizer.decode(self._given) + prompt
        return self._prompt

    def chat(self, system: str, question: str) -> tuple[list[Message], str]:
        """The messages before a question, and the question.

        A context that no chat of ours wrote becomes the start of the question.
        """
        texts = self._split()
        if not texts and self._given:
            question = f"{self._tokenizer.decode(self._given, True)}\n\n{question}"
        first, *turns = texts or [[]]
        system = system or self._tokenizer.decode(first)
        self._system, self._turns, self._prompt = system, turns, question
        messages = [{"role": "system", "content": system}] if system else []
        for role, ids in zip(cycle(("user", "assistant")), turns):
            messages.append({"role": role, "content": self._tokenizer.decode(ids)})
        return messages, question

    def after(self, reply: str) -> list[int]:
        """The next request's context, without what is too old to fit beside more."""
        if self._turns is None:
            ids = self._tokenizer.encode(self._prompt + reply, add_special_tokens=False)
            return ids[-(self._most // 2) :]
        first, *last = map(self._encode, (self._system, self._prompt, reply))
        system, *turns = ([*ids, self._end] for ids in (first, *self._turns, *last))
        excess, dropped = sum(map(len, [system, *turns])) - self._most, 0
        while excess > 0 and dropped < len(turns):
            excess -= len(turns[dropped]) + len(turns[dropped + 1])
            dropped += 2
        return [*chain(system, *turns[dropped:])]

    def _split(self) -> list[list[int]]:
        """The texts of a chat's context. There are none in any other."""
        texts: list[list[int]] = [[]]
        for token in self._given:
            if token == self._end:
                texts.append([])
            else:
                texts[-1].append(token)
        *ended, rest = texts
        return ended if len(ended) % 2 and not rest else []

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False, parse_special=False)
