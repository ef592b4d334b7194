"""A reply with a shape: it may think, call tools, or follow a grammar."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from treadle.backends import TokenLogprob
from treadle.engine.request import Context
from treadle.engine.requests.reply import Reply
from treadle.engine.results import Delta, FinishReason, Generation
from treadle.errors import InputError
from treadle.options.generation import Options
from treadle.text import TextStream
from treadle.text.constraining.masks import Mask, has_token, mask_of
from treadle.text.replies.parsing import MessageParser
from treadle.text.replies.pieces import ToolCallDelta, joined_calls

if TYPE_CHECKING:
    from treadle.text.constraining.guides import Guide

_LOOKAHEAD = 32  # more tokens than drafts or overlapped steps ever run ahead of the host


class ThinkingBudget(NamedTuple):
    tokens: int
    closing: Sequence[int]  # the tokens that end the thinking part
    vocab_size: int


class MessageStream:
    """Follows a reply's tokens: what they say, and which may come next."""

    def __init__(
        self,
        text: TextStream,
        parser: MessageParser,
        guide: "Guide | None",
        budget: ThinkingBudget | None,
    ) -> None:
        self.parser, self._text, self.guide, self._budget = parser, text, guide, budget
        self.stopped = False
        self.skipped = text.skipped  # the control tokens that spell nothing
        self.is_cut = True  # until the model itself ends the reply
        self.error: InputError | None = None
        self.reasoning: list[str] = []
        self.calls: list[ToolCallDelta] = []
        self.reasoning_tokens = self._count = self._forced = 0

    @property
    def stop_string(self) -> str | None:
        return self.parser.stop_string or self._text.stop_string

    @property
    def is_constrained(self) -> bool:
        """Now, or within the next few tokens."""
        if self._budget and self.parser.may_think:
            return self.guide is not None or self._count + _LOOKAHEAD >= self._budget.tokens
        return self.guide is not None

    def allowed(self) -> Mask | None:
        if self._budget and (token := self._due()) is not None:
            return mask_of([token], self._budget.vocab_size)
        return self.guide.allowed if self.guide else None

    def push(self, token_id: int) -> str:
        self._forced += self._budget is not None and self._due() is not None
        self._count += 1
        was_open = not self.parser.has_thought
        if self.guide:
            try:
                self.guide.advance(token_id)
            except InputError as error:
                self.error = InputError(f"the reply's grammar cannot be followed: {error}")
        text = self._text.push(token_id)
        self.parser.stops.is_armed = self._text.may_stop
        self.parser.push(text)
        if was_open and (self.parser.is_thinking or self.parser.has_thought):
            self.reasoning_tokens = self._count
        is_complete = bool(self.guide and self.guide.is_complete)
        self.stopped = self.parser.is_done or self._text.stopped or is_complete
        return self._take()

    def finish(self) -> str:
        if self.guide:
            self.guide.close()
        self.parser.push(self._text.finish())
        self.parser.finish(is_cut=self.is_cut and not self.stopped)
        self.stopped |= self.stop_string is not None
        return self._take()

    def _take(self) -> str:
        piece = self.parser.take()
        if piece.reasoning:
            self.reasoning.append(piece.reasoning)
        self.calls += piece.calls
        return piece.text

    def _due(self) -> int | None:
        """The token that the budget forces now. Under a grammar, it waits for a whole character."""
        assert self._budget
        tokens, closing, _ = self._budget
        if self._count < tokens or not self.parser.is_thinking or self._forced >= len(closing):
            return None
        token = closing[self._forced]
        return token if not self.guide or has_token(self.guide.allowed, token) else None


class ShapedReply(Reply):
    def __init__(
        self, context: Context, options: Options, sample: int, room: int, message: MessageStream
    ) -> None:
        super().__init__(context, options, sample, room, message)
        self._message, self.guide = message, message.guide
        self.held: tuple[int, TokenLogprob | None] | None = None
        self._reasoning_before = self._calls_before = 0  # pieces from before the last token

    @property
    def needs_last_token(self) -> bool:
        return super().needs_last_token or self._message.is_constrained

    def accept(self, token: int, logprob: TokenLogprob | None) -> None:
        """Only the next mask tells whether a token ends the reply, so it is held until then."""
        if self.guide and token not in self.options.eos_token_ids:
            self.guide.foresee(token)
            self.held = token, logprob
        else:
            self._accept(token, logprob)

    def accept_held(self) -> None:
        """Waits for the mask, unless it has come."""
        assert self.held
        held, self.held = self.held, None
        self._accept(*held)

    def _accept(self, token: int, logprob: TokenLogprob | None) -> None:
        message = self._message
        self._reasoning_before, self._calls_before = len(message.reasoning), len(message.calls)
        message.is_cut = token not in self.options.eos_token_ids
        super().accept(token, logprob)
        self.error = message.error or self.error

    def outcome(self) -> Generation:
        return replace(
            super().outcome(),
            reasoning="".join(self._message.reasoning) or None,
            reasoning_tokens=self._message.reasoning_tokens,
            tool_calls=joined_calls(self._message.calls),
        )

    def _allowed(self) -> Mask | None:
        return self._message.allowed()

    def _stop_reason(self) -> FinishReason:
        parser = self._message.parser
        return "length" if parser.is_in_call else "tool_calls" if parser.call_count else "stop"

    def _delta(self) -> Delta:
        return replace(
            super()._delta(),
            reasoning="".join(self._message.reasoning[self._reasoning_before :]),
            tool_calls=tuple(self._message.calls[self._calls_before :]),
        )
