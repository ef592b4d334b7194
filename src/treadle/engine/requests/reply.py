"""A request that generates: its draws, its text and its end."""

import time
from array import array
from collections.abc import Callable, Sequence, Set
from dataclasses import replace
from typing import Protocol

from treadle.backends import Draw, TokenLogprob
from treadle.engine.request import Context, Request
from treadle.engine.requests.alignment import Aligner
from treadle.engine.results import Delta, FinishReason, Generation, Timings
from treadle.options.generation import Options
from treadle.text import TextStream, Tokenizer
from treadle.text.constraining.masks import Mask
from treadle.text.replies.pieces import ToolCallDelta


class ReplyText(Protocol):
    """Makes a reply's text from its tokens, and can end it."""

    stopped: bool

    @property
    def skipped(self) -> Set[int]:
        """The control tokens that spell nothing."""

    @property
    def stop_string(self) -> str | None: ...

    def push(self, token_id: int) -> str: ...

    def finish(self) -> str: ...


class Reply(Request):
    """One sample of a reply."""

    def __init__(
        self, context: Context, options: Options, sample: int, room: int, text: ReplyText
    ) -> None:
        super().__init__(context, len(context.token_ids) - 1)
        self.options, self.max_new_tokens = options, room
        self.sampling = replace(options.sampling, sample=sample)
        self.prompt_length = len(self.tokens)
        self.needs_logits = options.logits_processor is not None or options.logprobs is not None
        self.streaming = False
        self._aligner: Aligner | None = None  # with logprobs
        self.on_token: Callable[[Delta], object] | None = None  # False from it halts the reply
        self.reason: FinishReason | None = None  # once a token has ended it
        self._text = text
        self._pieces: list[str] = []
        self._logprobs: list[TokenLogprob] = []
        self._timestamps: list[float] = []
        self._placed_before = 0  # of the aligner's tokens, before the last was drawn
        self._created = self._first_token = self._last_token = time.perf_counter()

    @property
    def needs_last_token(self) -> bool:
        """Whether the next draw depends on the host having seen the token before it: no drafts."""
        return self.options.logits_processor is not None

    def align(self, tokenizer: Tokenizer) -> None:
        """Has each token's logprob placed in the text."""
        self._aligner = Aligner(tokenizer, self._text.skipped)

    def draw(self, logit_row: int, guessed: Sequence[int] = ()) -> Draw:
        history = self.tokens + array("i", guessed) if guessed else self.tokens
        allowed = self._allowed()
        if len(history) - self.prompt_length < self.options.min_tokens:
            allowed = _narrowed(allowed, self.options.not_ending)
        return Draw(logit_row, self.sampling, history, self.prompt_length, allowed)

    def draws_after(self, logit_row: int, drafts: list[int]) -> list[Draw]:
        """One for each of the drafts that follow a row, as if it and those before it stood."""
        return [self.draw(logit_row + n, drafts[:n]) for n in range(1, len(drafts) + 1)]

    def accept(self, token: int, logprob: TokenLogprob | None) -> None:
        self._last_token = time.perf_counter()
        if not self._pieces:
            self._first_token = self._last_token
        self.tokens.append(token)
        if logprob:
            self._logprobs.append(logprob)
        if self.options.record_timestamps:
            self._timestamps.append(time.time())
        is_eos = token in self.options.eos_token_ids
        self._pieces.append("" if is_eos else self._text.push(token))
        if self._aligner and logprob:
            self._placed_before = len(self._aligner.placed)
            self._aligner.add(logprob, self._pieces[-1], is_end=is_eos)
        if is_eos or self._text.stopped or len(self._pieces) == self.max_new_tokens:
            self._finish_text()
            self.reason = self._stop_reason() if is_eos or self._text.stopped else "length"
        if self.on_token and self.on_token(self._delta()) is False and not self.reason:
            self._finish_text()
            self.reason = "cancelled"
        if self.streaming and not self.reason:
            self.notify(self._delta())

    def last_delta(self, request_id: str | None = None) -> Delta:
        """Once the request is done: what has not been streamed, and the whole result."""
        streamed = len(self._aligner.placed) if self._aligner and self.streaming else 0
        result = replace(self.outcome(), request_id=request_id)
        if self.reason and self.streaming:
            return replace(self._delta(), result=result)
        end = Delta(
            text="", token_id=None, logprob=None, sample=self.sampling.sample, result=result
        )
        end = replace(end, text_tokens=tuple((result.text_tokens or [])[streamed:]))
        if self.streaming:
            return end
        calls = tuple(
            ToolCallDelta(index=index, id=call["id"], **call["function"])
            for index, call in enumerate(result.tool_calls)
        )
        return replace(end, text=result.text, reasoning=result.reasoning or "", tool_calls=calls)

    def outcome(self) -> Generation:
        """The whole reply or, if it was cut short, as much as there is."""
        token_ids = self.tokens[self.prompt_length :].tolist()
        reason: FinishReason = "error" if self.error else self.reason or "cancelled"
        decoding = max(self._last_token - self._first_token, 1e-9)
        if self._aligner:
            self._aligner.finish()
        return Generation(
            text="".join(self._pieces),
            token_ids=token_ids,
            finish_reason=reason,
            stopped_on_eos=bool(self.reason and not self.error)
            and token_ids[-1] in self.options.eos_token_ids,
            stop_string=self._text.stop_string,
            prompt_tokens=self.prompt_length,
            cached_tokens=self.cached_tokens,
            logprobs=None if self.options.logprobs is None else self._logprobs,
            text_tokens=self._aligner.placed if self._aligner else None,
            timings=Timings(
                time_to_first_token=self._first_token - self._created,
                total=self._last_token - self._created,
                tokens_per_second=max(len(token_ids) - 1, 0) / decoding,
            ),
            timestamps=self._timestamps if self.options.record_timestamps else None,
            error=str(self.error) if self.error else None,
        )

    def _allowed(self) -> Mask | None:
        """The tokens that the reply's shape lets come next. None is all."""
        return None

    def _finish_text(self) -> None:
        rest = self._text.finish()
        self._pieces[-1] += rest
        if self._aligner:
            self._aligner.finish(rest)

    def _stop_reason(self) -> FinishReason:
        """For a reply that has come to its own end."""
        return "stop"

    def _delta(self) -> Delta:
        logprob = self._logprobs[-1] if self._logprobs else None
        return Delta(
            text=self._pieces[-1],
            token_id=self.tokens[-1],
            logprob=logprob,
            sample=self.sampling.sample,
            text_tokens=tuple(self._aligner.placed[self._placed_before :]) if self._aligner else (),
        )


def _narrowed(allowed: Mask | None, wanted: Mask | None) -> Mask | None:
    """What is allowed and wanted. A token that a shape forces stands, wanted or not."""
    if allowed is None or wanted is None:
        return wanted if allowed is None else allowed
    both = allowed & wanted
    return both if both.any() else allowed


def plain_replies(
    context: Context, options: Options, room: int, tokenizer: Tokenizer, continued: Sequence[int]
) -> list[Reply]:
    """One for each sample. Their text goes on from the `continued` tokens."""

    def text() -> TextStream:
        skip = options.skip_special_tokens
        return TextStream(tokenizer, continued, options.stop, skip, min_tokens=options.min_tokens)

    return [Reply(context, options, sample, room, text()) for sample in range(options.n)]


def gather(samples: Sequence[Generation]) -> Generation:
    return replace(samples[0], _others=tuple(samples[1:]))
