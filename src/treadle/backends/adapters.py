"""An adapter as back ends see it: an input that differs by row."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from treadle.backends import ADAPTER, Inputs, RowInput
from treadle.graph.sites import Site
from treadle.scheduling import Row


@dataclass(frozen=True, eq=False)
class Adapter:
    """A loaded adapter. Its memory is freed when the last request or session lets go of it."""

    digest: str  # of its contents, by which caches know it
    weights: Mapping[Site, Any] = field(repr=False)  # from `Backend.load_adapter`

    def as_input(self) -> dict[str, RowInput]:
        """The input that gives it to every token of a request."""
        return {ADAPTER: RowInput(rest=np.array([self], object))}


class AdaptedRows(NamedTuple):
    """The rows of a step that use one adapter."""

    tokens: list[int]
    logits: list[int]


def rows_by_adapter(rows: Sequence[Row], inputs: Inputs) -> dict[Adapter, AdaptedRows]:
    """The adapters of a step. Most steps have none."""
    found = defaultdict[Adapter, AdaptedRows](lambda: AdaptedRows([], []))
    tokens = logits = 0
    for row in rows if inputs else ():
        given = inputs.get(row.request_id, {}).get(ADAPTER)
        if given and given.rest is not None:
            own = found[given.rest[0]]
            own.tokens.extend(range(tokens, tokens + len(row.tokens)))
            own.logits.extend(range(logits, logits + row.logit_count))
        tokens, logits = tokens + len(row.tokens), logits + row.logit_count
    return found
