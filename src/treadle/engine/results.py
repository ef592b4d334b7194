"""What the engine gives back."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from treadle.backends import TokenLogprob
from treadle.text.tools import ToolCallDelta

FinishReason = Literal["stop", "length", "tool_calls", "cancelled", "error"]


@dataclass(frozen=True, kw_only=True)
class Timings:
    """Seconds, counted from when the request was made."""

    time_to_first_token: float = 0.0
    total: float = 0.0
    tokens_per_second: float = 0.0  # after the first token


class TextToken(NamedTuple):
    """A drawn token, and its part in the reply's text."""

    logprob: TokenLogprob
    offset: int  # in characters
    data: bytes  # what it wrote of the text's UTF-8: none for markup, reasoning or a stop


@dataclass(frozen=True, kw_only=True)
class Generation:
    """A whole reply."""

    text: str = ""  # the reply alone, without its end token or stop string
    token_ids: list[int] = field(default_factory=list)  # all that were drawn, the last one too
    finish_reason: FinishReason
    stopped_on_eos: bool = False
    prompt_tokens: int = 0
    cached_tokens: int = 0  # of the prompt, which did not have to be computed
    logprobs: list[TokenLogprob] | None = None  # one for each token, if asked for
    text_tokens: list[TextToken] | None = None  # one for each token, with logprobs
    reasoning: str | None = None
    reasoning_tokens: int = 0  # of `token_ids`, with the markers around the thinking part
    tool_calls: list[dict[str, Any]] = field(default_factory=list)  # in OpenAI's shape
    stop_string: str | None = None  # the one that ended the reply
    timings: Timings = Timings()
    timestamps: list[float] | None = None  # `time.time()` at each token, if asked for
    error: str | None = None
    request_id: str | None = None  # from a manager
    _others: tuple["Generation", ...] = field(default=(), repr=False)

    @property
    def samples(self) -> list["Generation"]:
        """All `n` replies to the prompt. The first is this one."""
        return [self, *self._others]


@dataclass(frozen=True, kw_only=True)
class Delta:
    """The next part of a reply: one token, if it is streamed."""

    text: str  # empty while a character or a possible stop string is incomplete
    token_id: int | None  # None at an end that no token caused
    logprob: TokenLogprob | None
    sample: int  # which of the `n` replies
    reasoning: str = ""
    tool_calls: tuple[ToolCallDelta, ...] = ()
    text_tokens: tuple[TextToken, ...] = ()  # with logprobs: those whose part is now certain
    result: Generation | None = None  # the whole reply, with its last part

    @property
    def finish_reason(self) -> FinishReason | None:
        """Why the reply ended, in its last delta."""
        return self.result.finish_reason if self.result else None


@dataclass(frozen=True, kw_only=True)
class Stats:
    """The engine's state, and its counts since the model was loaded."""

    threads: int
    kernels: str
    mmap: bool
    pool_mib: float
    pool_pages: int
    page_size: int
    free_pages: int  # held by no request
    cached_pages: int  # free, but holding a prefix
    peak_pages: int
    state_slots: int
    free_state_slots: int
    active: int
    waiting: int
    steps: int
    peak_active: int
    largest_decode_batch: int
    admission_waits: int
    preemptions: int
    swaps: int
    cached_tokens: int
    drafted_tokens: int
    accepted_tokens: int
    device: str = "cpu"
    backend: str = "native"
    dtype: str = "f32"
    gpu_layers: int | None = None
    device_memory_mib: float | None = None  # in use on the whole device
    device_memory_total_mib: float | None = None
    device_utilization: float | None = None  # 0 to 1, if the driver tells
    drafting_steps: int = 0  # those of `steps` that checked any drafts
    weights_mib: float = 0.0
