"""The work that callers hand to the engine, and how each kind uses its logits."""

import itertools
import time
from array import array
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from treadle.backends import Backend, Draw, TokenLogprob
from treadle.engine.options import Options
from treadle.engine.results import Delta, FinishReason, Generation, Timings
from treadle.errors import TreadleError
from treadle.text import TextStream

_ids = itertools.count()


class Request:
    """Between being submitted and being done, it belongs to the engine's thread."""

    def __init__(self, tokens: Sequence[int], logits_from: int) -> None:
        self.id = next(_ids)
        self.tokens = array("i", tokens)
        self.logits_from = logits_from  # the first position whose logits it wants
        self.cancelled = False  # any thread may set this
        self.error: TreadleError | None = None
        self.notify: Callable[[Request | Delta], None] = lambda event: None


class Reading(Request):
    """Reads the logits of tokens that are all known in advance."""

    def __init__(self, tokens: Sequence[int], logits_from: int, *row_shape: int) -> None:
        super().__init__(tokens, logits_from)
        self.values = np.empty((len(tokens) - logits_from, *row_shape), np.float32)
        self._filled = 0

    def read(self, backend: Backend, rows: range) -> bool:
        """Takes the next positions' logits, and says whether they were the last."""
        part = slice(self._filled, self._filled + len(rows))
        self._fill(backend, rows, part)
        self._filled = part.stop
        return self._filled == len(self.values)

    def _fill(self, backend: Backend, rows: range, part: slice) -> None:
        self.values[part] = backend.logits(rows)


class Scoring(Reading):
    """Keeps one number for each position, so its memory does not grow with the vocabulary."""

    def __init__(self, prompt: list[int], continuation: list[int]) -> None:
        super().__init__(prompt + continuation[:-1], len(prompt) - 1)
        self._targets = continuation

    def _fill(self, backend: Backend, rows: range, part: slice) -> None:
        scores = backend.logprobs(rows, self._targets[part], [0] * len(rows))
        self.values[part] = [score.logprob for score in scores]


class Reply(Request):
    """Generates one sample of a reply."""

    def __init__(
        self, prompt: list[int], options: Options, sample: int, room: int, text: TextStream
    ) -> None:
        super().__init__(prompt, len(prompt) - 1)
        self.options = options
        self.streaming = False
        self.result: Generation | None = None
        self._sampling = replace(options.sampling, sample=sample)
        self._prompt_length = len(prompt)
        self._max_length = len(prompt) + room
        self._text = text
        self._pieces: list[str] = []
        self._logprobs: list[TokenLogprob] = []
        self._created = self._first_token = time.perf_counter()

    def draw(self, logit_row: int) -> Draw:
        return Draw(logit_row, self._sampling, self.tokens, self._prompt_length)

    def accept(self, token: int, logprob: TokenLogprob | None) -> Delta | None:
        """Adds a token, and sets `result` if it is the last. Gives what a stream should see."""
        if not self._pieces:
            self._first_token = time.perf_counter()
        self.tokens.append(token)
        if logprob:
            self._logprobs.append(logprob)
        is_eos = token in self.options.eos_token_ids
        piece = "" if is_eos else self._text.push(token)
        ended = is_eos or self._text.stopped or len(self.tokens) == self._max_length
        self._pieces.append(piece + self._text.finish() if ended else piece)
        if ended:
            self.result = self._generation("stop" if is_eos or self._text.stopped else "length")
        if not self.streaming:
            return None
        text, sample = self._pieces[-1], self._sampling.sample
        return Delta(text=text, token_id=token, logprob=logprob, sample=sample, result=self.result)

    def outcome(self) -> Generation:
        """The whole reply or, after an error, as much as there is."""
        return self.result or self._generation("error")

    def _generation(self, reason: FinishReason) -> Generation:
        now, token_ids = time.perf_counter(), self.tokens[self._prompt_length :].tolist()
        return Generation(
            text="".join(self._pieces),
            token_ids=token_ids,
            finish_reason=reason,
            stopped_on_eos=reason == "stop" and token_ids[-1] in self.options.eos_token_ids,
            prompt_tokens=self._prompt_length,
            logprobs=None if self.options.logprobs is None else self._logprobs,
            timings=Timings(
                time_to_first_token=self._first_token - self._created,
                total=now - self._created,
                tokens_per_second=max(len(token_ids) - 1, 0) / max(now - self._first_token, 1e-9),
            ),
            error=str(self.error) if self.error else None,
        )
