"""What a scheduler has to work with, and the rules that it follows."""

from dataclasses import dataclass

from treadle.errors import InputError

_LEAST = {
    "pages": 1,
    "page_size": 1,
    "max_active": 1,
    "max_batch_tokens": 1,
    "max_sequence_length": 1,
    "max_in_flight": 1,
    "admission_margin": 0,
    "window": 1,
    "state_slots": 0,
    "swap_pages": 0,
    "state_pages": 0,
}
_OPTIONAL = ("max_sequence_length", "admission_margin", "window")
_CHOICES = {
    "batching": ("continuous", "static"),
    "admission": ("preempt", "reserve"),
    "policy": ("fair", "fifo", "prefill_first"),
    "prefix_cache": (True, False),
}


@dataclass(frozen=True, kw_only=True)
class Limits:
    pages: int
    page_size: int = 16  # tokens
    max_active: int = 256  # requests that may hold pages at once
    max_batch_tokens: int = 512
    max_sequence_length: int | None = None  # a prompt and its reply together
    max_in_flight: int = 1  # batches that are scheduled but not complete
    batching: str = "continuous"
    admission: str = "preempt"
    admission_margin: int | None = None  # pages to leave free; None is one for each active request
    policy: str = "fifo"
    prefix_cache: bool = False
    window: int | None = None  # the most tokens that any layer looks back over, its own included
    state_slots: int = 0  # for a model with recurrent layers
    swap_pages: int = 0  # room for preempted requests outside the pool
    state_pages: int = 0  # what a state takes of that room

    def __post_init__(self) -> None:
        for name, least in _LEAST.items():
            value = getattr(self, name)
            if not (value is None and name in _OPTIONAL):
                check_integer(name, value, least)
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) not in choices:
                raise InputError(f"{name} must be {' or '.join(map(repr, choices))}, not {value!r}")

    @property
    def pool_tokens(self) -> int:
        return self.pages * self.page_size

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def first_page_seen(self, position: int) -> int:
        """The earliest page that the token at this position attends to."""
        return max(0, position - self.window + 1) // self.page_size if self.window else 0


def check_integer(name: str, value: object, least: int) -> None:
    if not isinstance(value, int) or isinstance(value, bool) or value < least:
        raise InputError(f"{name} must be an integer of at least {least}, not {value!r}")
