"""What a scheduler is given, and what it hands to an executor."""

from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True, kw_only=True)
class Limits:
    max_active: int  # requests that may hold pages at once
    max_batch_tokens: int
    page_size: int  # tokens
    pages: int
    state_slots: int = 0  # for a model with recurrent layers

    @property
    def pool_tokens(self) -> int:
        return self.pages * self.page_size


class Row(NamedTuple):
    """One request's share of a step."""

    request_id: int
    tokens: list[int]
    start: int  # the tokens before these, which are already in the cache
    block_table: tuple[int, ...]  # the pages that hold them all, in order
    logit_count: int  # how many of the last tokens need logits
    state_slot: int = 0
    drafts: int = 0  # how many of the last tokens must leave no trace in the state


@dataclass(frozen=True)
class Batch:
    rows: tuple[Row, ...]
