"""The work that callers hand to the engine, and the output that it builds up."""

import itertools
import time
from array import array
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, TypeVar, cast

import numpy as np

from treadle.backends import Backend, Draw, RowInput, Sampling, Storage, TokenLogprob
from treadle.backends.adapters import Adapter
from treadle.engine.alignment import Aligner
from treadle.engine.results import Delta, FinishReason, Generation, Timings
from treadle.errors import TreadleError, caused_by
from treadle.options.generation import LogitsProcessor, Tools
from treadle.scheduling import Row
from treadle.text import Detokenizer, Tokenizer
from treadle.text.grammar.masks import Mask
from treadle.text.grammar.response_format import ResponseFormat
from treadle.text.tools import ToolCallDelta, ToolChoice

if TYPE_CHECKING:
    from treadle.engine.kv_transfer import HostKV
    from treadle.engine.multimodal import MultimodalPrompt
    from treadle.text.grammar.matcher import GrammarMatcher

_Built = TypeVar("_Built")
_ids = itertools.count()


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class RequestOptions:
    """`GenerationOptions` as the engine reads them. Meanings and defaults are declared there."""

    sampling: Sampling
    eos_token_ids: frozenset[int]  # all that end the reply, with `stop_token_ids`
    not_ending: Mask | None = None  # the tokens that may be among the first `min_tokens`
    built: dict[Hashable, Any]  # see `once`

    max_new_tokens: int | None
    min_tokens: int
    stop: Sequence[str]
    logprobs: int | None
    n: int
    chat_template_kwargs: Mapping[str, Any]
    suffix: str | None
    add_special_tokens: bool
    parse_special: bool | None
    skip_special_tokens: bool
    images: Sequence[object]
    tools: Tools | None
    logits_processor: LogitsProcessor | None
    record_timestamps: bool
    cache_salt: str | None
    adapter: Adapter | None
    response_format: ResponseFormat | None  # None is free text
    tool_choice: ToolChoice
    parallel_tool_calls: bool
    reasoning_effort: str | None
    thinking_budget: int | None
    continue_final_message: bool
    truncate_history: bool

    def once(self, key: Hashable, build: Callable[[], _Built]) -> _Built:
        """Builds a thing from these options, for all the prompts of a call that share them.

        `key` holds whatever else it depends on. It must not depend on those that
        `OptionReader.share` lets a prompt override.
        """
        if key not in self.built:
            self.built[key] = build()
        return cast(_Built, self.built[key])


@dataclass(frozen=True)
class TokenizedPrompt:
    """A checked prompt, and how the prefix cache treats it."""

    token_ids: list[int]
    multimodal: "MultimodalPrompt | None" = None
    checkpoints: Sequence[int] = ()  # lengths at which later prompts are likely to diverge
    cache: bool | None = None  # None follows the model's setting
    salt: Hashable = None
    adapter: Adapter | None = None  # set by `with_adapter`
    keys: list[int] = field(init=False)  # the ids, but an image's tokens stand for its content

    def __post_init__(self) -> None:
        keys = list(self.token_ids)
        for p in self.multimodal.images if self.multimodal else ():
            keys[p.start : p.start + p.tokens] = [-1 - int.from_bytes(p.digest)] * p.tokens
        object.__setattr__(self, "keys", keys)

    def with_adapter(self, adapter: Adapter | None) -> "TokenizedPrompt":
        """The adapter's contents join the salt, by which every cache keeps its entries apart."""
        if adapter is None:
            return self
        return replace(self, adapter=adapter, salt=(self.salt, adapter.digest))


class Request:
    """One sequence to compute. From being submitted until it ends, the engine's thread owns it."""

    max_new_tokens = 0
    is_whole = False  # its tokens all see each other, and so must come in one step
    finish_reason: FinishReason | None = None  # once a token has ended its reply
    matcher: "GrammarMatcher | None" = None  # follows its reply through a grammar

    def __init__(self, prompt: TokenizedPrompt, logits_from: int) -> None:
        self.id = next(_ids)
        self.group = self.id  # the same for all that one call submits, which share fairly as one
        self.prompt = prompt
        self.tokens = array("i", prompt.token_ids)
        self.logits_from = logits_from  # the first position whose logits it wants
        self.inputs: dict[str, RowInput] = {}  # for the trace, by name, such as encoded images
        self.stored: HostKV | None = None  # keys and values to swap in
        self.started = self.cancelled = False
        self.cancel_error: TreadleError | None = None  # if a cancel should count as a failure
        self.cached_tokens = 0
        self.error: TreadleError | None = None
        # Called on the engine's thread, where it must neither block nor raise.
        self.notify: Callable[[Event], None] = ignore

    def keys(self, start: int, end: int) -> list[int]:
        """What the prefix cache knows the tokens [start, end) by."""
        prompt = self.prompt.keys
        return prompt[start:end] + self.tokens[max(start, len(prompt)) : end].tolist()


Event = Request | Delta  # a request that has ended, or a streamed token


def ignore(event: Event) -> None:
    """The `notify` of a request that nobody listens to."""


class RequestOutput:
    """A reply so far: its tokens, text, logprobs and timings, and why it ended."""

    matcher: "GrammarMatcher | None" = None
    error: TreadleError | None = None  # if its grammar cannot be followed

    def __init__(
        self,
        options: RequestOptions,
        max_tokens: int,
        tokenizer: Tokenizer,
        detokenizer: Detokenizer,
    ) -> None:
        self.options, self.max_tokens, self.tokenizer = options, max_tokens, tokenizer
        self.finish_reason: FinishReason | None = None
        self._detokenizer = detokenizer
        self._stopped = False  # by its text, as at a stop string
        self._token_ids: list[int] = []
        self._pieces: list[str] = []  # the text that each token made certain
        self._logprobs: list[TokenLogprob] = []
        self._timestamps: list[float] = []
        has_logprobs = options.logprobs is not None
        self._aligner = Aligner(tokenizer, detokenizer.skipped) if has_logprobs else None
        self._placed_before = 0  # of the aligner's tokens, before the last was added
        self._created = self._first_token = self._last_token = time.perf_counter()

    @property
    def may_be_cut_short(self) -> bool:
        """Whether a thinking budget may force a token, now or within the next few."""
        return False

    @property
    def aligned_tokens(self) -> int:
        """How many of the tokens have their place in the text."""
        return len(self._aligner.placed) if self._aligner else 0

    def allowed_tokens(self) -> Mask | None:
        """The tokens that may come next. None is all."""
        return None

    def add(self, token: int, logprob: TokenLogprob | None) -> None:
        """Turns a new token into text, and sees whether it ends the reply."""
        self._last_token = time.perf_counter()
        if not self._pieces:
            self._first_token = self._last_token
        self._token_ids.append(token)
        if self.options.record_timestamps:
            self._timestamps.append(time.time())
        is_eos = token in self.options.eos_token_ids
        self._pieces.append("" if is_eos else self._detokenize(token))
        if logprob and self._aligner:
            self._logprobs.append(logprob)
            self._placed_before = len(self._aligner.placed)
            self._aligner.add(logprob, self._pieces[-1], is_end=is_eos)
        if is_eos or self._stopped or len(self._pieces) == self.max_tokens:
            self._flush()  # which may complete a stop string
            self.finish_reason = self._stop_reason() if is_eos or self._stopped else "length"

    def halt(self) -> None:
        """Ends the reply at its last token, as `cancelled`, unless that token has ended it."""
        if not self.finish_reason:
            self._flush()
            self.finish_reason = "cancelled"

    def delta(self, sample: int) -> Delta:
        """What the last token added."""
        return Delta(
            text=self._pieces[-1],
            token_id=self._token_ids[-1],
            logprob=self._logprobs[-1] if self._logprobs else None,
            sample=sample,
            text_tokens=tuple(self._aligner.placed[self._placed_before :]) if self._aligner else (),
        )

    def generation(self) -> Generation:
        """The whole reply or, if it was cut short, as much as there is."""
        token_ids, ends = self._token_ids, self.options.eos_token_ids
        decoding = max(self._last_token - self._first_token, 1e-9)
        if self._aligner:
            self._aligner.finish()
        return Generation(
            text="".join(self._pieces),
            token_ids=list(token_ids),
            finish_reason=self.finish_reason or "cancelled",
            stopped_on_eos=bool(self.finish_reason) and token_ids[-1] in ends,
            stop_string=self._detokenizer.stop_string,
            logprobs=self._logprobs if self._aligner else None,
            text_tokens=self._aligner.placed if self._aligner else None,
            timings=Timings(
                time_to_first_token=self._first_token - self._created,
                total=self._last_token - self._created,
                tokens_per_second=max(len(token_ids) - 1, 0) / decoding,
            ),
            timestamps=self._timestamps if self.options.record_timestamps else None,
        )

    def _flush(self) -> None:
        """Adds the text that was kept back, now that no token follows."""
        rest = self._remaining_text()
        self._pieces[-1] += rest
        if self._aligner:
            self._aligner.finish(rest)

    # `ParsedOutput` overrides these three, to take reasoning and tool calls out of the text.

    def _detokenize(self, token: int) -> str:
        text = self._detokenizer.push(token)
        self._stopped = self._detokenizer.stopped
        return text

    def _remaining_text(self) -> str:
        text = self._detokenizer.finish()
        self._stopped = self._detokenizer.stopped
        return text

    def _stop_reason(self) -> FinishReason:
        return "stop"


class GenerateRequest(Request):
    """Generates one of a prompt's `n` replies."""

    def __init__(self, prompt: TokenizedPrompt, output: RequestOutput, sample: int) -> None:
        super().__init__(prompt, len(prompt.token_ids) - 1)
        self.output, self.options = output, output.options
        self.max_new_tokens, self.matcher = output.max_tokens, output.matcher
        self.sampling = replace(self.options.sampling, sample=sample)
        self.prompt_length = len(self.tokens)
        self.needs_logits = (  # on the host, for more than a draw
            self.options.logits_processor is not None or self.options.logprobs is not None
        )
        self.streaming = False
        self.on_token: Callable[[Delta], object] | None = None  # False from it halts the reply
        self.held: tuple[int, TokenLogprob | None] | None = None  # a token that awaits a mask

    @property
    def can_draft(self) -> bool:
        """Whether its next draws can be described before the tokens that precede them are known."""
        is_foreseeable = self.options.logits_processor is None and not self.output.may_be_cut_short
        return is_foreseeable and not self.held

    def draw(self, logit_row: int, drafts: Sequence[int] = ()) -> Draw:
        """What the sampler needs to choose its next token, or the one after these `drafts`."""
        history = self.tokens + array("i", drafts) if drafts else self.tokens
        if drafts and self.matcher:
            allowed: Mask | None = self.matcher.allowed_after(drafts)
        else:
            allowed = self.output.allowed_tokens()
        if len(history) - self.prompt_length < self.options.min_tokens:
            allowed = _narrowed(allowed, self.options.not_ending)
        return Draw(logit_row, self.sampling, history, self.prompt_length, allowed)

    def add_token(self, token: int, logprob: TokenLogprob | None) -> None:
        """Adds a token to the output, and tells any listener. A failure becomes its `error`."""
        output = self.output
        try:
            if self.held:
                self.held = None
            elif self.matcher and token not in self.options.eos_token_ids:
                # Only the grammar's next mask tells whether this token ends the reply.
                self.matcher.submit(token)
                if not self.matcher.is_ready:  # it is, after a token that was drafted
                    self.held = token, logprob
                    return
            self.tokens.append(token)
            output.add(token, logprob)
            if self.on_token and self.on_token(output.delta(self.sampling.sample)) is False:
                output.halt()
            if output.error:
                self.error = output.error
            if output.finish_reason:
                self.finish_reason = output.finish_reason
            elif self.streaming:
                self.notify(output.delta(self.sampling.sample))
        except BaseException as error:  # the caller's callback or tokenizer
            self.error = caused_by("handling a token", error)

    def result(self, request_id: str | None = None) -> Generation:
        """The reply, once the request has ended."""
        out = replace(
            self.output.generation(),
            prompt_tokens=self.prompt_length,
            cached_tokens=self.cached_tokens,
            request_id=request_id,
        )
        if self.error:
            return replace(out, finish_reason="error", stopped_on_eos=False, error=str(self.error))
        return out

    def last_delta(self, request_id: str | None = None) -> Delta:
        """Once the request has ended: what has not been streamed, with the whole result."""
        streamed = self.output.aligned_tokens if self.streaming else 0
        result, sample = self.result(request_id), self.sampling.sample
        if self.streaming and self.output.finish_reason:
            return replace(self.output.delta(sample), result=result)
        rest = tuple((result.text_tokens or [])[streamed:])
        end = Delta(
            text="", token_id=None, logprob=None, sample=sample, text_tokens=rest, result=result
        )
        if self.streaming:
            return end
        calls = tuple(
            ToolCallDelta(index=index, id=call["id"], **call["function"])
            for index, call in enumerate(result.tool_calls)
        )
        return replace(end, text=result.text, reasoning=result.reasoning or "", tool_calls=calls)


def _narrowed(allowed: Mask | None, wanted: Mask | None) -> Mask | None:
    """The tokens that are both allowed and wanted or, if there are none, those that are allowed."""
    if allowed is None or wanted is None:
        return wanted if allowed is None else allowed
    both = allowed & wanted
    return both if both.any() else allowed


def merge_samples(samples: Sequence[GenerateRequest], request_id: str | None = None) -> Generation:
    """The result of one prompt: its first reply, which carries the others as `samples`."""
    first, *others = [request.result(request_id) for request in samples]
    return replace(first, _others=tuple(others))


class LogitsRequest(Request):
    """Reads the logits of tokens that are all known in advance, and generates none."""

    def __init__(self, prompt: TokenizedPrompt, logits_from: int, *row_shape: int) -> None:
        super().__init__(prompt, logits_from)
        self.values = np.empty((len(self.tokens) - logits_from, *row_shape), np.float32)

    def before_step(self, storage: Storage, row: Row) -> None:
        """Sees the caches as they are before a step computes this row."""

    def read(self, backend: Backend, row: Row, logit_rows: range) -> None:
        """Takes what it wants of a step's logits."""
        self.values[self._part(row)] = backend.logits(logit_rows)

    def _part(self, row: Row) -> slice:
        end = row.context_length - self.logits_from
        return slice(end - row.logit_count, end)


class ScoreRequest(LogitsRequest):
    """Keeps only the logprob of each target, so its memory does not grow with the vocabulary."""

    def __init__(self, prompt: TokenizedPrompt, targets: list[int]) -> None:
        super().__init__(prompt, len(prompt.token_ids) - len(targets))
        self._targets = targets

    def read(self, backend: Backend, row: Row, logit_rows: range) -> None:
        scores = backend.logprobs(logit_rows, self._targets[self._part(row)], [0] * len(logit_rows))
        self.values[self._part(row)] = [score.logprob for score in scores]


class LogprobsRequest(LogitsRequest):
    """Keeps the logprob of each of a prompt's tokens, with the `top` likeliest in its place."""

    def __init__(self, prompt: TokenizedPrompt, targets: list[int], top: int) -> None:
        super().__init__(prompt, 0, 0)
        self._targets, self._top = targets, top
        self.logprobs: list[TokenLogprob] = []

    def read(self, backend: Backend, row: Row, logit_rows: range) -> None:
        part = self._part(row)
        tops = [self._top] * len(logit_rows)
        self.logprobs[part] = backend.logprobs(logit_rows, self._targets[part], tops)
