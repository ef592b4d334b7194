"""Replies that are more than text: they think, call tools, or follow a grammar."""

import hashlib
import math
import threading
from array import array
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from treadle.backends import TokenLogprob
from treadle.engine.request import RequestOptions, RequestOutput
from treadle.engine.results import Delta, FinishReason, Generation
from treadle.errors import InputError
from treadle.text import Detokenizer, Tokenizer
from treadle.text.chat.capabilities import TemplateCapabilities
from treadle.text.grammar.masks import Mask, has_token, mask_of
from treadle.text.output_parser import OutputParser
from treadle.text.output_spec import OutputSpec
from treadle.text.tool_formats import MARKERS
from treadle.text.tool_formats.harmony import header_text
from treadle.text.tools import ToolCallDelta, joined_calls, read_tools

if TYPE_CHECKING:
    from treadle.text.grammar.compiler import GrammarCompiler
    from treadle.text.grammar.matcher import GrammarMatcher

_TAIL = 24  # tokens at a prompt's end, enough to hold a marker that is spelled byte by byte
_LOOKAHEAD = 32  # more tokens than drafts or overlapped steps ever run ahead of the host


class ThinkingBudget(NamedTuple):
    """How long a reply may think, and how its thinking is ended then."""

    tokens: int
    closing: Sequence[int]  # the tokens that end the thinking part
    vocab_size: int


class ParsedOutput(RequestOutput):
    """Divides a reply into reasoning, text and tool calls, and says which tokens may come next."""

    def __init__(
        self,
        options: RequestOptions,
        max_tokens: int,
        tokenizer: Tokenizer,
        detokenizer: Detokenizer,
        parser: OutputParser,
        matcher: "GrammarMatcher | None",
        budget: ThinkingBudget | None,
    ) -> None:
        super().__init__(options, max_tokens, tokenizer, detokenizer)
        self._parser, self.matcher, self._budget = parser, matcher, budget
        self._reasoning: list[str] = []
        self._calls: list[ToolCallDelta] = []
        self._reasoning_before = self._calls_before = 0  # pieces from before the last token
        self._parsed = self._reasoning_tokens = self._forced = 0  # tokens

    @property
    def may_be_cut_short(self) -> bool:
        if self._budget and self._parser.may_think:
            return self._parsed + _LOOKAHEAD >= self._budget.tokens
        return False

    def allowed_tokens(self) -> Mask | None:
        if self._budget and (token := self._forced_token(self._budget)) is not None:
            return mask_of([token], self._budget.vocab_size)
        return self.matcher.allowed if self.matcher else None

    def add(self, token: int, logprob: TokenLogprob | None) -> None:
        self._reasoning_before, self._calls_before = len(self._reasoning), len(self._calls)
        super().add(token, logprob)

    def delta(self, sample: int) -> Delta:
        return replace(
            super().delta(sample),
            reasoning="".join(self._reasoning[self._reasoning_before :]),
            tool_calls=tuple(self._calls[self._calls_before :]),
        )

    def generation(self) -> Generation:
        return replace(
            super().generation(),
            stop_string=self._stop_string(),
            reasoning="".join(self._reasoning) or None,
            reasoning_tokens=self._reasoning_tokens,
            tool_calls=joined_calls(self._calls),
        )

    def _detokenize(self, token: int) -> str:
        parser, detokenizer = self._parser, self._detokenizer
        self._forced += self._budget is not None and self._forced_token(self._budget) is not None
        self._parsed += 1
        was_open = not parser.has_thought
        if self.matcher:
            try:
                self.matcher.advance(token)
            except InputError as error:
                self.error = InputError(f"the reply's grammar cannot be followed: {error}")
        text = detokenizer.push(token)
        parser.stops.is_armed = detokenizer.may_stop
        parser.push(text)
        if self._budget and self._forced == len(self._budget.closing) and not parser.is_thinking:
            self._forced = 0  # a reply in channels may begin to think again
        if was_open and (parser.is_thinking or parser.has_thought):
            self._reasoning_tokens = self._parsed
        is_complete = bool(self.matcher and self.matcher.is_complete)
        self._stopped = parser.is_done or detokenizer.stopped or is_complete
        return self._take_parsed()

    def _remaining_text(self) -> str:
        if self.matcher:
            self.matcher.close()
        self._parser.push(self._detokenizer.finish())
        is_eos = self._token_ids[-1] in self.options.eos_token_ids
        self._parser.finish(is_cut=not (is_eos or self._stopped))
        self._stopped |= self._stop_string() is not None
        return self._take_parsed()

    def _stop_reason(self) -> FinishReason:
        parser = self._parser
        return "length" if parser.is_in_call else "tool_calls" if parser.call_count else "stop"

    def _stop_string(self) -> str | None:
        return self._parser.stop_string or self._detokenizer.stop_string

    def _take_parsed(self) -> str:
        """Keeps the parser's new reasoning and calls, and gives its new text."""
        piece = self._parser.take()
        if piece.reasoning:
            self._reasoning.append(piece.reasoning)
        self._calls += piece.calls
        return piece.text

    def _forced_token(self, budget: ThinkingBudget) -> int | None:
        """The token that the budget forces now. Under a grammar, it waits for a whole character."""
        is_open = self._parser.is_thinking or (self._forced and self._parser.may_think)
        is_due = self._parsed >= budget.tokens and is_open
        if not is_due or self._forced >= len(budget.closing):
            return None
        token = budget.closing[self._forced]
        return token if not self.matcher or has_token(self.matcher.allowed, token) else None


class ParsedOutputFactory:
    """Makes `ParsedOutput`s for one model. Grammars are compiled here, on any caller's thread."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self._tokenizer, self._vocab_size = tokenizer, vocab_size
        self._compiler: GrammarCompiler | None = None
        self._lock = threading.Lock()

    def outputs(
        self,
        ids: list[int],
        options: RequestOptions,
        room: int,
        capabilities: TemplateCapabilities | None,
        continued: Sequence[int],
    ) -> list[ParsedOutput]:
        """An output for each reply to the prompt `ids`, or none if plain text will do.

        A raw prompt has no chat template, and its replies have no reasoning and no calls.
        """
        spec = self._spec(ids, options, capabilities)
        if spec.is_plain:
            return []
        compiler, budget = None, self._budget(spec, options)
        matchers: Sequence[GrammarMatcher | None] = [None] * options.n
        markers = spec.markers
        if spec.needs_grammar:
            compiler, markers = self._grammar_compiler(), set(MARKERS)
            matchers = compiler.matchers(spec, options.eos_token_ids, options.n)
        prompt_hash = hashlib.sha256(array("i", ids)).digest()

        def output(sample: int) -> ParsedOutput:
            detokenizer = Detokenizer(
                self._tokenizer,
                continued,
                options.stop,
                options.skip_special_tokens,
                keep_special=markers,
                decoder=compiler.decoder() if compiler else None,
                min_tokens=options.min_tokens,
                controls_only=True,  # the parser looks for other stop strings, in the answer alone
            )
            origin = prompt_hash + f"{options.sampling.seed} {sample}".encode()  # of calls' ids
            parser = OutputParser(spec, options.stop, origin)
            return ParsedOutput(
                options, room, self._tokenizer, detokenizer, parser, matchers[sample], budget
            )

        return [output(sample) for sample in range(options.n)]

    def opener_id(self, capabilities: TemplateCapabilities) -> int | None:
        """The token without which the model begins no call, if there is one."""
        if not capabilities.tool_format.needs_opener:
            return None
        token = self._tokenizer.token_to_id(capabilities.tool_format.opener)
        return token if token is not None and token < self._vocab_size else None

    def ban_unwanted_calls(
        self, options: RequestOptions, capabilities: TemplateCapabilities | None
    ) -> RequestOptions:
        """With tools and `tool_choice="none"`, bans the token that opens a call."""
        if not (capabilities and options.tools and options.tool_choice.mode == "none"):
            return options
        if (opener := self.opener_id(capabilities)) is None:
            return options
        given = options.sampling.logit_bias
        bias = options.once(("ban", opener), lambda: [*(dict(given) | {opener: -math.inf}).items()])
        return replace(options, sampling=replace(options.sampling, logit_bias=bias))

    def _spec(
        self, ids: list[int], options: RequestOptions, capabilities: TemplateCapabilities | None
    ) -> OutputSpec:
        """What a reply may hold, by its options, the chat template and the end of its prompt."""
        tools = read_tools(options.tools)
        mode, name = options.tool_choice
        if mode == "required" and not tools:
            raise InputError("tool_choice requires a call, but there are no tools")
        if name is not None and name not in tools:
            raise InputError(f"tool_choice names {name!r:.60}, which is not among the tools")
        if options.continue_final_message and (options.response_format or mode == "required"):
            raise InputError(
                "continue_final_message cannot go with response_format or a required tool call"
            )
        spec = OutputSpec(response_format=options.response_format)
        if capabilities and tools and mode != "none":
            # A model that never learnt to call tools does not know when to stop calling them.
            is_single = name is not None or (mode == "required" and not capabilities.supports_tools)
            spec = replace(
                spec,
                tool_format=capabilities.tool_format,
                tools=tools if name is None else {name: tools[name]},
                must_call=mode == "required",
                parallel=options.parallel_tool_calls and not is_single,
            )
        if capabilities and not options.continue_final_message:
            spec = replace(spec, lead=capabilities.reply_lead)
        if capabilities and (thinking := capabilities.thinking):
            spec = replace(spec, later_thinking=thinking if thinking.recurs else None)
            known = [i for i in ids[-_TAIL:] if i < self._tokenizer.vocab_size]
            tail = self._tokenizer.decode(known).rstrip()
            if tail.endswith(thinking.open):
                return replace(spec, thinking=thinking, is_thinking=True)
            if not (tail.endswith(thinking.close) or options.continue_final_message):
                return replace(spec, thinking=thinking)
        return spec

    def _budget(self, spec: OutputSpec, options: RequestOptions) -> ThinkingBudget | None:
        if spec.thinking is None or options.thinking_budget is None:
            return None
        closing = spec.thinking.close
        token = self._tokenizer.token_to_id(closing)
        if spec.has_channels:  # the model could go straight on to another thought
            closing += spec.thinking.gap + ("" if spec.tool_format else header_text("final"))
        if token is None:
            ids = self._grammar_compiler().spell(closing)
        else:
            ids = self._tokenizer.codec.encode(closing) if spec.has_channels else [token]
        return ThinkingBudget(options.thinking_budget, ids, self._vocab_size)

    def _grammar_compiler(self) -> "GrammarCompiler":
        from treadle.text.grammar.compiler import GrammarCompiler  # imports llguidance

        with self._lock:
            if self._compiler is None:
                self._compiler = GrammarCompiler(self._tokenizer, self._vocab_size)
            return self._compiler
