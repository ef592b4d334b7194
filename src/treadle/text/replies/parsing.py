"""Divides a reply's text, as it arrives, into reasoning, answer and tool calls."""

import re
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from treadle.text.constraining.constraints import ResponseFormat
from treadle.text.forms import CALL_CLOSE, FUNCTION_OPEN, CallForm, Thinking
from treadle.text.replies.calls import CallReader
from treadle.text.replies.cursor import Cursor, Reading
from treadle.text.replies.pieces import Piece, ToolCallDelta
from treadle.text.replies.stops import StopScanner
from treadle.text.replies.thoughts import Thought
from treadle.text.tools import Tool, call_id

_BETWEEN_BARE_CALLS = re.compile(r"[\s;]*")


@dataclass(frozen=True, kw_only=True)
class Shape:
    """What a reply may hold, and what it must."""

    thinking: Thinking | None = None  # if it can begin by thinking
    is_thinking: bool = False  # the prompt has opened the thinking part
    form: CallForm | None = None  # if it can call tools
    tools: Mapping[str, Tool] = field(default_factory=dict)
    must_call: bool = False
    parallel: bool = True
    format: ResponseFormat | None = None

    @property
    def key(self) -> Hashable:
        """Equal for shapes with the same grammar."""
        schemas = [tool.digest for tool in self.tools.values()]
        wanted = self.format.digest if self.format else None
        calls = self.form, self.must_call, self.parallel, b"".join(schemas)
        return self.thinking, self.is_thinking, wanted, calls

    @cached_property
    def needs_grammar(self) -> bool:
        return bool(self.format or self.must_call or any(t.strict for t in self.tools.values()))


class MessageParser:
    """The pieces add up to the same message, however the text is cut."""

    def __init__(self, shape: Shape, stop: Sequence[str] = (), id_origin: bytes = b"") -> None:
        self.is_thinking = shape.is_thinking
        self.has_thought = False  # the thinking part is over
        self.may_think = shape.thinking is not None  # now or later
        self.is_done = False  # at a stop string, or after the only call that is allowed
        self._shape, self._id_origin = shape, id_origin
        self._cursor, self.stops, self._piece = Cursor(), StopScanner(stop), Piece()
        self._calls = CallReader(
            self._cursor, shape.tools, shape.parallel, self._begin_call, self._add_arguments
        )
        self._spaces = ""  # kept back, since whitespace around markers belongs to no part
        self._has_reasoning = self._has_text = self._lost_call = False
        self._follows_prose = self._is_in_code = False
        self._open_lists = 0  # in the prose, which may be JSON with an item like a call
        self._reading = self._message()

    @property
    def stop_string(self) -> str | None:
        return self.stops.found

    @property
    def call_count(self) -> int:
        return self._calls.count

    @property
    def is_in_call(self) -> bool:
        return self._calls.is_open or self._lost_call

    def push(self, text: str) -> None:
        if text and not self.is_done:
            self._cursor.ahead += text
            next(self._reading, None)

    def finish(self, *, is_cut: bool) -> None:
        """`is_cut` says that the model had more to write."""
        self._cursor.ended, self._cursor.is_cut = True, is_cut
        if not self.is_done:
            next(self._reading, None)
        self._piece.text += self.stops.flush()

    def take(self) -> Piece:
        """What has become certain since the last time."""
        piece, self._piece = self._piece, Piece()
        return piece

    def _message(self) -> Reading[None]:
        if self._shape.thinking:
            yield from self._thinking(self._shape.thinking)
        self.may_think = False
        if self._shape.form:
            yield from self._answer_with_calls(self._shape.form)
        else:
            yield from self._cursor.until((), self._add_text)
        self.is_done = True

    def _thinking(self, form: Thinking) -> Reading[None]:
        cursor = self._cursor
        if not self.is_thinking:
            cursor.mark()
            if not (yield from cursor.token(form.open)):
                cursor.rewind()
                return
        self.is_thinking = True
        shape, thought = self._shape, None
        if shape.form and not shape.needs_grammar:  # which sees to it that an answer follows
            thought = Thought(shape.form, shape.tools, self._add_reasoning)
        yield from cursor.until([form.close], thought.push if thought else self._add_reasoning)
        self.is_thinking, self.has_thought, self.may_think = False, True, False
        if calls := thought.finish() if thought else "":
            spaces = yield from cursor.spaces()
            self._add_reasoning("" if cursor.is_over else calls)
            cursor.ahead = calls if cursor.is_over else spaces + cursor.ahead
        self._spaces = ""
        for character in form.gap:
            yield from cursor.take(character)

    def _answer_with_calls(self, form: CallForm) -> Reading[None]:
        cursor, calls = self._cursor, self._calls
        if self._shape.format and not self._shape.must_call:
            # A format may hold a marker as text, so calls come first or never.
            if not (yield from cursor.take(form.opener)) or not (yield from self._call(form)):
                yield from cursor.until((), self._add_text)
                return
        elif form is CallForm.LLAMA:
            yield from self._bare_calls()
        starts = [form.opener, FUNCTION_OPEN, "{"] if CALL_CLOSE in form.markers else [form.opener]
        while self._wants_more() and (start := (yield from cursor.until(starts, self._add_prose))):
            if self.is_done:
                break
            if start != form.opener:
                yield from self._unmarked_call(form, start)
            elif (yield from self._call(form)) and form is CallForm.LLAMA:
                yield from self._bare_calls()
        if not (calls.count or self._lost_call):
            self._add_text(self._spaces)

    def _call(self, form: CallForm) -> Reading[bool]:
        """Reads on from an opening marker. What turns out to be no call is text after all."""
        cursor, before = self._cursor, self._calls.count
        cursor.mark()
        yield from self._calls.read(form, is_marked=True)
        if self._calls.count > before:
            return True
        if cursor.is_cut and cursor.ended:
            self._lost_call, cursor.ahead = True, ""
        else:
            cursor.rewind()
            self._add_prose(form.opener)
        return False

    def _unmarked_call(self, form: CallForm, start: str) -> Reading[None]:
        """A model may forget the marker. What it quotes as code, or in a sentence, is no call."""
        cursor, is_xml = self._cursor, start == FUNCTION_OPEN
        if self._shape.needs_grammar:  # only what the grammar holds to its schema
            is_call = form is CallForm.XML if is_xml else form is CallForm.HERMES
            is_call &= is_xml or not self._follows_prose
        else:
            begins_line = not self._follows_prose or "\n" in self._spaces
            is_call = not self._is_in_code and (is_xml or (begins_line and self._open_lists <= 0))
        cursor.ahead = start + cursor.ahead
        cursor.mark()
        is_call = is_call and (yield from self._calls.begins_call())
        cursor.rewind()
        if is_call:
            yield from self._calls.read(form, is_marked=True)
        else:
            self._add_prose(cursor.advance(len(start)))

    def _bare_calls(self) -> Reading[None]:
        """Llama's calls need no marker, so only a known name tells them from an answer in JSON."""
        while self._wants_more():
            before = self._calls.count
            self._cursor.mark()
            if before:
                yield from self._cursor.run(_BETWEEN_BARE_CALLS)
            yield from self._calls.read(CallForm.LLAMA, is_marked=False)
            if self._calls.count == before:
                if not self._shape.must_call:
                    self._cursor.rewind()
                return

    def _wants_more(self) -> bool:
        has_room = self._shape.parallel or not self._calls.count
        return has_room and not (self.is_done or self._calls.is_open)

    def _add_reasoning(self, text: str) -> None:
        text = self._without_last_spaces(text if self._has_reasoning else text.lstrip())
        self._has_reasoning |= bool(text)
        self._piece.reasoning += text

    def _add_prose(self, text: str) -> None:
        text = self._without_last_spaces(text)
        self._follows_prose |= bool(text)
        self._open_lists += text.count("[") - text.count("]")
        self._is_in_code ^= text.count("`") % 2 == 1
        self._add_text(text.lstrip() if self._calls.count and not self._has_text else text)

    def _without_last_spaces(self, new: str) -> str:
        kept = new.rstrip()
        if not kept:
            self._spaces += new
            return ""
        text, self._spaces = self._spaces + kept, new[len(kept) :]
        return text

    def _add_text(self, text: str) -> None:
        self._has_text |= bool(text)
        self._piece.text += self.stops.push(text)
        self.is_done |= self.stops.found is not None

    def _begin_call(self, name: str) -> None:
        self._piece.text += self.stops.flush()
        index, self._follows_prose = self._calls.count, False
        identity = call_id(self._id_origin + index.to_bytes(8))
        self._piece.calls.append(ToolCallDelta(index=index, id=identity, name=name))

    def _add_arguments(self, text: str) -> None:
        self._piece.add_arguments(self._calls.count - 1, text)
