"""Divides a reply's text, as it arrives, into reasoning, answer and tool calls."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from treadle.text.detokenizer import StopChecker
from treadle.text.output_spec import OutputSpec
from treadle.text.reader import Reading, Sink, TextReader
from treadle.text.thinking import ThinkingTags
from treadle.text.tool_formats.base import ToolFormat
from treadle.text.tool_formats.harmony import END, Header, read_header
from treadle.text.tool_parser import ToolCallParser
from treadle.text.tools import Tool, ToolCallDelta, call_id

_BETWEEN_BARE_CALLS = re.compile(r"[\s;]*")


@dataclass
class ParsedDelta:
    """What some more text has added to the assistant's message."""

    text: str = ""
    reasoning: str = ""
    calls: list[ToolCallDelta] = field(default_factory=list)  # at most one for each call

    def add_arguments(self, index: int, text: str) -> None:
        """Appends to the arguments of the call with this index."""
        if self.calls and self.calls[-1].index == index:
            self.calls[-1] = replace(self.calls[-1], arguments=self.calls[-1].arguments + text)
        elif text:
            self.calls.append(ToolCallDelta(index=index, arguments=text))


class OutputParser:
    """The reasoning and tool-call parser of one reply.

    Its deltas add up to the same message however the text is cut. Stop strings count in the answer
    alone, and the calls' ids derive from `id_origin`.
    """

    def __init__(self, spec: OutputSpec, stop: Sequence[str] = (), id_origin: bytes = b"") -> None:
        self.is_thinking = spec.is_thinking
        self.has_thought = False  # the thinking part is over
        self.may_think = spec.thinking is not None  # it is thinking, or may yet begin
        self.is_done = False  # at a stop string, or after the only call that is allowed
        self._spec, self._id_origin = spec, id_origin
        self._reader, self.stops, self._delta = TextReader(), StopChecker(stop), ParsedDelta()
        self._calls = ToolCallParser(
            self._reader, spec.tools, spec.parallel, self._begin_call, self._add_arguments
        )
        self._spaces = ""  # kept back, since whitespace around markers belongs to no part
        self._has_reasoning = self._has_text = self._lost_call = False
        self._follows_prose = self._is_in_code = False
        self._open_lists = 0  # brackets in the prose, which may be JSON that looks like a call
        self._answer_close: str | None = None  # if the answer began with a tag
        self._reading = self._reply()

    @property
    def stop_string(self) -> str | None:
        """The stop string that ended the answer, if one has."""
        return self.stops.found

    @property
    def call_count(self) -> int:
        """How many tool calls have begun."""
        return self._calls.count

    @property
    def is_in_call(self) -> bool:
        """Whether a call has begun and is unfinished."""
        return self._calls.is_open or self._lost_call

    def push(self, text: str) -> None:
        """Parses more of the reply's text."""
        if text and not self.is_done:
            self._reader.ahead += text
            next(self._reading, None)

    def finish(self, *, is_cut: bool) -> None:
        """Parses what was held back. `is_cut` says that the model had more to write."""
        self._reader.ended, self._reader.is_cut = True, is_cut
        if not self.is_done:
            next(self._reading, None)
        self._delta.text += self.stops.flush()

    def take(self) -> ParsedDelta:
        """What has become certain since the last `take`."""
        delta, self._delta = self._delta, ParsedDelta()
        return delta

    def _reply(self) -> Reading[None]:
        yield from self._channels() if self._spec.has_channels else self._thinking_and_answer()
        self.is_done = True

    def _channels(self) -> Reading[None]:
        """Reads Harmony's messages, up to the end of the answer or of the calls."""
        reader, tool_format = self._reader, self._spec.tool_format
        while self._wants_more():
            reader.mark()
            header = yield from read_header(reader)
            is_call = header is not None and header.function(self._spec.tools) is not None
            if header and not header.is_whole:
                self._lost_call = is_call and tool_format is not None
                return
            if tool_format and is_call:
                self.may_think = False
                reader.rewind()
                yield from self._calls.parse(tool_format, is_marked=True)
                if self._wants_more():
                    yield from reader.token(END)
            elif header and (header.channel != "final" or header.recipient):
                reader.since_mark()
                yield from self._aside(header)
            else:
                reader.since_mark()
                yield from self._final_message()
                return

    def _aside(self, header: Header) -> Reading[None]:
        """Reads reasoning, or a remark to the user. What is for no offered tool is reasoning."""
        if header.channel == "commentary" and not header.recipient:
            self._spaces = "\n\n" * self._has_text
            yield from self._reader.until([END], self._add_prose)
            return
        self.is_thinking, self.has_thought = self.may_think, False  # no budget counts after a call
        self._spaces = "\n\n" * self._has_reasoning
        yield from self._reader.until([END], self._add_reasoning)
        self.is_thinking, self.has_thought = False, True

    def _final_message(self) -> Reading[None]:
        self.may_think = False
        if self._has_text and (yield from self._reader.peek()):
            self._add_text("\n\n")
        # A response format may hold the marker as text.
        yield from self._reader.until([] if self._spec.response_format else [END], self._add_text)

    def _thinking_and_answer(self) -> Reading[None]:
        spec = self._spec
        if spec.lead and not spec.response_format:
            yield from self._reader.take(spec.lead)
        if spec.thinking:
            yield from self._thinking(spec.thinking)
        self.may_think = False
        if spec.tool_format:
            yield from self._answer_with_calls(spec.tool_format)
        elif spec.response_format:
            yield from self._reader.until((), self._add_text)
        else:
            yield from self._answer_until([], self._add_text)

    def _thinking(self, tags: ThinkingTags) -> Reading[None]:
        reader = self._reader
        if not self.is_thinking:
            reader.mark()
            if not (yield from reader.token(tags.open)):
                reader.rewind()
                return
        self.is_thinking = True
        spec, call_filter = self._spec, None
        if spec.tool_format and not spec.needs_grammar:  # a grammar makes an answer follow
            call_filter = _ThinkingCallFilter(spec.tool_format, spec.tools, self._add_reasoning)
        on_text = call_filter.push if call_filter else self._add_reasoning
        yield from reader.until([tags.close], on_text)
        self.is_thinking, self.has_thought, self.may_think = False, True, False
        if calls := call_filter.finish() if call_filter else "":
            spaces = yield from reader.spaces()
            self._add_reasoning("" if reader.is_over else calls)
            reader.ahead = calls if reader.is_over else spaces + reader.ahead
        self._spaces = ""
        for character in tags.exact_gap if spec.response_format else tags.gap:
            yield from reader.take(character)
        if tags.answer_tags and not spec.response_format:
            opener, closer = tags.answer_tags
            self._answer_close = closer if (yield from reader.take(opener)) else None

    def _answer_until(self, starts: list[str], sink: Sink) -> Reading[str | None]:
        """Reads the answer as `TextReader.until` does, less the thinking and the tags in it."""
        tags = self._spec.later_thinking
        skipped = [tags.open, tags.close] if tags else []
        skipped += filter(None, [self._answer_close])
        while (found := (yield from self._reader.until(starts + skipped, sink))) in skipped:
            if tags and found == tags.open and not self.is_done:
                spaces, self._spaces = self._spaces, "\n" * self._has_reasoning
                found = yield from self._reader.until([tags.close, *starts], self._add_reasoning)
                self._spaces = spaces
                if found != tags.close:
                    break
        return found

    def _answer_with_calls(self, tool_format: ToolFormat) -> Reading[None]:
        reader, calls = self._reader, self._calls
        if self._spec.response_format and not self._spec.must_call:
            # A response format may hold a marker as text, so calls come first or never.
            is_opened = yield from reader.take(tool_format.opener)
            if not (is_opened and (yield from self._call(tool_format))):
                yield from reader.until((), self._add_text)
                return
        elif not tool_format.needs_opener:
            yield from self._bare_calls(tool_format)
        starts = [tool_format.opener, *tool_format.unmarked_starts]
        while self._wants_more():
            start = yield from self._answer_until(starts, self._add_prose)
            if start is None or self.is_done:
                break
            if start != tool_format.opener:
                yield from self._unmarked_call(tool_format, start)
            elif (yield from self._call(tool_format)) and not tool_format.needs_opener:
                yield from self._bare_calls(tool_format)
        if not (calls.count or self._lost_call):
            self._add_text(self._spaces)

    def _call(self, tool_format: ToolFormat) -> Reading[bool]:
        """Reads on from an opening marker. What turns out to be no call is text after all."""
        reader, before = self._reader, self._calls.count
        reader.mark()
        yield from self._calls.parse(tool_format, is_marked=True)
        if self._calls.count > before:
            return True
        if reader.is_cut and reader.ended:
            self._lost_call, reader.ahead = True, ""
        else:
            reader.rewind()
            self._add_prose(tool_format.opener)
        return False

    def _unmarked_call(self, tool_format: ToolFormat, start: str) -> Reading[None]:
        """Reads a call whose opener the model forgot, unless it is quoted as code or in prose."""
        reader, is_tag = self._reader, start != "{"
        if self._spec.needs_grammar:  # only a call that the grammar has held to its schema
            is_call = start == tool_format.body_start and (is_tag or not self._follows_prose)
        else:
            begins_line = not self._follows_prose or "\n" in self._spaces
            is_call = not self._is_in_code and (is_tag or (begins_line and self._open_lists <= 0))
        reader.ahead = start + reader.ahead
        reader.mark()
        is_call = is_call and (yield from self._calls.begins_call())
        reader.rewind()
        if is_call:
            yield from self._calls.parse(tool_format, is_marked=True)
        else:
            self._add_prose(reader.advance(len(start)))

    def _bare_calls(self, tool_format: ToolFormat) -> Reading[None]:
        """Reads calls that need no opener. Only a tool's name tells one from an answer in JSON."""
        while self._wants_more():
            before = self._calls.count
            self._reader.mark()
            if before:
                yield from self._reader.run(_BETWEEN_BARE_CALLS)
            yield from self._calls.parse(tool_format, is_marked=False)
            if self._calls.count == before:
                if not self._spec.must_call:
                    self._reader.rewind()
                return

    def _wants_more(self) -> bool:
        has_room = self._spec.parallel or not self._calls.count
        return has_room and not (self.is_done or self._calls.is_open)

    def _add_reasoning(self, text: str) -> None:
        text = self._without_last_spaces(text if self._has_reasoning else text.lstrip())
        self._has_reasoning |= bool(text)
        self._delta.reasoning += text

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
        self._delta.text += self.stops.push(text)
        self.is_done |= self.stops.found is not None

    def _begin_call(self, name: str) -> None:
        self._delta.text += self.stops.flush()
        index, self._follows_prose = self._calls.count, False
        identity = call_id(self._id_origin + index.to_bytes(8))
        self._delta.calls.append(ToolCallDelta(index=index, id=identity, name=name))

    def _add_arguments(self, text: str) -> None:
        self._delta.add_arguments(self._calls.count - 1, text)


class _ThinkingCallFilter:
    """Passes reasoning on, but holds back the tool calls with which it ends.

    If no answer follows them, the model meant them as calls.
    """

    def __init__(
        self, tool_format: ToolFormat, tools: Mapping[str, Tool], on_reasoning: Sink
    ) -> None:
        self._tool_format, self._tools, self._on_reasoning = tool_format, tools, on_reasoning
        self._reader, self._held = TextReader(), ""
        self._reading = self._read()

    def push(self, text: str) -> None:
        self._reader.ahead += text
        next(self._reading, None)

    def finish(self) -> str:
        """The text of the last calls, if nothing has followed them."""
        self._reader.ended = True
        next(self._reading, None)
        return self._held

    def _read(self) -> Reading[None]:
        reader, tool_format = self._reader, self._tool_format
        openers = [tool_format.opener, *tool_format.unmarked_starts_in_thinking]
        while opener := (yield from reader.until(openers, self._add)):
            reader.ahead = opener + reader.ahead
            reader.mark()
            yield from reader.take(tool_format.opener)
            names: list[str] = []
            calls = ToolCallParser(reader, self._tools, True, names.append, lambda _: None)
            yield from calls.parse(tool_format, is_marked=True)
            if names and not calls.is_open and all(name in self._tools for name in names):
                self._held += reader.since_mark()
            else:
                reader.rewind()
                self._add(reader.advance(len(opener)))

    def _add(self, text: str) -> None:
        if self._held and text.isspace():
            self._held += text
        else:
            self._on_reasoning(self._held + text)
            self._held = ""
