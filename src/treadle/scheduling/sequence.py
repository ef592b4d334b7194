"""The scheduler's record of one request."""

from collections.abc import Collection, Hashable
from dataclasses import dataclass, field
from typing import Literal

from treadle.scheduling.prefix import Node

Reason = Literal["stop", "length", "cancelled", "error"]


@dataclass(eq=False, slots=True, kw_only=True)
class Sequence:
    request_id: Hashable
    tokens: list[int]  # all that are known
    keys: list[int]  # what the prefix cache knows them by. The same list, unless there are images
    prompt_length: int
    max_length: int
    eos_token_ids: Collection[int]
    logits_from: int  # the first position whose logits are still wanted
    first_logits: int  # what that was at the start
    uses_cache: bool
    salt: Hashable
    checkpoints: set[int] = field(default_factory=set)  # lengths at which to snapshot the state

    computed: int = 0
    planned: int = 0  # tokens for the batch that is being made
    decoding: bool = False
    in_flight: bool = False
    ending: Reason | None = None  # decided while in flight
    cached_tokens: int | None = None  # None until it is first admitted
    has_waited: bool = False

    pages: tuple[int, ...] = ()
    first_page: int = 0  # those before it have left the window
    state_slot: int = 0
    swapped_pages: int = 0  # its room outside the pool, while it is swapped out
    node: Node | None = None  # where its first `published` pages end in the prefix tree
    published: int = 0

    @property
    def gap(self) -> int:
        return len(self.tokens) - self.computed
