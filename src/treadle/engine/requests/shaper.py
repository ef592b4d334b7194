"""Makes each reply of the kind that its options and its model's template call for."""

import hashlib
import math
import threading
from array import array
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from treadle.engine.request import Context
from treadle.engine.requests.reply import Reply, plain_replies
from treadle.engine.requests.shaped_reply import MessageStream, ShapedReply, ThinkingBudget
from treadle.errors import InputError
from treadle.options.generation import Options
from treadle.text import TextStream, Tokenizer
from treadle.text.forms import MARKERS, CallForm
from treadle.text.prompts.traits import Traits
from treadle.text.replies.parsing import MessageParser, Shape
from treadle.text.tools import read_tools

if TYPE_CHECKING:
    from treadle.text.constraining.guidance import GrammarVocabulary
    from treadle.text.constraining.guides import Guide

_TAIL = 16  # tokens at a prompt's end, enough to hold a marker that is spelled byte by byte


class Shaper:
    """Any thread may call it. Grammars are compiled here, on the caller's thread."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self._tokenizer, self._vocab_size = tokenizer, vocab_size
        self._vocabulary: GrammarVocabulary | None = None
        self._lock = threading.Lock()

    def replies(
        self,
        context: Context,
        options: Options,
        room: int,
        traits: Traits | None,
        continued: Sequence[int],
    ) -> list[Reply]:
        """One for each sample. A raw prompt has no traits, and its replies are not parsed."""
        shape = self._shape(context.token_ids, options, traits)
        if traits and options.tools and options.tool_choice.mode == "none":
            options = self._without_calls(options, traits)
        if shape.thinking or shape.form or shape.format:
            return self._shaped(context, options, room, shape, continued)
        return plain_replies(context, options, room, self._tokenizer, continued)

    def opener_id(self, traits: Traits) -> int | None:
        """The token without which the model begins no call, if there is one."""
        if traits.form is CallForm.LLAMA:
            return None
        token = self._tokenizer.token_to_id(traits.form.opener)
        return token if token is not None and token < self._vocab_size else None

    def _without_calls(self, options: Options, traits: Traits) -> Options:
        if (opener := self.opener_id(traits)) is None:
            return options
        given = options.sampling.logit_bias
        bias = options.once(("ban", opener), lambda: [*(dict(given) | {opener: -math.inf}).items()])
        return replace(options, sampling=replace(options.sampling, logit_bias=bias))

    def _shape(self, ids: list[int], options: Options, traits: Traits | None) -> Shape:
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
        shape = Shape(format=options.response_format)
        if traits and tools and mode != "none":
            # A model that never learnt to call tools does not know when to stop calling them.
            is_single = name is not None or (mode == "required" and not traits.shows_tools)
            shape = replace(
                shape,
                form=traits.form,
                tools=tools if name is None else {name: tools[name]},
                must_call=mode == "required",
                parallel=options.parallel_tool_calls and not is_single,
            )
        if traits and (thinking := traits.thinking):
            known = [i for i in ids[-_TAIL:] if i < self._tokenizer.vocab_size]
            tail = self._tokenizer.decode(known).rstrip()
            if tail.endswith(thinking.open):
                return replace(shape, thinking=thinking, is_thinking=True)
            if not (tail.endswith(thinking.close) or options.continue_final_message):
                return replace(shape, thinking=thinking)
        return shape

    def _shaped(
        self, context: Context, options: Options, room: int, shape: Shape, continued: Sequence[int]
    ) -> list[Reply]:
        vocabulary, budget = None, self._budget(shape, options)
        guides: Sequence[Guide | None] = [None] * options.n
        markers = {*(shape.form.markers if shape.form else ()), *(shape.thinking or ())}
        if shape.needs_grammar:
            vocabulary, markers = self._grammar_vocabulary(), set(MARKERS)
            guides = vocabulary.guides(shape, options.eos_token_ids, options.n)
        controls = self._tokenizer._codec.controls
        kept = {controls[marker] for marker in markers if marker in controls}
        prompt = hashlib.sha256(array("i", context.token_ids)).digest()

        def stream(sample: int) -> MessageStream:
            decoder = vocabulary.decoder() if vocabulary else None
            text = TextStream(
                self._tokenizer,
                continued,
                options.stop,
                options.skip_special_tokens,
                kept=kept,
                decoder=decoder,
                min_tokens=options.min_tokens,
                controls_only=True,  # the parser looks for the others, in the answer alone
            )
            origin = prompt + f"{options.sampling.seed} {sample}".encode()
            parser = MessageParser(shape, options.stop, origin)
            return MessageStream(text, parser, guides[sample], budget)

        return [ShapedReply(context, options, i, room, stream(i)) for i in range(options.n)]

    def _budget(self, shape: Shape, options: Options) -> ThinkingBudget | None:
        if shape.thinking is None or options.thinking_budget is None:
            return None
        close = shape.thinking.close
        token = self._tokenizer.token_to_id(close)
        ids = self._grammar_vocabulary().spell(close) if token is None else [token]
        return ThinkingBudget(options.thinking_budget, ids, self._vocab_size)

    def _grammar_vocabulary(self) -> "GrammarVocabulary":
        from treadle.text.constraining.guidance import GrammarVocabulary  # imports llguidance

        with self._lock:
            if self._vocabulary is None:
                self._vocabulary = GrammarVocabulary(self._tokenizer._codec, self._vocab_size)
            return self._vocabulary
