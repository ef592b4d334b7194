"""What a scheduler is given, and what it hands to an executor."""

from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True, kw_only=True)
class Limits:
    max_active: int  # requests that may hold pages at once
    max_batch_tokens: int
    page_size: int  # tokens
    pages: int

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


@dataclass(frozen=True)
class Batch:
    rows: tuple[Row, ...]
